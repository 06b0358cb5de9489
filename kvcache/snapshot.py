"""Saves the prefix cache as a tree of positions, free of page and pool sizes. docs/formats.md has the format."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from kvcache.errors import SnapshotError
from kvcache.groups import PageGroup
from kvcache.manager import SCORE, CachedSequence, KVCacheManager
from kvcache.params import PAGE_SIZE, TOP_SCORES
from kvcache.prefix import Tokens, chain, root_key

FORMAT = "max-pipelines-cache"
VERSION = "1"
_SCORE_FIELDS = {
    "token": "next_tokens",
    "logprob": "next_logprobs",
    "top_ids": "top_ids",
    "top_logprobs": "top_logprobs",
}
Tensors = dict[str, np.ndarray]


def _page_groups(cache: KVCacheManager) -> list[PageGroup]:
    """All the cache's groups. The format has one tensor for the keys of all layers, and none for other state."""
    groups = [group for group in cache.groups if isinstance(group, PageGroup)]
    shapes = {(group.spec.kv_heads, group.spec.head_dim, group.spec.dtype) for group in groups if group.spec.layers}
    if len(groups) < len(cache.groups) or len(shapes) > 1:
        raise SnapshotError("a snapshot holds keys and values of one shape, but this model keeps other state too")
    return groups


def _tensor_types(cache: KVCacheManager, count: int) -> dict[str, tuple[type, tuple[int, ...]]]:
    specs = [group.spec for group in _page_groups(cache) if group.spec.layers]
    heads = (count, sum(len(spec.layers) for spec in specs), specs[0].kv_heads, specs[0].head_dim)
    return {
        "tokens": (np.int32, (count,)),
        "parents": (np.int32, (count,)),
        "keys": (np.float32, heads),
        "values": (np.float32, heads),
        "hidden": (np.float32, (count, cache.params.hidden_size)),
        "next_tokens": (np.int32, (count,)),
        "next_logprobs": (np.float32, (count,)),
        "top_ids": (np.int32, (count, TOP_SCORES)),
        "top_logprobs": (np.float32, (count, TOP_SCORES)),
    }


def _checksum(tensors: Tensors) -> str:
    digest = xxhash.xxh3_64()
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _pages(cache: KVCacheManager, limit: float) -> Iterator[tuple[Tokens, list[int], int]]:
    """Depth first: each page's tokens, its number in each group, and the row that precedes it.

    A branch ends where a group has given a page up, since the format has every layer's keys for every position.
    """
    row = 0
    stack = [(root_key(), 0, -1, tokens) for tokens, _ in cache.primary.index.children(root_key())]
    while stack:
        key, depth, parent, tokens = stack.pop()
        found = [group.index.find(key, tokens) for group in cache.groups]
        count = min(limit - depth, *(matched for _, matched in found))
        tokens = tokens[: int(count)]
        if tokens:
            yield tokens, [page for page, _ in found], parent
            row += len(tokens)
        if len(tokens) == PAGE_SIZE:
            key = chain(key, tokens)
            stack += [(key, depth + PAGE_SIZE, row - 1, child) for child, _ in cache.primary.index.children(key)]


def _layer_index(group: PageGroup) -> slice | list[int]:
    """A slice where one will do, since that copies nothing."""
    layers = group.spec.layers
    return slice(len(layers)) if layers == tuple(range(len(layers))) else list(layers)


def dump(cache: KVCacheManager, path: Path, fingerprint: str, max_position: int | None = None) -> int:
    """Returns how many positions it wrote."""
    groups = _page_groups(cache)
    pages = list(_pages(cache, math.inf if max_position is None else max_position))
    count = sum(len(tokens) for tokens, _, _ in pages)
    tensors: Tensors = {name: np.empty(shape, kind) for name, (kind, shape) in _tensor_types(cache, count).items()}
    tensors["parents"][:] = np.arange(count) - 1
    row = 0
    for tokens, numbers, parent in pages:
        size = len(tokens)
        rows = slice(row, row + size)
        cached = slice(numbers[0] * PAGE_SIZE, numbers[0] * PAGE_SIZE + size)
        tensors["tokens"][rows] = tokens
        tensors["parents"][row] = parent
        tensors["hidden"][rows] = cache.hidden[cached]
        for group, page in zip(groups, numbers, strict=True):
            for name, stored in (("keys", group.keys), ("values", group.values)):
                tensors[name][rows, _layer_index(group)] = stored[page, :, :, :size].transpose(2, 0, 1, 3)
        for field, name in _SCORE_FIELDS.items():
            tensors[name][rows] = cache.scores[field][cached]
        row += size
    metadata = {"format": FORMAT, "version": VERSION, "fingerprint": fingerprint, "xxh3": _checksum(tensors)}
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise SnapshotError(f"could not write the snapshot: {error}") from error
    return count


def is_snapshot(path: Path) -> bool:
    try:
        with safe_open(path, framework="numpy") as file:
            return bool((file.metadata() or {}).get("format") == FORMAT)
    except (SafetensorError, OSError):
        return False


def _read(path: Path, cache: KVCacheManager, fingerprint: str) -> Tensors:
    """Checked views of the mapped file; the library's own reader would copy each tensor first."""
    if not is_snapshot(path):
        raise SnapshotError(f"{path} is missing, truncated or not a cache snapshot")
    with safe_open(path, framework="numpy") as file:
        metadata = file.metadata()
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    if metadata.get("version") != VERSION:
        raise SnapshotError(f"{path} has format version {metadata.get('version')}; this release reads {VERSION}")
    if metadata.get("fingerprint") != fingerprint:
        raise SnapshotError(f"{path} was saved under other weights, another encoding or another config")
    types = _tensor_types(cache, math.prod(shapes.get("tokens", ())))
    memory = np.memmap(path, np.uint8, "r").data
    start = len(memory) - 4 * sum(map(math.prod, shapes.values()))
    if shapes != {name: shape for name, (_, shape) in types.items()} or start < 0:
        raise SnapshotError(f"{path} is damaged: its tensors are not those of this model's cache")
    tensors: Tensors = {}
    for name, shape in shapes.items():
        tensors[name] = np.frombuffer(memory, types[name][0], math.prod(shape), start).reshape(shape)
        start += tensors[name].nbytes
    parents = tensors["parents"]
    if _checksum(tensors) != metadata.get("xxh3") or np.any((parents < -1) | (parents >= np.arange(len(parents)))):
        raise SnapshotError(f"{path} is damaged: it does not match its checksum")
    return tensors


def load(cache: KVCacheManager, path: Path, fingerprint: str, max_position: int | None = None) -> tuple[int, int]:
    """Adds a snapshot to the prefix cache. Returns how many positions it added, and how many found no room."""
    tensors = _read(path, cache, fingerprint)
    parents = tensors["parents"].tolist()
    added = dropped = 0
    held = []  # Kept until the end, so that a late branch cannot push an early one out.
    for leaf in sorted(set(range(len(parents))) - set(parents)):
        rows = [leaf]
        while parents[rows[-1]] >= 0:
            rows.append(parents[rows[-1]])
        branch = np.array(rows[::-1][:max_position], np.intp)
        tokens = tensors["tokens"][branch].tolist()
        sequence = cache.claim(tokens)
        held.append(sequence)
        while sequence.length < len(branch):
            part = branch[sequence.length : (sequence.length // PAGE_SIZE + 1) * PAGE_SIZE]
            if not cache.reserve(sequence, len(part)):
                dropped += len(branch) - sequence.length
                break
            _fill(cache, sequence, tensors, part)
            cache.slide_windows(sequence)
            added += len(part)
        cache.publish(sequence)
    for sequence in held:
        cache.release(sequence)
    return added, dropped


def _fill(cache: KVCacheManager, sequence: CachedSequence, tensors: Tensors, part: np.ndarray) -> None:
    """Appends rows that lie within one page."""
    rows = slice(part[0], part[-1] + 1) if part[-1] - part[0] + 1 == len(part) else part
    start = sequence.length
    within = slice(start % PAGE_SIZE, start % PAGE_SIZE + len(part))
    for group, table in zip(_page_groups(cache), sequence.tables, strict=True):
        for name, stored in (("keys", group.keys), ("values", group.values)):
            stored[table[-1], :, :, within] = tensors[name][rows][:, _layer_index(group)].transpose(1, 2, 0, 3)
    cache.commit(sequence, tensors["tokens"][rows].tolist(), tensors["hidden"][rows])
    scores = np.empty(len(part), SCORE)
    for field, name in _SCORE_FIELDS.items():
        scores[field] = tensors[name][rows]
    cache.scores[cache.rows(sequence, start, sequence.length)] = scores

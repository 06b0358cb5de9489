"""Saves the prefix cache as a tree of positions, free of page and pool sizes, and adds such a tree to a cache."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvcache.errors import SnapshotError
from kvcache.groups import PageGroup
from kvcache.manager import SCORE, CachedSequence, KVCacheManager
from kvcache.params import PAGE_SIZE
from kvcache.prefix import Tokens, chain, root_key
from kvcache.snapshot_file import SCORE_FIELDS, Shape, Snapshot


@dataclass(frozen=True)
class _Page:
    tokens: Tokens
    rows: slice
    """In the snapshot."""
    parent: int
    """The row that precedes it."""
    numbers: dict[PageGroup, int]
    """In each group that has it. One with a window may have given it up."""


def _page_groups(cache: KVCacheManager) -> list[PageGroup]:
    groups = [group for group in cache.groups if isinstance(group, PageGroup)]
    if len(groups) < len(cache.groups):
        raise SnapshotError("a snapshot holds keys and values, but this model keeps recurrent state too")
    return groups


def shape_of(cache: KVCacheManager) -> Shape:
    specs = [group.spec for group in _page_groups(cache) if group.spec.layers]
    if len({(spec.kv_heads, spec.head_dim) for spec in specs}) > 1:
        raise SnapshotError("a snapshot holds keys and values of one shape, but this model's layers differ")
    layers = sum(len(spec.layers) for spec in specs)
    return Shape(layers, specs[0].kv_heads, specs[0].head_dim, cache.params.hidden_size, specs[0].cache_type)


def _pages(cache: KVCacheManager, limit: float) -> Iterator[_Page]:
    """Depth first."""
    row, groups = 0, _page_groups(cache)
    stack = [(root_key(), 0, -1, tokens) for tokens, _ in cache.primary.index.children(root_key())]
    while stack:
        key, depth, parent, tokens = stack.pop()
        tokens = tokens[: int(min(limit - depth, PAGE_SIZE))]
        if tokens:
            found = {group: group.index.find(key, tokens) for group in groups}
            numbers = {group: page for group, (page, matched) in found.items() if matched == len(tokens)}
            yield _Page(tokens, slice(row, row + len(tokens)), parent, numbers)
            row += len(tokens)
        if len(tokens) == PAGE_SIZE:
            key = chain(key, tokens)
            stack += [(key, depth + PAGE_SIZE, row - 1, child) for child, _ in cache.primary.index.children(key)]


def dump(cache: KVCacheManager, path: Path, fingerprint: str, max_position: int | None = None) -> int:
    """Returns how many positions it wrote."""
    shape = shape_of(cache)
    pages = list(_pages(cache, math.inf if max_position is None else max_position))
    count = sum(len(page.tokens) for page in pages)
    kept = np.zeros((count, shape.layers), np.int32)
    for page in pages:
        for group in page.numbers:
            kept[page.rows, list(group.spec.layers)] = 1

    snapshot = Snapshot.empty(shape, kept)
    tensors = snapshot.tensors
    tensors["parents"][:] = np.arange(count) - 1
    for page in pages:
        size = len(page.tokens)
        first = page.numbers[cache.primary] * PAGE_SIZE
        tensors["tokens"][page.rows] = page.tokens
        tensors["parents"][page.rows.start] = page.parent
        tensors["hidden"][page.rows] = cache.hidden[first : first + size]
        for field, name in SCORE_FIELDS.items():
            tensors[name][page.rows] = cache.scores[field][first : first + size]
        for group, number in page.numbers.items():
            if group.spec.layers:
                for name, stored in group.views.items():
                    snapshot.put(name, page.rows, group.spec.layers, stored[number, :, :, :size].transpose(2, 0, 1, 3))
    snapshot.write(path, fingerprint, shape.cache_type)
    return count


def load(
    cache: KVCacheManager, path: Path, fingerprint: str, max_position: int | None = None, *, former: Sequence[str] = ()
) -> tuple[int, int]:
    """Adds a snapshot to the prefix cache. Returns how many positions it added, and how many found no room.

    `former` are other fingerprints under which the same model has saved snapshots.
    """
    snapshot = Snapshot.read(path, shape_of(cache), [fingerprint, *former])
    if not snapshot.has(slice(None), cache.primary.spec.layers):
        raise SnapshotError(f"{path} is damaged: it lacks keys of a layer without a window")
    added = dropped = 0
    held = []  # Kept until the end, so that a late branch cannot push an early one out.
    try:
        for branch in _branches(snapshot.tensors["parents"].tolist(), max_position):
            sequence = cache.claim_to_restore(snapshot.tensors["tokens"][branch].tolist())
            held.append(sequence)
            while sequence.length < len(branch):
                part = branch[sequence.length : (sequence.length // PAGE_SIZE + 1) * PAGE_SIZE]
                if not cache.reserve(sequence, len(part)):
                    dropped += len(branch) - sequence.length
                    break
                _fill(cache, sequence, snapshot, part)
                cache.slide_windows(sequence)
                added += len(part)
            cache.publish(sequence)
    finally:
        for sequence in held:
            cache.release(sequence)
    return added, dropped


def _branches(parents: list[int], max_position: int | None) -> Iterator[np.ndarray]:
    """The rows from the root to each leaf."""
    for leaf in sorted(set(range(len(parents))) - set(parents)):
        rows = [leaf]
        while parents[rows[-1]] >= 0:
            rows.append(parents[rows[-1]])
        yield np.array(rows[::-1][:max_position], np.intp)


def _fill(cache: KVCacheManager, sequence: CachedSequence, snapshot: Snapshot, part: np.ndarray) -> None:
    """Appends rows that lie within one page."""
    is_contiguous = part[-1] - part[0] + 1 == len(part)
    rows = slice(part[0], part[-1] + 1) if is_contiguous else part
    start = sequence.length
    within = slice(start % PAGE_SIZE, start % PAGE_SIZE + len(part))
    for group, table in zip(_page_groups(cache), sequence.tables, strict=True):
        layers = group.spec.layers
        if not snapshot.has(rows, layers):
            group.free(table, len(table) - 1)
        elif layers:
            for name, stored in group.views.items():
                stored[table[-1], :, :, within] = snapshot.get(name, rows, layers).transpose(1, 2, 0, 3)
    tensors = snapshot.tensors
    cache.commit(sequence, tensors["tokens"][rows].tolist(), tensors["hidden"][rows])
    scores = np.empty(len(part), SCORE)
    for field, name in SCORE_FIELDS.items():
        scores[field] = tensors[name][rows]
    cache.scores[cache.rows(sequence, start, sequence.length)] = scores

"""Saves the prefix cache as a tree of positions, free of page and pool sizes, and adds such a tree to a cache."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvcache.errors import SnapshotError
from kvcache.groups import CachedSequence, PageGroup
from kvcache.manager import SCORE, KVCacheManager
from kvcache.params import PAGE_SIZE, pages_for
from kvcache.prefix import NO_SCOPE, AnyAdapter, Caller, Tokens, chain, page_tokens, root_key
from kvcache.slots import SlotGroup
from kvcache.snapshot_file import SCORE_FIELDS, Shape, Snapshot

_Callers = Callable[[int], list[Caller]]
"""For whom the tree that starts at a row is loaded."""


@dataclass(frozen=True)
class _Page:
    scope: bytes
    key: bytes
    tokens: Tokens
    rows: slice
    """In the snapshot."""
    parent: int
    """The row that precedes it."""
    numbers: dict[PageGroup, int]
    """In each group that has it. One with a window may have given it up."""


def _slot_group(cache: KVCacheManager) -> SlotGroup | None:
    """No family has recurrent layers of two shapes."""
    assert len(cache.slot_groups) <= 1
    return next(iter(cache.slot_groups.values()), None)


def shape_of(cache: KVCacheManager) -> Shape:
    specs = [group.spec for group in cache.page_groups if group.spec.layers]
    if len({(spec.kv_heads, spec.head_dim) for spec in specs}) > 1:
        raise SnapshotError("a snapshot holds keys and values of one shape, but this model's layers differ")
    layers, first = sum(len(spec.layers) for spec in specs), specs[0] if specs else cache.primary.spec
    state = slots.storage.shape[1:] if (slots := _slot_group(cache)) else ()
    return Shape(layers, first.kv_heads, first.head_dim, cache.params.hidden_size, first.cache_type, state)


def _pages(cache: KVCacheManager, adapter: AnyAdapter | None, limit: float) -> Iterator[_Page]:
    """Depth first. A branch ends where media begin, since a snapshot holds only token ids."""
    row, groups, index = 0, cache.page_groups, cache.primary.index
    roots = {scope: root_key(adapter=adapter, scope=scope) for scope in sorted(index.scopes())}
    stack = [(scope, root, 0, -1, child) for scope, root in roots.items() for child in index.children(root)]
    while stack:
        scope, key, depth, parent, (tokens, number) = stack.pop()
        tokens = tuple(itertools.takewhile(lambda token: token >= 0, tokens[: int(min(limit - depth, PAGE_SIZE))]))
        if tokens:
            found = {group: group.index.find(key, tokens) for group in groups}
            numbers = {group: page for group, (page, matched) in found.items() if matched == len(tokens)}
            yield _Page(scope, key, tokens, slice(row, row + len(tokens)), parent, numbers | {cache.primary: number})
            row += len(tokens)
        if len(tokens) == PAGE_SIZE:
            key = chain(key, tokens)
            stack += [(scope, key, depth + PAGE_SIZE, row - 1, child) for child in index.children(key)]


def dump(
    cache: KVCacheManager,
    path: Path,
    fingerprint: str,
    max_position: int | None = None,
    *,
    adapter: AnyAdapter | None = None,
) -> int:
    """Saves what was computed with this adapter, or with none. Returns how many positions it wrote."""
    shape = shape_of(cache)
    pages = list(_pages(cache, adapter, math.inf if max_position is None else max_position))
    count = sum(len(page.tokens) for page in pages)
    kept = np.zeros((count, shape.layers), np.int32)
    for page in pages:
        for group in page.numbers:
            kept[page.rows, list(group.spec.layers)] = 1

    slots = _slot_group(cache)
    checkpoints: dict[int, int] = {}  # The row that each slot follows
    if slots:
        for page in pages:
            within = slots.checkpoints_within(page.key, page.tokens)
            checkpoints |= {slot: page.rows.start + length - 1 for length, slot in within}

    snapshot = Snapshot.empty(shape, kept, len(checkpoints))
    tensors = snapshot.tensors
    if slots:
        tensors["state_rows"][:] = list(checkpoints.values())
        for target, slot in zip(tensors["states"], checkpoints, strict=True):
            target[:] = slots.storage[slot]
    tensors["parents"][:] = np.arange(count) - 1
    for page in pages:
        size = len(page.tokens)
        first = page.numbers[cache.primary] * PAGE_SIZE
        tensors["tokens"][page.rows] = page.tokens
        tensors["parents"][page.rows.start] = page.parent
        tensors["scopes"][page.rows] = list(page.scope)
        ends = cache.primary.index.ends(page.numbers[cache.primary])
        tensors["ends"][page.rows] = [length in ends for length in range(1, size + 1)]
        tensors["hidden"][page.rows] = cache.hidden[first : first + size]
        for field, name in SCORE_FIELDS.items():
            tensors[name][page.rows] = cache.scores[field][first : first + size]
        for group, number in page.numbers.items():
            if group.spec.layers:
                for name in group.layout.names:
                    stored = group.layout.read(name, number)[:, :, :size]
                    snapshot.put(name, page.rows, group.spec.layers, stored.transpose(2, 0, 1, 3))
    snapshot.write(path, fingerprint, shape.cache_type)
    return count


def load(
    cache: KVCacheManager,
    path: Path,
    fingerprint: str,
    max_position: int | None = None,
    *,
    former: Sequence[str] = (),
    adapter: AnyAdapter | None = None,
    served_to: Sequence[bytes] = (),
    on_accepted: Callable[[], None] = lambda: None,
) -> tuple[int, int]:
    """Adds a snapshot to the prefix cache. Returns how many positions it added, and how many found no room.

    `former` are other fingerprints under which the same model has saved snapshots. A server names the scopes of its
    clients, each of which gets the prefixes that were saved without one. `on_accepted` is called once the file has
    passed its checks, before anything is added.
    """
    snapshot = Snapshot.read(path, shape_of(cache), [fingerprint, *former])
    if not snapshot.has(slice(None), cache.primary.spec.layers):
        raise SnapshotError(f"{path} is damaged: it lacks keys of a layer without a window")
    on_accepted()
    tensors = snapshot.tensors
    caller_in = functools.cache(Caller)

    def callers(row: int) -> list[Caller]:
        scope = tensors["scopes"][row].tobytes()
        return [caller_in(each) for each in (served_to if served_to and scope == NO_SCOPE else [scope])]

    added, dropped = _load_pages(cache.without_slots(), snapshot, max_position, adapter, callers)
    if slots := _slot_group(cache):
        dropped = max(dropped, _load_checkpoints(slots, snapshot, max_position, adapter, callers))
    return added, dropped


def _load_pages(
    cache: KVCacheManager, snapshot: Snapshot, max_position: int | None, adapter: AnyAdapter | None, callers: _Callers
) -> tuple[int, int]:
    added = dropped = 0
    held = []  # Kept until the end, so that a late branch cannot push an early one out.
    branches = filter(len, _branches(snapshot.tensors["parents"].tolist(), max_position))
    try:
        for branch, caller in ((rows, each) for rows in branches for each in callers(rows[0])):
            sequence = cache.claim_to_restore(snapshot.tensors["tokens"][branch].tolist(), adapter, caller)
            for row in (*np.flatnonzero(snapshot.tensors["ends"][branch]).tolist(), len(branch) - 1):
                cache.mark_end(sequence, row + 1)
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


def _load_checkpoints(
    slots: SlotGroup, snapshot: Snapshot, max_position: int | None, adapter: AnyAdapter | None, callers: _Callers
) -> int:
    """The earliest first. Returns how many positions lead only to checkpoints that found no room."""
    tensors, parents = snapshot.tensors, snapshot.tensors["parents"].tolist()
    paths = [_path_to(row, parents) for row in tensors["state_rows"].tolist()]
    held, reached, missed = [], set[int](), set[int]()
    for path, state in sorted(zip(paths, tensors["states"], strict=True), key=lambda each: len(each[0])):
        if max_position is not None and len(path) > max_position:
            break
        tokens = tensors["tokens"][path].tolist()
        for caller in callers(path[0]):
            keys = [root_key(adapter=adapter, scope=caller.scope)]
            for number in range(pages_for(len(tokens)) - 1):
                keys.append(chain(keys[-1], page_tokens(tokens, number)))
            table = slots.restore(keys, tokens, state)
            held += table
            (reached if table else missed).update(path)
    for slot in held:
        slots.pool.release(slot)
    return len(missed - reached)


def _path_to(row: int, parents: list[int]) -> list[int]:
    """The rows from the root."""
    rows = [row]
    while parents[rows[-1]] >= 0:
        rows.append(parents[rows[-1]])
    return rows[::-1]


def _branches(parents: list[int], max_position: int | None) -> Iterator[np.ndarray]:
    for leaf in sorted(set(range(len(parents))) - set(parents)):
        yield np.array(_path_to(leaf, parents)[:max_position], np.intp)


def _fill(cache: KVCacheManager, sequence: CachedSequence, snapshot: Snapshot, part: np.ndarray) -> None:
    """Appends rows that lie within one page."""
    is_contiguous = part[-1] - part[0] + 1 == len(part)
    rows = slice(part[0], part[-1] + 1) if is_contiguous else part
    start = sequence.length
    within = slice(start % PAGE_SIZE, start % PAGE_SIZE + len(part))
    for group, table in zip(cache.page_groups, sequence.tables, strict=True):
        layers = group.spec.layers
        if not snapshot.has(rows, layers):
            group.free(table, len(table) - 1)
        elif layers:
            for name in group.layout.names:
                group.layout.write(name, table[-1], within, snapshot.get(name, rows, layers).transpose(1, 2, 0, 3))
    tensors = snapshot.tensors
    cache.commit(sequence, tensors["tokens"][rows].tolist(), tensors["hidden"][rows])
    scores = np.empty(len(part), SCORE)
    for field, name in SCORE_FIELDS.items():
        scores[field] = tensors[name][rows]
    cache.scores[cache.rows(sequence, start, sequence.length)] = scores

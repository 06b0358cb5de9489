"""The owner of cache memory: what each sequence holds of each group, and what is kept beside its keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvcache.groups import FREED, Group, PageGroup, SlotGroup, Table
from kvcache.memory import lazy_zeros
from kvcache.params import PAGE_SIZE, TOP_SCORES, Capacity, KVCacheParams, PageSpec, pages_for
from kvcache.prefix import chain, page_tokens, root_key

SCORE = np.dtype(
    [("token", "i4"), ("logprob", "f4"), ("top_ids", "i4", TOP_SCORES), ("top_logprobs", "f4", TOP_SCORES)]
)
"""What follows a position: the token that was scored there, and the best ones."""
UNSCORED = -1


@dataclass(eq=False)
class CachedSequence:
    """A handle that only its manager changes."""

    tokens: list[int]
    """Those whose state it holds."""
    keys: list[bytes]
    """The prefix key of each page up to the first that is not yet filed whole."""
    tables: list[Table]
    """Its pages or its slot in each group."""

    @property
    def length(self) -> int:
        return len(self.tokens)


class KVCacheManager:
    """A sequence is claimed, then grows by `reserve`, a forward pass and `commit`, and at last is released."""

    def __init__(self, params: KVCacheParams, capacity: Capacity, *, prefix_cache: bool = True) -> None:
        self.params = params
        self.prefix_cache = prefix_cache
        # Both have a row for each position of each of the primary group's pages.
        self.hidden = lazy_zeros((capacity.pages * PAGE_SIZE, params.hidden_size), np.float32)
        self.scores = lazy_zeros((capacity.pages * PAGE_SIZE,), SCORE)
        self.primary = PageGroup(params.primary, capacity.pages, beside=(self.hidden, self.scores))
        self.groups: list[Group] = [self.primary]
        for spec in params.others:
            size = spec.units(capacity)
            self.groups.append(PageGroup(spec, size) if isinstance(spec, PageSpec) else SlotGroup(spec, size))
        self._windowed = {
            number: group
            for number, group in enumerate(self.groups)
            if isinstance(group, PageGroup) and group.spec.window
        }

    def longest(self, sequences: int = 1, source: int = 0) -> int:
        """How long this many sequences can grow side by side, next to a source of this length."""
        primary_pages = max(self.primary.pool.size - pages_for(source), 0)
        others = [group.longest(sequences) for group in self.groups[1:]]
        return min([primary_pages // sequences * PAGE_SIZE, *others])

    def claim(self, tokens: Sequence[int] = (), salt: Sequence[int] = ()) -> CachedSequence:
        """A sequence that starts with as many of these tokens as every group can go on from."""
        return self._claim(tokens, root_key(salt))

    def claim_to_restore(self, tokens: Sequence[int]) -> CachedSequence:
        """As `claim`, for a caller that brings the state of the tokens that follow, and so needs no window before."""
        sequence = self.claim(tokens)
        keys, pages, length = self._match(tokens, root_key())
        whole_pages = length // PAGE_SIZE
        length = whole_pages * PAGE_SIZE
        if length <= sequence.length:
            return sequence
        self.release(sequence)
        tables = [self.primary.fork(pages, length), *([FREED] * whole_pages for _ in self.groups[1:])]
        return CachedSequence(list(tokens[:length]), keys, tables)

    def reserve(self, sequence: CachedSequence, count: int) -> bool:
        """Makes room to write this many more tokens, or changes nothing and returns False."""
        return self._reserve(sequence, [count] * len(self.groups))

    def reserve_ahead(self, sequence: CachedSequence, count: int) -> bool:
        """As `reserve`, for a prompt that will be written in chunks: a group with a window takes only that much."""
        return self._reserve(sequence, [group.held_ahead(sequence.length, count) for group in self.groups])

    def commit(self, sequence: CachedSequence, tokens: Sequence[int], hidden: np.ndarray) -> None:
        """Extends a sequence by the tokens of a forward pass, with their final hidden states."""
        start = sequence.length
        sequence.tokens += tokens
        rows = self.rows(sequence, start, sequence.length)
        self.hidden[rows] = hidden
        self.scores["token"][rows] = UNSCORED

    def publish(self, sequence: CachedSequence) -> None:
        """Lets later sequences find what this one has computed. It must `reserve` again before it writes."""
        if not self.prefix_cache:
            return
        keys, tokens = sequence.keys, sequence.tokens
        first_page = len(keys) - 1
        for number in range(first_page, sequence.length // PAGE_SIZE):
            keys.append(chain(keys[-1], page_tokens(tokens, number)))
        for group, table in zip(self.groups, sequence.tables, strict=True):
            group.publish(table, keys, tokens, first_page)

    def slide_windows(self, sequence: CachedSequence) -> None:
        """Frees the pages that no later token attends to. They stay in the prefix cache until their room is needed."""
        for number, group in self._windowed.items():
            table = sequence.tables[number]
            if group.has_expired(table, sequence.length):
                self.publish(sequence)
                group.free_expired(table, sequence.length)

    def fork(self, sequence: CachedSequence) -> CachedSequence:
        holdings = zip(self.groups, sequence.tables, strict=True)
        tables = [group.fork(table, sequence.length) for group, table in holdings]
        return CachedSequence(list(sequence.tokens), list(sequence.keys), tables)

    def rewind(self, sequence: CachedSequence, target: int) -> int:
        """Cuts a sequence to at most `target` tokens. Returns the length reached; the caller computes the rest again.

        That is less than `target` where the state there is gone: behind a window, or between two checkpoints.
        """
        assert target <= sequence.length
        holdings = zip(self.groups, sequence.tables, strict=True)
        if all(group.can_rewind(table, sequence.length, target) for group, table in holdings):
            self._truncate(sequence, target)
        else:
            found = self._claim(sequence.tokens[:target], sequence.keys[0])
            self._truncate(sequence, 0)
            sequence.tokens = found.tokens
            sequence.keys = found.keys
            sequence.tables = found.tables
        return sequence.length

    def release(self, sequence: CachedSequence) -> None:
        self._truncate(sequence, 0)

    def rows(self, sequence: CachedSequence, start: int, end: int) -> np.ndarray | slice:
        """Where these positions lie in `hidden` and `scores`."""
        pages = sequence.tables[0]
        number, offset = divmod(start, PAGE_SIZE)
        if 0 < end - start <= PAGE_SIZE - offset:
            first = pages[number] * PAGE_SIZE + offset
            return slice(first, first + end - start)
        numbers, offsets = np.divmod(np.arange(start, end), PAGE_SIZE)
        return np.array(pages, np.intp)[numbers] * PAGE_SIZE + offsets

    def _reserve(self, sequence: CachedSequence, counts: Sequence[int]) -> bool:
        length = sequence.length
        wanted = list(zip(self.groups, sequence.tables, counts, strict=True))
        for group, table, count in wanted:
            if group.shortfall(table, length, count) > group.pool.available:
                return False
        for group, table, count in wanted:
            group.reserve(table, length, count)
        return True

    def _match(self, tokens: Sequence[int], root: bytes) -> tuple[list[bytes], Table, int]:
        """The keys, the pages and the length of the longest prefix that the primary group has."""
        keys = [root]
        pages: Table = []
        length = 0
        while wanted := page_tokens(tokens, len(pages)):
            page, matched = self.primary.index.find(keys[-1], wanted)
            pages.append(page)
            length += matched
            if matched < PAGE_SIZE:
                break
            keys.append(chain(keys[-1], wanted))
        return keys, pages, length

    def _claim(self, tokens: Sequence[int], root: bytes) -> CachedSequence:
        keys, pages, length = self._match(tokens, root)
        # A length that suits one group may be one that another has lost, so ask them until all agree.
        others = self.groups[1:]
        while others and (agreed := min(group.reachable(keys, tokens[:length]) for group in others)) < length:
            length = agreed

        found = list(tokens[:length])
        tables = [self.primary.fork(pages, length), *(group.claim(keys, found) for group in others)]
        return CachedSequence(found, keys[: length // PAGE_SIZE + 1], tables)

    def _truncate(self, sequence: CachedSequence, length: int) -> None:
        """Also gives back whatever was reserved beyond that length."""
        del sequence.tokens[length:]
        del sequence.keys[length // PAGE_SIZE + 1 :]
        for group, table in zip(self.groups, sequence.tables, strict=True):
            group.truncate(table, length)

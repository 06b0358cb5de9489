"""The owner of cache memory: what each sequence holds of each group, and what is kept beside its keys and values."""

import copy
from collections.abc import Iterable, Sequence

import numpy as np

from kvcache.groups import FREED, UNLIMITED, CachedSequence, Group, PageGroup, Table
from kvcache.media import Media, cache_ids
from kvcache.memory import lazy_zeros
from kvcache.params import CHECKPOINT_INTERVAL, PAGE_SIZE, TOP_SCORES, Capacity, KVCacheParams, PageSpec, pages_for
from kvcache.prefix import INTERNAL, AnyAdapter, Caller, chain, page_tokens, root_key
from kvcache.slots import SlotGroup

SCORE = np.dtype(
    [("token", "i4"), ("logprob", "f4"), ("top_ids", "i4", TOP_SCORES), ("top_logprobs", "f4", TOP_SCORES)]
)
"""What follows a position: the token that was scored there, and the best ones."""
UNSCORED = -1
SKIPPED = -2
"""The position has keys and values, but no hidden state."""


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
        self._windowed = [group for group in self.groups if isinstance(group, PageGroup) and group.spec.window]
        self.slot_groups = {number: group for number, group in enumerate(self.groups) if isinstance(group, SlotGroup)}

    @property
    def page_groups(self) -> list[PageGroup]:
        return [group for group in self.groups if isinstance(group, PageGroup)]

    def without_slots(self) -> "KVCacheManager":
        """A manager of the same pages, for a caller that brings the recurrent state separately."""
        view = copy.copy(self)
        view.groups = [*self.page_groups]
        view.slot_groups = {}
        return view

    def longest(self, sequences: int = 1, source: int = 0) -> int:
        """How long this many sequences can grow side by side, next to a source of this length."""
        primary_pages = max(self.primary.pool.size - pages_for(source), 0)
        others = [group.longest(sequences) for group in self.groups[1:]]
        return min([primary_pages // sequences * PAGE_SIZE, *others])

    def claim(
        self,
        tokens: Sequence[int] = (),
        source: Sequence[int] = (),
        adapter: AnyAdapter | None = None,
        caller: Caller = INTERNAL,
        *,
        media: Sequence[Media] = (),
        limit: int = UNLIMITED,
    ) -> CachedSequence:
        """A sequence that starts with as many of these tokens as every group can go on from, up to the limit."""
        root = root_key(source, adapter, caller.scope)
        sequence = self._claim(cache_ids(tokens, media), limit, root, adapter, caller)
        sequence.media = media
        return sequence

    def claim_to_restore(self, tokens: Sequence[int], adapter: AnyAdapter | None, caller: Caller) -> CachedSequence:
        """As `claim`, for a caller that brings the state of the tokens that follow, and so needs no window before."""
        sequence = self.claim(tokens, adapter=adapter, caller=caller)
        keys, pages, length = self._match(tokens, sequence.keys[0], caller)
        whole_pages = length // PAGE_SIZE
        length = whole_pages * PAGE_SIZE
        if length <= sequence.length:
            return sequence
        self.release(sequence)
        tables = [self.primary.fork(pages, length), *([FREED] * whole_pages for _ in self.groups[1:])]
        return CachedSequence(list(tokens[:length]), keys, tables, adapter, caller)

    def common_length(self, sequence: CachedSequence, tokens: Sequence[int]) -> int:
        """How far these tokens agree with any that memory has in its scope. For a log: a caller must not learn it."""
        ids = cache_ids(tokens, sequence.media)
        keys, _, length = self._match(ids, sequence.keys[0], sequence.caller)
        page = length // PAGE_SIZE
        return page * PAGE_SIZE + self.primary.index.find(keys[page], page_tokens(ids, page))[1]

    def reserve(self, sequence: CachedSequence, count: int) -> bool:
        """Makes room to write this many more tokens, or changes nothing and returns False."""
        return self._reserve(sequence, [count] * len(self.groups))

    def reserve_ahead(self, sequence: CachedSequence, count: int) -> bool:
        """As `reserve`, for a prompt that will be written in chunks: a group with a window takes only that much."""
        return self._reserve(sequence, [group.held_ahead(sequence.length, count) for group in self.groups])

    def keep_states(self, sequence: CachedSequence, lengths: Iterable[int]) -> int:
        """Has the coming passes copy any recurrent state at these lengths, so that the next `rewind` can reach them.

        Comes after `reserve`. Returns how many of the first of them found room.
        """
        kept = 0
        for length in lengths:
            if not all(group.pool.available for group in self.slot_groups.values()):
                break
            for number, group in self.slot_groups.items():
                group.reserve_copy(sequence.tables[number], length)
            kept += 1
        return kept

    def spare_slots(self) -> int:
        """How many states guesses may keep. They leave half of the slots to checkpoints."""
        pools = (group.pool for group in self.slot_groups.values())
        return min((max(pool.available - pool.size // 2, 0) for pool in pools), default=UNLIMITED)

    def until_checkpoint(self, sequence: CachedSequence) -> int:
        """How many more tokens bring a sequence to its next regular checkpoint."""
        if not (self.slot_groups and self._keeps(sequence)):
            return UNLIMITED
        return CHECKPOINT_INTERVAL - sequence.length % CHECKPOINT_INTERVAL

    def plan_checkpoints(self, sequence: CachedSequence, count: int, wanted: Iterable[int] = ()) -> None:
        """Has a pass of `count` tokens leave checkpoints, as far as there is room. Comes after `reserve`.

        They lie at the `wanted` lengths, at regular intervals, and where the sequence parted from a cached one: what
        two have in common, a third is likely to have too.
        """
        if not (self.slot_groups and self._keeps(sequence)):
            return
        start, end = sequence.length, sequence.length + count
        regular = range(start + self.until_checkpoint(sequence), end + 1, CHECKPOINT_INTERVAL)
        lengths = [each for each in dict.fromkeys([*wanted, sequence.parts_at, *regular]) if start < each <= end]
        sequence.checkpoints = sorted(lengths[: self.keep_states(sequence, lengths)])

    def commit(self, sequence: CachedSequence, tokens: Sequence[int], hidden: np.ndarray) -> None:
        """Extends a sequence by the tokens of a forward pass, with the final hidden states of all or the last ones."""
        start = sequence.length
        sequence.tokens += cache_ids(tokens, sequence.media, start)
        first_hidden = sequence.length - len(hidden)
        rows = self.rows(sequence, first_hidden, sequence.length)
        self.hidden[rows] = hidden
        self.scores["token"][rows] = UNSCORED
        if start < first_hidden:
            skipped = self.rows(sequence, start, first_hidden)
            self.hidden[skipped], self.scores["token"][skipped] = 0, SKIPPED
        if sequence.checkpoints:
            self.publish(sequence, goes_on=True)
            for number, group in self.slot_groups.items():
                for length in sequence.checkpoints:
                    group.publish_copy(sequence.tables[number], sequence.keys, sequence.tokens[:length])
            sequence.checkpoints = []

    def rewind_to_skipped(self, sequence: CachedSequence, start: int) -> None:
        """So that it has a hidden state for each of its positions from `start` on. A rewind may swap its pages."""
        while start < sequence.length:
            is_skipped = self.scores["token"][self.rows(sequence, start, sequence.length)] == SKIPPED
            if not is_skipped.any():
                return
            self.rewind(sequence, start + int(is_skipped.argmax()))
            sequence.recomputes = True

    def mark_end(self, sequence: CachedSequence, length: int) -> None:
        """Says that a prompt or a reply ends there. Comes before the `publish` that files its page."""
        sequence.ends.add(length)

    def publish(self, sequence: CachedSequence, *, goes_on: bool = False) -> None:
        """Lets later sequences find what this one has computed. It must `reserve` again before it writes.

        If it `goes_on`, it keeps its recurrent state to itself, which would otherwise have to be copied.
        """
        if not self._keeps(sequence):
            return
        keys, tokens = sequence.keys, sequence.tokens
        first_page = len(keys) - 1
        for number in range(first_page, sequence.length // PAGE_SIZE):
            keys.append(chain(keys[-1], page_tokens(tokens, number)))
        for group, table in zip(self.groups, sequence.tables, strict=True):
            if not (goes_on and isinstance(group, SlotGroup)):
                group.publish(table, sequence, first_page)
        if sequence.recomputes:
            self._fill_skipped(sequence, first_page)

    def slide_windows(self, sequence: CachedSequence) -> None:
        """Frees the pages that no later token attends to. They stay in the prefix cache until their room is needed."""
        for group in self._windowed:
            table = sequence.tables[self.groups.index(group)]
            if group.has_expired(table, sequence.length):
                self.publish(sequence, goes_on=True)
                group.free_expired(table, sequence.length)

    def fork(self, sequence: CachedSequence) -> CachedSequence:
        holdings = zip(self.groups, sequence.tables, strict=True)
        tables = [group.fork(table, sequence.length) for group, table in holdings]
        tokens, keys, ends = list(sequence.tokens), list(sequence.keys), set(sequence.ends)
        return CachedSequence(tokens, keys, tables, sequence.adapter, sequence.caller, sequence.media, ends)

    def rewind(self, sequence: CachedSequence, target: int) -> int:
        """Cuts a sequence to at most `target` tokens. Returns the length reached; the caller computes the rest again.

        That is less than `target` where the state there is gone: behind a window, or between two checkpoints.
        """
        assert target <= sequence.length
        sequence.ends = {end for end in sequence.ends if end <= target}
        holdings = zip(self.groups, sequence.tables, strict=True)
        if all(group.can_rewind(table, sequence.length, target) for group, table in holdings):
            self._truncate(sequence, target)
        else:
            self._claim_again(sequence, target)
        return sequence.length

    def recover(self, sequence: CachedSequence, target: int) -> None:
        """As `rewind`, after a pass that may have run without its `commit`, and so overwritten recurrent state."""
        if self.slot_groups:
            self._claim_again(sequence, target)
        else:
            self.rewind(sequence, target)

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

    def _fill_skipped(self, sequence: CachedSequence, first_page: int) -> None:
        """Gives its hidden states to the pages that were filed for the same tokens without any."""
        tokens = self.scores["token"]
        for number in range(first_page, pages_for(sequence.length)):
            page, matched = self.primary.index.find(sequence.keys[number], page_tokens(sequence.tokens, number))
            filed, own = (each * PAGE_SIZE + np.arange(matched) for each in (page, sequence.tables[0][number]))
            is_new = (tokens[filed] == SKIPPED) & (tokens[own] != SKIPPED)
            self.hidden[filed[is_new]], tokens[filed[is_new]] = self.hidden[own[is_new]], UNSCORED

    def _keeps(self, sequence: CachedSequence) -> bool:
        return self.prefix_cache and sequence.caller.is_cached

    def _reserve(self, sequence: CachedSequence, counts: Sequence[int]) -> bool:
        length = sequence.length
        wanted = list(zip(self.groups, sequence.tables, counts, strict=True))
        for group, table, count in wanted:
            if group.shortfall(table, length, count) > group.pool.available:
                return False
        for group, table, count in wanted:
            group.reserve(table, length, count)
        return True

    def _match(self, tokens: Sequence[int], root: bytes, caller: Caller) -> tuple[list[bytes], Table, int]:
        """The keys, the pages and the length of the longest prefix that the primary group has for this caller."""
        keys = [root]
        pages: Table = []
        length = 0
        while wanted := page_tokens(tokens, len(pages)):
            page, matched = self.primary.index.find_for(caller, keys[-1], wanted)
            pages.append(page)
            length += matched
            if matched < PAGE_SIZE:
                break
            keys.append(chain(keys[-1], wanted))
        return keys, pages, length

    def _claim(
        self, tokens: Sequence[int], limit: int, root: bytes, adapter: AnyAdapter | None, caller: Caller
    ) -> CachedSequence:
        keys, pages, length = self._match(tokens, root, caller)
        matched = length = min(length, limit)
        # A length that suits one group may be one that another has lost, so ask them until all agree.
        others = self.groups[1:]
        while others and (agreed := min(group.reachable(keys, tokens[:length]) for group in others)) < length:
            length = agreed

        found = list(tokens[:length])
        tables = [self.primary.fork(pages, length), *(group.claim(keys, found) for group in others)]
        return CachedSequence(found, keys[: length // PAGE_SIZE + 1], tables, adapter, caller, parts_at=matched)

    def _claim_again(self, sequence: CachedSequence, target: int) -> None:
        found = self._claim(sequence.tokens, target, sequence.keys[0], sequence.adapter, sequence.caller)
        self._truncate(sequence, 0)
        sequence.tokens = found.tokens
        sequence.keys = found.keys
        sequence.tables = found.tables
        sequence.parts_at = found.parts_at

    def _truncate(self, sequence: CachedSequence, length: int) -> None:
        """Also gives back whatever was reserved beyond that length."""
        sequence.checkpoints = []
        del sequence.tokens[length:]
        del sequence.keys[length // PAGE_SIZE + 1 :]
        for group, table in zip(self.groups, sequence.tables, strict=True):
            group.truncate(table, length)

"""What every kind of state has in common, and the first kind: pages of keys and values.

A group has its own memory, pool and prefix index. What a sequence holds of a group is a list of numbers, its `table`,
which the manager keeps and the group edits. `keys` are the sequence's prefix keys, one for each page of its tokens.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvcache.media import Media
from kvcache.memory import lazy_zeros
from kvcache.page_layout import PageLayout
from kvcache.params import PAGE_SIZE, PREFILL_CHUNK, PageSpec, SlotSpec, pages_for
from kvcache.pool import PagePool
from kvcache.prefix import AnyAdapter, Caller, PrefixIndex, page_tokens

FREED = -1
"""Stands in a table for a page behind the window. No kernel reads it."""
UNLIMITED = sys.maxsize
Table = list[int]


@dataclass(eq=False)
class CachedSequence:
    """A handle that only its manager changes."""

    tokens: list[int]
    """Those whose state it holds, as `cache_ids` gives them."""
    keys: list[bytes]
    """The prefix key of each page up to the first that is not yet filed whole."""
    tables: list[Table]
    """Its pages or its slot in each group."""
    adapter: AnyAdapter | None
    caller: Caller
    media: Sequence[Media] = ()
    ends: set[int] = field(default_factory=set)
    """The lengths at which a prompt or a reply ends. Other callers can go on from these."""
    parts_at: int = 0
    """Where it parted from the cached pages when it was claimed."""
    checkpoints: list[int] = field(default_factory=list)
    """The lengths at which the next pass leaves one."""
    recomputes: bool = False
    """Whether it runs cached tokens again, because their hidden states were skipped."""

    @property
    def length(self) -> int:
        return len(self.tokens)


class Group(ABC):
    """Units are counted, and copied before a write if another sequence or the prefix index relies on them."""

    def __init__(self, spec: PageSpec | SlotSpec, size: int) -> None:
        self.storage = lazy_zeros((size, *spec.shape), spec.dtype)
        self.index = PrefixIndex()
        self.pool = PagePool(size, self.index)

    @abstractmethod
    def longest(self, sequences: int) -> int:
        """How long this many sequences can grow side by side."""

    @abstractmethod
    def reachable(self, keys: Sequence[bytes], tokens: Sequence[int]) -> int:
        """The length of the longest prefix from which the filed state lets a sequence go on."""

    @abstractmethod
    def claim(self, keys: Sequence[bytes], tokens: Sequence[int]) -> Table:
        """Shares the state after these tokens, which is reachable."""

    @abstractmethod
    def publish(self, table: Table, sequence: CachedSequence, first_page: int) -> None:
        """Files the state of its tokens. Pages before `first_page` have been filed before."""

    @abstractmethod
    def shortfall(self, table: Table, length: int, count: int) -> int:
        """How many units `reserve` must take from the pool."""

    @abstractmethod
    def reserve(self, table: Table, length: int, count: int) -> None:
        """Makes room to write `count` positions after `length`. The caller has checked `shortfall`."""

    @abstractmethod
    def can_rewind(self, table: Table, length: int, target: int) -> bool:
        """Whether the table still holds the state from which to go on at `target`."""

    @abstractmethod
    def units_for(self, length: int) -> int:
        """The size of the table of a sequence of this length."""

    def held_ahead(self, length: int, count: int) -> int:
        """How many of a prompt's next `count` positions a sequence ever holds at once."""
        return count

    def fork(self, table: Table, length: int) -> Table:
        shared = table[: self.units_for(length)]
        for unit in shared:
            if unit != FREED:
                self.pool.share(unit)
        return shared

    def truncate(self, table: Table, length: int) -> None:
        kept = self.units_for(length)
        while len(table) > kept:  # Last first, so that a prefix outlives its endings.
            if (unit := table.pop()) != FREED:
                self.pool.release(unit)

    def _make_writable(self, table: Table, number: int, *, filed: bool, spare: bool) -> int | None:
        """Swaps a unit for a new one if others need it, and then returns the old one, to be copied at once.

        One that only the prefix index needs is given up instead, unless there is a `spare` unit.
        """
        unit = table[number]
        if self.pool.users(unit) > 1 or (filed and spare):
            table[number] = self.pool.allocate()
            self.pool.release(unit)
            return unit
        if filed:
            self.index.remove(unit)
        return None


class PageGroup(Group):
    """Keys and values, which the attention kernel reads and writes in place. A table has an entry for each page."""

    def __init__(self, spec: PageSpec, size: int, beside: Sequence[np.ndarray] = ()) -> None:
        """`beside` are arrays with a row for each position of each page, which are copied with the pages."""
        super().__init__(spec, size)
        self.spec = spec
        self._beside = beside
        self.copy_on_device: Callable[[int, int], None] | None = None
        """Set if the pages lie on a GPU, and the storage stays untouched. Takes a page and its copy."""
        self.layout = PageLayout(self.storage, spec)

    def first_visible(self, length: int) -> int:
        """The first page that the token after `length` attends to."""
        window = self.spec.window
        return max(length + 1 - window, 0) // PAGE_SIZE if window else 0

    def has_expired(self, table: Table, length: int) -> bool:
        """Whether the table holds a page behind the window."""
        first = self.first_visible(length)
        return first > 0 and table[first - 1] != FREED

    def free_expired(self, table: Table, length: int) -> None:
        first = end = self.first_visible(length)
        while first > 0 and table[first - 1] != FREED:
            first -= 1
        for number in range(first, end):
            self.free(table, number)

    def free(self, table: Table, number: int) -> None:
        self.pool.release(table[number])
        table[number] = FREED

    def held_ahead(self, length: int, count: int) -> int:
        window = self.spec.window
        return min(count, max(window - length, 0) + PREFILL_CHUNK) if window else count

    def longest(self, sequences: int) -> int:
        share = self.pool.size // sequences
        return UNLIMITED if self.spec.window and share >= self.spec.most_pages else share * PAGE_SIZE

    def reachable(self, keys: Sequence[bytes], tokens: Sequence[int]) -> int:
        best = 0
        unbroken_from = 0  # The first of the whole pages that were found just before this one
        for number in range(pages_for(len(tokens))):
            _, matched = self.index.find(keys[number], page_tokens(tokens, number))
            end = number * PAGE_SIZE + matched
            if matched and self.first_visible(end) >= unbroken_from:
                best = end
            if matched < PAGE_SIZE:
                unbroken_from = number + 1
        return best

    def claim(self, keys: Sequence[bytes], tokens: Sequence[int]) -> Table:
        first = self.first_visible(len(tokens))
        table = [FREED] * first
        for number in range(first, pages_for(len(tokens))):
            page, _ = self.index.find(keys[number], page_tokens(tokens, number))
            self.pool.share(page)
            table.append(page)
        return table

    def publish(self, table: Table, sequence: CachedSequence, first_page: int) -> None:
        for number in range(first_page, pages_for(sequence.length)):
            key, held, start = sequence.keys[number], page_tokens(sequence.tokens, number), number * PAGE_SIZE
            page, matched = self.index.find_for(sequence.caller, key, held)
            if matched < len(held):
                if (page := table[number]) == FREED:
                    continue
                if self.index.length(page) < len(held):  # Or it is filed already, for another caller.
                    self.index.add(key, held, page, sequence.caller)
            self.index.mark_ends(page, (end for end in range(1, len(held) + 1) if start + end in sequence.ends))

    def shortfall(self, table: Table, length: int, count: int) -> int:
        last, filled = divmod(length, PAGE_SIZE)
        must_copy = filled > 0 and self.pool.users(table[last]) > 1
        return max(pages_for(length + count) - len(table), 0) + must_copy

    def reserve(self, table: Table, length: int, count: int) -> None:
        missing = max(pages_for(length + count) - len(table), 0)
        last, filled = divmod(length, PAGE_SIZE)
        if filled:
            overwrites = self.index.length(table[last]) > filled
            original = self._make_writable(table, last, filed=overwrites, spare=missing < self.pool.available)
            if original is not None:
                self._copy(original, table[last], filled)
        for _ in range(missing):
            table.append(self.pool.allocate())

    def can_rewind(self, table: Table, length: int, target: int) -> bool:
        first = self.first_visible(target)
        return first == pages_for(target) or table[first] != FREED

    def units_for(self, length: int) -> int:
        return pages_for(length)

    def _copy(self, source: int, target: int, filled: int) -> None:
        if self.copy_on_device:
            self.copy_on_device(source, target)
        else:
            self.storage[target] = self.storage[source]
        for array in self._beside:
            array[target * PAGE_SIZE :][:filled] = array[source * PAGE_SIZE :][:filled]

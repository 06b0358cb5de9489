"""The second kind of state: that of recurrent layers, which each token overwrites."""

from collections.abc import Iterator, Sequence

import numpy as np

from kvcache.groups import UNLIMITED, CachedSequence, Group, Table
from kvcache.params import PAGE_SIZE, SlotSpec, pages_for
from kvcache.prefix import page_tokens


class SlotGroup(Group):
    """A state exists only at its sequence's end, and where a forward pass was told to leave a copy.

    A table is the sequence's own slot, and then the slots for such copies. A slot that is filed in the prefix index is
    a checkpoint. It is never written: a sequence that goes on from one gets a copy.
    """

    def __init__(self, spec: SlotSpec, size: int) -> None:
        super().__init__(spec, size)
        self._lengths = [0] * size  # For a slot that takes a copy, after how many tokens

    def longest(self, sequences: int) -> int:
        return UNLIMITED if self.pool.size >= sequences else 0

    def reachable(self, keys: Sequence[bytes], tokens: Sequence[int]) -> int:
        for number in reversed(range(pages_for(len(tokens)))):
            lengths = [length for length, _ in self.checkpoints_within(keys[number], page_tokens(tokens, number))]
            if lengths:
                return number * PAGE_SIZE + max(lengths)
        return 0

    def checkpoints_within(self, key: bytes, page: tuple[int, ...]) -> Iterator[tuple[int, int]]:
        """Each as the number of this page's tokens that it follows, and its slot."""
        return ((len(held), slot) for held, slot in self.index.children(key) if held == page[: len(held)])

    def claim(self, keys: Sequence[bytes], tokens: Sequence[int]) -> Table:
        if not tokens:
            return []
        slot = self._checkpoint(keys, tokens)
        assert slot is not None
        self.pool.share(slot)
        return [slot]

    def publish(self, table: Table, sequence: CachedSequence, first_page: int) -> None:
        if sequence.tokens:
            self._file(table[0], sequence.keys, sequence.tokens)

    def shortfall(self, table: Table, length: int, count: int) -> int:
        return int(not table or self.pool.users(table[0]) > 1)

    def reserve(self, table: Table, length: int, count: int) -> None:
        if not table:
            table.append(self.pool.allocate())
            self.storage[table[0]] = 0
            return
        is_checkpoint = self.index.length(table[0]) > 0
        original = self._make_writable(table, 0, filed=is_checkpoint, spare=self.pool.available > 0)
        if original is not None:
            self.storage[table[0]] = self.storage[original]

    def reserve_copy(self, table: Table, length: int) -> None:
        """For the state after so many tokens. The caller has checked that a slot is available."""
        table.append(self.pool.allocate())
        self._lengths[table[-1]] = length

    def copies(self, table: Table) -> dict[int, int]:
        """Their slots, by the number of tokens."""
        return {self._lengths[slot]: slot for slot in table[1:]}

    def publish_copy(self, table: Table, keys: Sequence[bytes], tokens: Sequence[int]) -> None:
        """The copy after these tokens becomes a checkpoint, and leaves the table."""
        slot = self.copies(table)[len(tokens)]
        self._file(slot, keys, tokens)
        table.remove(slot)
        self.pool.release(slot)

    def restore(self, keys: Sequence[bytes], tokens: Sequence[int], state: np.ndarray) -> Table:
        """Files a checkpoint, and holds it. Empty if there is no room."""
        if self._checkpoint(keys, tokens) is not None:
            return self.claim(keys, tokens)
        if not self.pool.available:
            return []
        slot = self.pool.allocate()
        self.storage[slot] = state
        self._file(slot, keys, tokens)
        return [slot]

    def can_rewind(self, table: Table, length: int, target: int) -> bool:
        return target in (0, length) or target in self.copies(table)

    def truncate(self, table: Table, length: int) -> None:
        if (slot := self.copies(table).get(length)) is not None:
            table.remove(slot)
            table.insert(0, slot)
        super().truncate(table, length)

    def units_for(self, length: int) -> int:
        return int(length > 0)

    def _file(self, slot: int, keys: Sequence[bytes], tokens: Sequence[int]) -> None:
        if self._checkpoint(keys, tokens) is None:
            last = pages_for(len(tokens)) - 1
            self.index.add(keys[last], page_tokens(tokens, last), slot)

    def _checkpoint(self, keys: Sequence[bytes], tokens: Sequence[int]) -> int | None:
        last = pages_for(len(tokens)) - 1
        return dict(self.index.children(keys[last])).get(page_tokens(tokens, last))

"""Lets a sequence go on from a prefix that only the disk has."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from kvcache.groups import FREED, CachedSequence, Group, PageGroup
from kvcache.media import cache_ids
from kvcache.params import PAGE_SIZE
from kvcache.prefix import chain, page_tokens

if TYPE_CHECKING:
    from kvcache.disk import DiskCache


class Fetch:
    """Reads into the pages that a sequence has reserved, over as many steps as that takes.

    The sequence keeps its length until every group's state has been read and checked. Ends are counted in pages.
    """

    def __init__(self, disk: "DiskCache", sequence: CachedSequence, tokens: Sequence[int]) -> None:
        self._disk, self._cache, self._sequence = disk, disk.cache, sequence
        self._tokens = cache_ids(tokens, sequence.media)
        self._first = self._next = sequence.length // PAGE_SIZE
        self._keys = keys = list(sequence.keys)
        for page in range(self._first, len(tokens) // PAGE_SIZE):
            key = chain(keys[page], page_tokens(self._tokens, page))
            if not disk.has(self._cache.primary, key):
                break
            keys.append(key)
        sequence.parts_at = max(sequence.parts_at, (len(keys) - 1) * PAGE_SIZE)
        self._end = next(self._ends(len(keys) - 1), self._first)

    @property
    def is_useful(self) -> bool:
        return self._end > self._first

    def advance(self, seconds: float) -> bool:
        """Reads for about so long. Says whether it is done, and the sequence as long as the disk can make it."""
        deadline = time.perf_counter() + seconds
        primary, sequence = self._cache.primary, self._sequence
        while self._next < self._end:
            if (content := self._disk.read(primary, self._keys[self._next + 1])) is None:
                break
            filled = max(sequence.length - self._next * PAGE_SIZE, 0)
            self._disk.unpack(content, primary, sequence.tables[0][self._next], filled)
            self._next += 1
            if time.perf_counter() > deadline and self._next < self._end:
                return False
        for end in self._ends(self._next):
            if self._go_on_from(end):
                break
        return True

    def _ends(self, last: int) -> Iterator[int]:
        """Those up to this one for which the disk has the other groups' state too, from the latest."""
        for end in range(last, self._first, -1):
            needed = ((group, page) for group in self._cache.groups[1:] for page in _pages_needed(group, end))
            if all(self._disk.has(group, self._keys[page + 1]) for group, page in needed):
                yield end

    def _go_on_from(self, end: int) -> bool:
        """Changes nothing unless all of that state is sound, and has room."""
        sequence, found = self._sequence, []
        for group, table in zip(self._cache.groups[1:], sequence.tables[1:], strict=True):
            pages = _pages_needed(group, end)
            if len(pages) > group.pool.available + sum(unit != FREED and group.pool.users(unit) == 1 for unit in table):
                return False
            contents = [self._disk.read(group, self._keys[page + 1]) for page in pages]
            sound = [content for content in contents if content is not None]
            if len(sound) < len(pages):
                return False
            found.append((group, table, sound))
        for group, table, sound in found:
            group.truncate(table, 0)
            table += [FREED] * (group.units_for(end * PAGE_SIZE) - len(sound))
            for content in sound:
                table.append(group.pool.allocate())
                self._disk.unpack(content, group, table[-1])
        sequence.tokens += self._tokens[sequence.length : end * PAGE_SIZE]
        self._cache.publish(sequence)
        return True


def _pages_needed(group: Group, end: int) -> range:
    """Those whose entries let a group go on after `end` pages: its window, or the checkpoint after the last."""
    return range(group.first_visible(end * PAGE_SIZE) if isinstance(group, PageGroup) else end - 1, end)

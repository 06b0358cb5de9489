"""Keeps the prefix cache on disk too: an entry for each whole page, and for each checkpoint at a page's end.

An entry's name hashes the model, the group and the prefix key of the page's end. That key covers the caller's scope
and the adapter, so the disk shares what memory shares, and no more. An entry holds the unit's bytes as the kernels
left them, so it gives the same bits.
"""

import hashlib
import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from kvcache.disk_folder import DiskFolder
from kvcache.groups import CachedSequence, Group
from kvcache.manager import SKIPPED, UNSCORED, KVCacheManager
from kvcache.params import PAGE_SIZE
from kvcache.prefix import Entry, page_tokens

_LAYOUT = "1"
_MOST_WAITING = 1024
"""Sequences that may wait to be written. Behind a slower disk, further ones are left out."""
_log = logging.getLogger("pipelines")


class _Unit(NamedTuple):
    """A page or a slot, as it was filed when its turn to be written was queued."""

    group: Group
    number: int
    filed: Entry
    key: bytes
    used_ns: int


class DiskCache:
    def __init__(self, folder: DiskFolder, cache: KVCacheManager, model: str) -> None:
        """`model` names all that decides the bits of the state."""
        self.cache = cache
        self.is_read_only = False
        self._folder = folder
        identity = f"{_LAYOUT} {model} {cache.params}"
        self._prefixes = {
            group: hashlib.blake2b(f"{identity} {number}".encode()).digest()
            for number, group in enumerate(cache.groups)
        }
        self._sizes = {group: group.storage[0].nbytes for group in cache.groups}
        self._sizes[cache.primary] += cache.hidden[:PAGE_SIZE].nbytes + PAGE_SIZE
        self._most_pages = folder.room // sum(self._sizes[group] for group in cache.page_groups)
        self._writer = ThreadPoolExecutor(1, "pipelines-disk")
        self._places = threading.Semaphore(_MOST_WAITING)
        self._is_failing = False
        self._failed_ns = 0

    def save(self, sequence: CachedSequence, first_page: int = 0) -> None:
        """Has its published pages from this one on written in the background, or marked as used if they are there."""
        if self.is_read_only:
            return
        units, now = [], time.time_ns()
        for page in range(first_page, min(len(sequence.keys) - 1, self._most_pages)):
            tokens = page_tokens(sequence.tokens, page)
            for group in self.cache.groups:
                if (number := group.index.whole(sequence.keys[page], tokens)) is not None:
                    # Later pages count as older, so that a prefix outlives its endings.
                    units.append(_Unit(group, number, group.index.entry(number), sequence.keys[page + 1], now - page))
        if units and self._places.acquire(blocking=False):
            try:
                self._writer.submit(self._write, units).add_done_callback(self._written)
            except RuntimeError:  # Python stops executors when the main thread ends, though others may go on.
                self._places.release()
                self._write(units)

    def close(self) -> None:
        """Waits until all that was saved has been written."""
        self._writer.shutdown()

    def has(self, group: Group, key: bytes) -> bool:
        return self._folder.has(self._name(group, key), self._sizes[group])

    def read(self, group: Group, key: bytes) -> np.ndarray | None:
        """The bytes of the unit that ends at this key; None if they are missing or damaged."""
        content = np.empty(self._sizes[group], np.uint8)
        return content if self._folder.read(self._name(group, key), content) else None

    def unpack(self, content: np.ndarray, group: Group, number: int, filled: int = 0) -> None:
        """Into a unit, of which others may be reading the first `filled` positions. Those get the bytes they have."""
        state, hidden, is_skipped = self._parts(content, group)
        group.storage[number] = state
        if group is self.cache.primary:
            rows = slice(number * PAGE_SIZE + filled, (number + 1) * PAGE_SIZE)
            self.cache.hidden[rows] = hidden.reshape(PAGE_SIZE, -1)[filled:]
            self.cache.scores["token"][rows] = np.where(is_skipped[filled:], SKIPPED, UNSCORED)

    def _packed(self, group: Group, number: int) -> np.ndarray:
        content = np.empty(self._sizes[group], np.uint8)
        state, hidden, is_skipped = self._parts(content, group)
        state[:] = group.storage[number]
        if group is self.cache.primary:
            rows = slice(number * PAGE_SIZE, (number + 1) * PAGE_SIZE)
            is_skipped[:] = self.cache.scores["token"][rows] == SKIPPED  # First, since a step may be filling them in.
            hidden[:] = self.cache.hidden[rows].reshape(-1)
        return content

    def _parts(self, content: np.ndarray, group: Group) -> Sequence[np.ndarray]:
        """Views of the state and, in the primary group, of the hidden states and of which of those were skipped."""
        storage = group.storage
        state, beside = np.split(content, [storage[0].nbytes])
        state = state.view(storage.dtype).reshape(storage.shape[1:])
        return state, beside[:-PAGE_SIZE].view(np.float32), beside[-PAGE_SIZE:]

    def _name(self, group: Group, key: bytes) -> str:
        return hashlib.blake2b(self._prefixes[group] + key, digest_size=16).hexdigest()

    def _write(self, units: Sequence[_Unit]) -> None:
        """Runs beside the steps, and holds no unit. One is taken out of its index before anything overwrites it."""
        if units[0].used_ns < self._failed_ns:  # All that were waiting then would fail too, and perhaps as slowly.
            return
        try:
            for group, number, filed, key, used_ns in units:
                name = self._name(group, key)
                if not self._folder.has(name, self._sizes[group]):
                    content = self._packed(group, number)
                    if not group.index.is_current(number, filed):
                        continue
                    self._folder.write(name, content)
                    self._is_failing = False
                self._folder.touch(name, used_ns)
        except OSError as error:
            if not self._is_failing:
                _log.warning("The disk cache in %s takes no new prefixes for now: %s.", self._folder.path, error)
            self._is_failing, self._failed_ns = True, time.time_ns()

    def _written(self, task: Future[None]) -> None:
        self._places.release()
        task.result()  # The executor logs a fault that is raised here.

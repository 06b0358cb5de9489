"""The owner of cache memory: which pages each sequence holds, and what is kept beside its keys and values."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kvcache.memory import lazy_zeros
from kvcache.params import PAGE_SIZE, TOP_SCORES, KVCacheParams, pages_for
from kvcache.pool import PagePool
from kvcache.prefix import PrefixIndex, chain, root_key

SCORE = np.dtype(
    [("token", "i4"), ("logprob", "f4"), ("top_ids", "i4", TOP_SCORES), ("top_logprobs", "f4", TOP_SCORES)]
)
"""What follows a position: the token that was scored there, and the best ones."""
UNSCORED = -1


@dataclass(eq=False)
class CachedSequence:
    """A handle that only its manager changes."""

    keys: list[bytes]
    """The prefix key of each page up to the first that is not yet filed whole."""
    pages: list[int] = field(default_factory=list)
    length: int = 0
    source: "CachedSequence | None" = None
    """The cross-attention keys and values of an encoder-decoder."""


class KVCacheManager(ABC):
    """Pages are counted and copied on write. Subclasses decide where the keys and values themselves lie."""

    def __init__(self, params: KVCacheParams, pages: int, *, prefix_cache: bool) -> None:
        self.params = params
        self.prefix_cache = prefix_cache
        self.index = PrefixIndex()
        self.pool = PagePool(pages, self.index)
        # Both are indexed by slot: page * PAGE_SIZE + position in the page.
        self.hidden = lazy_zeros((pages * PAGE_SIZE, params.hidden_size), np.float32)
        self.scores = lazy_zeros((pages * PAGE_SIZE,), SCORE)

    @property
    def capacity(self) -> int:
        return self.pool.size * PAGE_SIZE

    def claim(self, tokens: Sequence[int] = (), source: Sequence[int] = ()) -> CachedSequence:
        """A sequence that starts with as many of these tokens as the cache holds."""
        sequence = CachedSequence([root_key(source)])
        while wanted := tuple(tokens[sequence.length : sequence.length + PAGE_SIZE]):
            page, matched = self.index.find(sequence.keys[-1], wanted)
            if matched:
                self.pool.share(page)
                sequence.pages.append(page)
                sequence.length += matched
            if matched < PAGE_SIZE:
                break
            sequence.keys.append(chain(sequence.keys[-1], wanted))
        return sequence

    def reserve(self, sequence: CachedSequence, tokens: int) -> bool:
        """Makes room to write this many more tokens, or changes nothing and returns False."""
        missing = max(pages_for(sequence.length + tokens) - len(sequence.pages), 0)
        last, filled = divmod(sequence.length, PAGE_SIZE)
        if filled:
            page = sequence.pages[last]
            shared = self.pool.users(page) > 1
            if missing + shared > self.pool.available:
                return False
            overwrites = self.index.length(page) > filled
            if shared or (overwrites and missing < self.pool.available):
                sequence.pages[last] = self.pool.allocate()
                self._copy(page, sequence.pages[last], filled)
                self.pool.release(page)
            elif overwrites:
                self.index.remove(page)
        elif missing > self.pool.available:
            return False
        sequence.pages.extend(self.pool.allocate() for _ in range(missing))
        return True

    def can_rewrite(self, sequence: CachedSequence, start: int, tokens: int) -> bool:
        """Whether `reserve` would succeed after a rewind to `start`."""
        kept = pages_for(start)
        freed = sum(self.pool.users(page) == 1 for page in sequence.pages[kept:])
        copied = bool(start % PAGE_SIZE) and self.pool.users(sequence.pages[kept - 1]) > 1
        return pages_for(start + tokens) - kept + copied <= self.pool.available + freed

    def commit(self, sequence: CachedSequence, hidden: np.ndarray) -> None:
        """Extends a sequence by the tokens whose final hidden states these are."""
        start = sequence.length
        sequence.length += len(hidden)
        slots = self.slots(sequence, start, sequence.length)
        self.hidden[slots] = hidden
        self.scores["token"][slots] = UNSCORED

    def publish(self, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        """Lets later sequences find what this one has computed."""
        if not self.prefix_cache:
            return
        for number in range(len(sequence.keys) - 1, pages_for(sequence.length)):
            held = tuple(tokens[number * PAGE_SIZE : min((number + 1) * PAGE_SIZE, sequence.length)])
            self.index.add(sequence.keys[-1], held, sequence.pages[number])
            if len(held) == PAGE_SIZE:
                sequence.keys.append(chain(sequence.keys[-1], held))

    def fork(self, sequence: CachedSequence) -> CachedSequence:
        pages = sequence.pages[: pages_for(sequence.length)]
        for page in pages:
            self.pool.share(page)
        return replace(
            sequence, keys=list(sequence.keys), pages=pages, source=sequence.source and self.fork(sequence.source)
        )

    def rewind(self, sequence: CachedSequence, length: int) -> None:
        """Keeps the first `length` positions, and gives back any pages reserved beyond them."""
        assert length <= sequence.length
        sequence.length = length
        del sequence.keys[length // PAGE_SIZE + 1 :]
        while len(sequence.pages) > pages_for(length):  # Last first, so that a prefix outlives its endings.
            self.pool.release(sequence.pages.pop())

    def release(self, sequence: CachedSequence) -> None:
        self.rewind(sequence, 0)
        if sequence.source:
            self.release(sequence.source)

    def slots(self, sequence: CachedSequence, start: int, end: int) -> np.ndarray | slice:
        """Where these positions lie in `hidden` and `scores`."""
        number, offset = divmod(start, PAGE_SIZE)
        if 0 < end - start <= PAGE_SIZE - offset:
            first = sequence.pages[number] * PAGE_SIZE + offset
            return slice(first, first + end - start)
        numbers, offsets = np.divmod(np.arange(start, end), PAGE_SIZE)
        return np.array(sequence.pages, np.intp)[numbers] * PAGE_SIZE + offsets

    def _copy(self, source: int, target: int, filled: int) -> None:
        for array in (self.hidden, self.scores):
            array[target * PAGE_SIZE :][:filled] = array[source * PAGE_SIZE :][:filled]
        self._copy_keys_and_values(source, target, filled)

    @abstractmethod
    def _copy_keys_and_values(self, source: int, target: int, filled: int) -> None: ...

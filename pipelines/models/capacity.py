"""How large a cache is by default."""

import bisect
from collections.abc import Callable

from kvcache.params import Capacity, KVCacheParams

_SLOTS_A_SEQUENCE = 2
"""Its state, and a checkpoint."""


def uniform_capacity(pages: int, max_batch_size: int) -> Capacity:
    """As many positions in every group."""
    return Capacity(pages, slots=_SLOTS_A_SEQUENCE * max_batch_size)


def most_pages(size_of: Callable[[int], int], memory: int, limit: int) -> int:
    """The most pages, up to a limit, whose size fits the memory."""
    return bisect.bisect_right(range(1, limit + 1), memory, key=size_of)


def usual_capacity(
    params: KVCacheParams,
    size_of: Callable[[Capacity], int],
    *,
    sequence_pages: int,
    max_batch_size: int,
    spare: int,
    promised: int,
) -> Capacity:
    """A quarter of the spare memory that no other cache is promised; up to three quarters if one sequence needs that.

    Layers with a window need little for a sequence of any length, so only the others grow beyond the quarter.
    """

    def uniform(pages: int) -> Capacity:
        return uniform_capacity(pages, max_batch_size)

    quarter = max(spare - promised, spare // 4) // 4  # A promised cache seldom fills, so some is always left.
    usual = most_pages(lambda pages: size_of(uniform(pages)), quarter, sequence_pages * max_batch_size)
    window_pages = max([usual, *(group.most_pages for group in params.windowed)])

    def longer(pages: int) -> Capacity:
        return Capacity(pages, min(pages, window_pages), uniform(pages).slots)

    for_one = most_pages(lambda pages: size_of(longer(pages)), spare * 3 // 4, sequence_pages)
    return longer(max(usual, for_one, 1))

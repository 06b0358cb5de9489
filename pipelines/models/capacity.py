"""How large a cache is by default."""

import bisect
from collections.abc import Callable
from dataclasses import replace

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

    Layers with a window need little for a sequence of any length, so the others get their pages first.
    """

    def uniform(pages: int) -> Capacity:
        return uniform_capacity(pages, max_batch_size)

    def mixed(pages: int, window_pages: int) -> Capacity:
        return replace(uniform(pages), window_pages=min(pages, window_pages))

    quarter = max(spare - promised, spare // 4) // 4  # A promised cache seldom fills, so some is always left.
    usual = most_pages(lambda pages: size_of(uniform(pages)), quarter, sequence_pages * max_batch_size)
    if usual >= sequence_pages:
        return uniform(usual)
    most = spare * 3 // 4
    least_window_pages = max([usual, *(group.most_pages for group in params.windowed)])
    pages = max(most_pages(lambda pages: size_of(mixed(pages, least_window_pages)), most, sequence_pages), 1)
    return mixed(pages, most_pages(lambda window_pages: size_of(mixed(pages, window_pages)), most, pages))

"""How large a cache is by default."""

import bisect
from collections.abc import Callable
from dataclasses import replace

from kvcache.params import CHECKPOINT_INTERVAL, PAGE_SIZE, Capacity, KVCacheParams

_SLOTS_A_SEQUENCE = 4
"""Its state, and checkpoints near the end of its prompt and at the end of its reply."""
_SLOTS_FOR_GUESSES = 16
_FEWEST_SLOTS = 2


def usual_slots(params: KVCacheParams, *, sequence_pages: int, max_batch_size: int, spare: int, promised: int) -> int:
    """Enough for a full batch and the checkpoints of one whole context, within half of the cache's usual share."""
    if not params.has_slots:
        return 0
    regular = sequence_pages * PAGE_SIZE // CHECKPOINT_INTERVAL
    wanted = _SLOTS_A_SEQUENCE * max_batch_size + _SLOTS_FOR_GUESSES + regular
    affordable = _usual_share(spare, promised) // 2 // params.size_in_bytes(Capacity(0, slots=1))
    return max(min(wanted, affordable), _FEWEST_SLOTS)


def _usual_share(spare: int, promised: int) -> int:
    return max(spare - promised, spare // 4) // 4  # A promised cache seldom fills, so some is always left.


def most_pages(size_of: Callable[[int], int], memory: int, limit: int) -> int:
    """The most pages, up to a limit, whose size fits the memory."""
    return bisect.bisect_right(range(1, limit + 1), memory, key=size_of)


def usual_capacity(
    params: KVCacheParams, *, sequence_pages: int, max_batch_size: int, spare: int, promised: int
) -> Capacity:
    """A quarter of the spare memory that no other cache is promised; up to three quarters if one sequence needs that.

    Layers with a window need little for a sequence of any length, so the others get their pages first.
    """
    slots = usual_slots(
        params, sequence_pages=sequence_pages, max_batch_size=max_batch_size, spare=spare, promised=promised
    )

    def uniform(pages: int) -> Capacity:
        return Capacity(pages, slots=slots)

    def mixed(pages: int, window_pages: int) -> Capacity:
        return replace(uniform(pages), window_pages=min(pages, window_pages))

    quarter = _usual_share(spare, promised)
    usual = most_pages(lambda pages: params.size_in_bytes(uniform(pages)), quarter, sequence_pages * max_batch_size)
    if usual >= sequence_pages:
        return uniform(usual)
    most = spare * 3 // 4
    least_window_pages = max([usual, *(group.most_pages for group in params.windowed)])
    pages = max(
        most_pages(lambda pages: params.size_in_bytes(mixed(pages, least_window_pages)), most, sequence_pages), 1
    )
    return mixed(pages, most_pages(lambda window_pages: params.size_in_bytes(mixed(pages, window_pages)), most, pages))

"""Keeps memory busy between the matmuls of a decoding step.

Such a step is bound by reading its weights, yet a thread waits for a good part of it: for the others, and for MAX
between two ops. Each graph reads the matrices in the order of the one before it. So that order is kept, and a thread
that has nothing to do fetches the start of its own share of the next matrix.
"""

from ..common import prefetch_l2

comptime HISTORY = 1024
"""Matmuls of a graph that are remembered."""
comptime _MOST_BYTES = 384 * 1024
"""What a second-level cache can hold beside the rest."""
comptime _BURST_BYTES = 1024


@fieldwise_init
struct Region(TrivialRegisterPassable):
    """Only ever prefetched, so one that is out of date does no harm."""

    var address: Int
    var size: Int
    var shares: Int  # The threads that read it

    @staticmethod
    @always_inline
    def nothing() -> Self:
        return Self(0, 0, 0)

    @always_inline
    def share(self, thread: Int) -> Tuple[Int, Int]:
        """About where it starts, and its size."""
        var size = self.size // self.shares if thread < self.shares else 0
        return (self.address + thread * size, size)


struct Lookahead:
    """One thread's progress."""

    var thread: Int
    var matrix: Int
    var next: Int
    var end: Int

    def __init__(out self, thread: Int):
        self.thread = thread
        self.matrix = 0
        self.next = 0
        self.end = 0

    @always_inline
    def fetch(mut self, coming: Region) -> Bool:
        """Fetches a little more. Says whether there was any."""
        if coming.address != self.matrix:
            var start, size = coming.share(self.thread)
            self.matrix = coming.address
            self.next = start
            self.end = start + min(size, _MOST_BYTES)
        if self.next >= self.end:
            return False
        comptime for offset in range(0, _BURST_BYTES, 64):
            prefetch_l2(self.next + offset)
        self.next += _BURST_BYTES
        return True

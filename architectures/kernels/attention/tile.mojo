"""A tile of attention: a few queries, each with a record of working memory, and one span of keys."""

from std.sys import size_of

from ..common import BytePtr, FEW_REGISTERS, FloatPtr, Raw, W, prefetch_l2, prefetch_once
from ..weights.formats import BLOCK
from .cache_types import PAGE, Stored
from .pages import MAX_DIM

comptime TILE_ROWS = 6 if FEW_REGISTERS else 8
"""Queries in a full tile: two accumulators each, with registers left for the operands."""
comptime SPAN = 4 * PAGE

# A query's sums, as floats. They start with the weighted sum of values so far.
comptime TOTAL = MAX_DIM  # The sum of weights so far, lane by lane
comptime TOP = TOTAL + 16  # The highest score so far
comptime SUMS = TOP + 32
# Its record starts with them. The odd sizes spread records over the cache's sets.
comptime SCORE_SCALE = TOP + 1  # Turns its products with keys into scores
comptime QUERY_AT = SUMS  # As floats, or rounded as the keys are
comptime RECORD = QUERY_AT + MAX_DIM


@fieldwise_init
struct Span[dtype: DType, once: Bool](ImplicitlyCopyable):
    """The keys of a span that a tile sees, counted from the start of their first page.

    While one page of keys or values is read, the next is fetched. If it is read only `once`, it passes the caches by.
    """

    var pages: Raw[DType.int64]  # The address of each one's keys, and then of the next keys to be read
    var size: Int  # Bytes from there to its values
    var count: Int
    var dim: Int
    var scores: FloatPtr  # [TILE_ROWS, SPAN]: products, then scores, then softmax weights

    @always_inline
    def width(self) -> Int:
        return (self.dim + BLOCK - 1) & -BLOCK

    @always_inline
    def keys(self, first: Int) -> Stored[Self.dtype, True]:
        return Stored[Self.dtype, True](BytePtr(unsafe_from_address=self._address(first)), self.width())

    @always_inline
    def values(self, first: Int) -> Stored[Self.dtype, False]:
        return Stored[Self.dtype, False](self.keys(first).start.unsafe_offset(self.size), self.width())

    @always_inline
    def after_keys(self, first: Int) -> Int:
        return self._address(first + PAGE) if first + PAGE < self.count else self._address(0) + self.size

    @always_inline
    def after_values(self, first: Int) -> Int:
        return self._address(first + PAGE) + (self.size if first + PAGE < self.count else 0)

    @always_inline
    def _address(self, first: Int) -> Int:
        return Int(self.pages[unsafe_offset=first >> 5])

    @staticmethod
    @always_inline
    def fetch[rows: Int](ahead: Int, row: Int):
        """As much as so many rows of two vectors take."""
        comptime ROW_BYTES = 2 * W * size_of[Self.dtype]()
        comptime for line in range(0, rows * ROW_BYTES, 64):
            comptime if Self.once:
                prefetch_once(ahead + row * ROW_BYTES + line)
            else:
                prefetch_l2(ahead + row * ROW_BYTES + line)

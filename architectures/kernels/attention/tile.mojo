"""A tile of attention: a few queries, each with a record of working memory, and one span of keys."""

from std.sys import size_of

from ..common import FEW_REGISTERS, W, prefetch_l2, prefetch_once
from .cache_types import PAGE, Stored
from .pages import MAX_DIM, Pages

comptime TILE_ROWS = 6 if FEW_REGISTERS else 8
"""Queries in a full tile: two accumulators each, with registers left for the operands."""
comptime SPAN = 4 * PAGE

# A query's sums, as floats. They start with the weighted sum of values so far.
comptime TOTAL = MAX_DIM  # The sum of weights so far, lane by lane
comptime TOP = TOTAL + 16  # The highest score so far
comptime SUMS = TOP + 32
# Its record starts with them. The odd sizes spread records over the cache's sets.
comptime SCORE_SCALE = TOP + 1  # Turns its products with keys into scores
comptime QUERY_AT = SUMS  # In the type of the keys
comptime SCORES = QUERY_AT + MAX_DIM  # This span's scores, then its softmax weights
comptime RECORD = SCORES + SPAN


@fieldwise_init
struct Span[dtype: DType, once: Bool](ImplicitlyCopyable):
    """The keys of a span that a tile sees, counted from the start of their first page.

    While one page of keys or values is read, the next is fetched. If it is read only `once`, it passes the caches by.
    """

    var pages: Pages
    var sequence: Int
    var kv_head: Int
    var start: Int  # As a position in the sequence
    var count: Int
    var last_key: Int  # That the tile sees in any span
    var dim: Int

    @always_inline
    def keys(self, first: Int) -> Stored[Self.dtype, True]:
        var start = self.pages.keys(self.sequence, self.kv_head, self.start + first)
        return Stored[Self.dtype, True](start, self.pages.width)

    @always_inline
    def values(self, first: Int) -> Stored[Self.dtype, False]:
        var start = self.pages.values(self.sequence, self.kv_head, self.start + first)
        return Stored[Self.dtype, False](start, self.pages.width)

    @always_inline
    def after_keys(self, first: Int) -> Int:
        return Int(self.keys(first + PAGE).start) if first + PAGE < self.count else Int(self.values(0).start)

    @always_inline
    def after_values(self, first: Int) -> Int:
        if first + PAGE < self.count:
            return Int(self.values(first + PAGE).start)
        return Int(self.keys(min(first + PAGE, self.last_key - self.start)).start)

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

"""Attention's two matmuls over a cache of float32 or float16."""

from std.math import fma
from std.sys import size_of

from ..arithmetic import Eight
from ..common import FloatPtr, Floats, W
from .cache_types import PAGE, Stored
from .tile import QUERY_AT, RECORD, SPAN, Span


@always_inline
def _multiply_add[
    ROWS: Int, STRIDE: Int
](mut acc: Array[Floats, 2 * ROWS], span: Span, left: FloatPtr, right: Stored, column: Int, depth: Int, ahead: Int):
    """For each of `left`'s rows, adds `left[:depth] @ right[:depth, column : column + 2 * W]`."""
    for i in range(depth):
        span.fetch[1](ahead, i)
        var low = right.at(i, column).unsafe_load[width=W]().cast[DType.float32]()
        var high = right.at(i, column + W).unsafe_load[width=W]().cast[DType.float32]()
        comptime for r in range(ROWS):
            var value = Floats(left[unsafe_offset=r * STRIDE + i])
            acc[2 * r] = fma(value, low, acc[2 * r])
            acc[2 * r + 1] = fma(value, high, acc[2 * r + 1])


@no_inline
def score_floats[ROWS: Int](tile: FloatPtr, span: Span):
    for first in range(0, span.count, PAGE):
        for slot in range(0, PAGE, 2 * W):
            var acc = Array[Floats, 2 * ROWS](fill=Floats(0))
            var ahead = span.after_keys(first) + slot * span.dim * size_of[span.dtype]()
            _multiply_add[ROWS, RECORD](acc, span, tile.unsafe_offset(QUERY_AT), span.keys(first), slot, span.dim, ahead)
            comptime for i in range(2 * ROWS):
                span.scores.unsafe_store(i // 2 * SPAN + first + slot + i % 2 * W, acc[i])


@no_inline
def mix_floats[ROWS: Int](tile: FloatPtr, span: Span, kept: Eight):
    """Adds the weighted values to the share of each query's sums that is `kept`."""
    for first in range(0, span.count, PAGE):
        var factors = Eight(1) if first else kept
        var weights = span.scores.unsafe_offset(first)
        var depth = min(PAGE, span.count - first)
        for column in range(0, span.dim, 2 * W):
            var acc = Array[Floats, 2 * ROWS](fill=Floats(0))
            comptime for i in range(2 * ROWS):
                acc[i] = tile.unsafe_load[width=W](i // 2 * RECORD + column + i % 2 * W) * factors[i // 2]
            var ahead = span.after_values(first) + column * PAGE * size_of[span.dtype]()
            _multiply_add[ROWS, SPAN](acc, span, weights, span.values(first), column, depth, ahead)
            comptime for i in range(2 * ROWS):
                tile.unsafe_store(i // 2 * RECORD + column + i % 2 * W, acc[i])

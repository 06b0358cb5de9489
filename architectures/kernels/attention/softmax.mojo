"""The online softmax. A query's sums are relative to its top score so far, and shrink when that rises."""

from std.math import align_up, fma

from ..arithmetic import Eight, exp_nonpositive, larger, maximum_of_each
from ..common import FloatPtr, Floats, LOWEST, W
from ..weights.formats import BLOCK
from .cache_types import PAGE
from .tile import RECORD, SCORE_SCALE, SPAN, SUMS, Span, TOP, TOTAL


@no_inline
def softmax[ROWS: Int](tile: FloatPtr, span: Span, plain: Int) -> Eight:
    """Turns a span's scores into weights, and returns the share of its sums that each query keeps.

    The first `plain` scores still lack their query's scale.
    """
    comptime DEGREE = 3 if span.dtype == DType.int8 else (4 if span.dtype == DType.int16 else 5)
    var scores = span.scores
    var end = align_up(span.count, PAGE)
    var maximum = Array[Floats, 8](fill=Floats(LOWEST))
    for key in range(0, plain, W):
        comptime for r in range(ROWS):
            var score = scores.unsafe_load[width=W](r * SPAN + key) * tile[unsafe_offset=r * RECORD + SCORE_SCALE]
            scores.unsafe_store(r * SPAN + key, score)
            maximum[r] = larger(score, maximum[r])
    for key in range(plain, end, W):
        comptime for r in range(ROWS):
            maximum[r] = larger(scores.unsafe_load[width=W](r * SPAN + key), maximum[r])
    var earlier = Eight(LOWEST)
    comptime for r in range(ROWS):
        earlier[r] = tile[unsafe_offset=r * RECORD + TOP]
    var tops = larger(maximum_of_each(maximum), earlier)

    var totals = Array[Floats, ROWS](fill=Floats(0))
    for key in range(0, end, W):
        comptime for r in range(ROWS):
            var weight = exp_nonpositive[DEGREE](scores.unsafe_load[width=W](r * SPAN + key) - tops[r])
            scores.unsafe_store(r * SPAN + key, weight)
            totals[r] += weight
    var kept = exp_nonpositive(earlier - tops)
    comptime for r in range(ROWS):
        tile[unsafe_offset=r * RECORD + TOP] = tops[r]
        tile.unsafe_store(r * RECORD + TOTAL, fma(tile.unsafe_load[width=W](r * RECORD + TOTAL), kept[r], totals[r]))
    return kept


@always_inline
def _blend[size: Int](ours: FloatPtr, kept: Float32, theirs: FloatPtr, added: Float32):
    ours.unsafe_store(fma(theirs.unsafe_load[width=size](), added, ours.unsafe_load[width=size]() * kept))


@always_inline
def clear_sums(records: FloatPtr, count: Int, width: Int):
    for at in range(0, count * RECORD, RECORD):
        for i in range(0, width, BLOCK):
            records.unsafe_store(at + i, SIMD[DType.float32, BLOCK](0))
        records.unsafe_store(at + TOTAL, Floats(0))
        records[unsafe_offset=at + TOP] = LOWEST


@always_inline
def copy_sums(sums: FloatPtr, records: FloatPtr, count: Int, width: Int):
    for q in range(count):
        for i in range(0, width, BLOCK):
            sums.unsafe_store(q * SUMS + i, records.unsafe_load[width=BLOCK](q * RECORD + i))
        sums.unsafe_store(q * SUMS + TOTAL, records.unsafe_load[width=W](q * RECORD + TOTAL))
        sums[unsafe_offset=q * SUMS + TOP] = records[unsafe_offset=q * RECORD + TOP]


@no_inline
def merge_sums(sums: FloatPtr, later: FloatPtr, stride: Int, count: Int, width: Int):
    """Adds the sums of later keys, which lie `stride` apart. Adding cleared ones, or to them, is exact."""
    for first in range(0, count, 8):
        var our_tops = Eight(0)
        var their_tops = Eight(0)
        comptime for i in range(8):
            our_tops[i] = sums[unsafe_offset=min(first + i, count - 1) * SUMS + TOP]
            their_tops[i] = later[unsafe_offset=min(first + i, count - 1) * stride + TOP]
        var tops = larger(our_tops, their_tops)
        var kept = exp_nonpositive(our_tops - tops)
        var added = exp_nonpositive(their_tops - tops)
        comptime for i in range(8):
            if first + i < count:
                var ours = sums.unsafe_offset((first + i) * SUMS)
                var theirs = later.unsafe_offset((first + i) * stride)
                ours[unsafe_offset=TOP] = tops[i]
                _blend[W](ours.unsafe_offset(TOTAL), kept[i], theirs.unsafe_offset(TOTAL), added[i])
                for at in range(0, width, BLOCK):
                    _blend[BLOCK](ours.unsafe_offset(at), kept[i], theirs.unsafe_offset(at), added[i])

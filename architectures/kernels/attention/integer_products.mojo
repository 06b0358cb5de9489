"""Attention's two matmuls over a cache of int16 or q8_0, as exact sums of integers.

Queries are rounded as a matmul's inputs are. A span's softmax weights are first multiplied by the scales of their
values, and then rounded under one scale, so that the whole span is one integer sum.
"""

from std.benchmark import keep
from std.math import fma, iota
from std.memory import bitcast
from std.sys import size_of

from ..arithmetic import Eight, larger, maximum_of_each, sum_of_each
from ..common import FloatPtr, Floats, IntPtr, Ints, W, Words, on_stack, raw
from ..weights.dots import SHORT_SUMS, UNSIGNED_BYTES, as_multiplier, dot, dot16, in_order, spread_word, widen
from ..weights.formats import BLOCK, format_of
from ..weights.rounding import LARGEST_INT16, Record, codes_of, head_scales, round_blocks
from .cache_types import PAGE, Stored
from .tile import QUERY_AT, RECORD, SCORE_SCALE, SPAN, Span

comptime _Q8_0 = format_of["q8_0"]()
comptime _BYTE_QUERY = Record[_Q8_0]
comptime _LARGEST_BYTE = Float32(255 if UNSIGNED_BYTES else 127)
comptime _INT16_TOTAL = Float32(65400)
"""Of a span's weights, to which rounding adds at most 128. No value is above 2**15, so the sum fits 32 bits."""
comptime _DITHER = ((iota[DType.int32, PAGE]() * 13 & 31).cast[DType.float32]() + 0.5) / 32
"""Added to a page's weights before they are rounded down. To the nearest, many small ones would all become zero."""


@no_inline
def round_queries[dtype: DType](tile: FloatPtr, count: Int, width: Int):
    """In place. A block's codes are shorter than its floats."""
    var queries = tile.unsafe_offset(QUERY_AT)
    comptime if dtype == DType.int16:
        var scales = head_scales(queries, RECORD, count, width)
        var steps = 1 / scales
        for r in range(count):
            var query = queries.unsafe_offset(r * RECORD)
            for first in range(0, width, BLOCK):
                raw[dtype](query).unsafe_store(first, codes_of[dtype](query.unsafe_offset(first), steps[r]))
            tile[unsafe_offset=r * RECORD + SCORE_SCALE] *= scales[r]
    else:
        for r in range(count):
            var query = queries.unsafe_offset(r * RECORD)
            round_blocks[_Q8_0](raw[DType.uint8](query), _BYTE_QUERY.BYTES, query, width // BLOCK)


@always_inline
def _add_word[dtype: DType, are_keys: Bool](sums: Ints, stored: Words, word: Ints) -> Ints:
    """`dot` may take its codes as unsigned. So those are the keys, with q8_0's offset, or the softmax weights."""
    comptime if dtype == DType.int16:
        return dot16(sums, stored, word)
    else:
        var codes = stored ^ Words(_Q8_0.offset * 0x01010101) if are_keys else bitcast[DType.uint32, W](word)
        var inputs = word if are_keys else bitcast[DType.int32, W](stored)
        comptime if SHORT_SUMS:
            return sums + widen(dot[are_keys](Ints(0), codes, inputs), Ints(0x00010001))
        else:
            return dot[False](sums, codes, inputs)


@always_inline
def _add_block[
    ROWS: Int, STRIDE: Int
](mut sums: Array[Ints, 2 * ROWS], span: Span, left: IntPtr, right: Stored, row: Int, column: Int, ahead: Int):
    """For each of `left`'s rows, adds `left[:32] @ right[row : row + 32, column : column + 2 * W]`."""
    comptime TOGETHER = right.TOGETHER
    comptime for word in range(BLOCK // TOGETHER):
        span.fetch[TOGETHER](ahead, row + word * TOGETHER)
        var stored = raw[DType.uint32](right.at(row + word * TOGETHER, column))
        var low = stored.unsafe_load[width=W]()
        var high = stored.unsafe_load[width=W](W)
        comptime for r in range(ROWS):
            var x = spread_word[word](left.unsafe_offset(r * STRIDE))
            sums[2 * r] = in_order(_add_word[right.dtype, right.are_keys](sums[2 * r], low, x))
            sums[2 * r + 1] = in_order(_add_word[right.dtype, right.are_keys](sums[2 * r + 1], high, x))


@no_inline
def score_integers[ROWS: Int](tile: FloatPtr, span: Span):
    var queries = raw[DType.int32](tile.unsafe_offset(QUERY_AT))
    var width = span.width()
    for first in range(0, span.count, PAGE):
        var keys = span.keys(first)
        for slot in range(0, PAGE, 2 * W):
            var ahead = span.after_keys(first) + slot * width * size_of[span.dtype]()
            var scores = span.scores.unsafe_offset(first + slot)
            var sums = Array[Ints, 2 * ROWS](fill=Ints(0))
            comptime if span.dtype == DType.int16:
                for row in range(0, width, BLOCK):
                    _add_block[ROWS, RECORD](sums, span, queries.unsafe_offset(row // 2), keys, row, slot, ahead)
                comptime for half in range(2):
                    var scales = keys.scales(0, slot + half * W)
                    comptime for r in range(ROWS):
                        scores.unsafe_store(r * SPAN + half * W, sums[2 * r + half].cast[DType.float32]() * scales)
            else:
                for row in range(0, width, BLOCK):
                    var block = queries.unsafe_offset(row // BLOCK * _BYTE_QUERY.WORDS)
                    comptime for i in range(2 * ROWS):
                        sums[i] = Ints(block[unsafe_offset=i // 2 * RECORD + _BYTE_QUERY.GROUPS] if _Q8_0.offset else 0)
                    _add_block[ROWS, RECORD](sums, span, block, keys, row, slot, ahead)
                    if row:
                        _scale_block[ROWS, True](scores, sums, raw[DType.float32](block), keys, row, slot)
                    else:
                        _scale_block[ROWS, False](scores, sums, raw[DType.float32](block), keys, row, slot)


@always_inline
def _scale_block[
    ROWS: Int, adds: Bool
](scores: FloatPtr, sums: Array[Ints, 2 * ROWS], queries: FloatPtr, keys: Stored, row: Int, slot: Int):
    comptime for half in range(2):
        var scales = keys.scales(row, slot + half * W)
        comptime for r in range(ROWS):
            var both = scales * queries[unsafe_offset=r * RECORD + _BYTE_QUERY.SCALE]
            var earlier = scores.unsafe_load[width=W](r * SPAN + half * W) if adds else Floats(0)
            scores.unsafe_store(r * SPAN + half * W, fma(sums[2 * r + half].cast[DType.float32](), both, earlier))


@always_inline
def _value_scales(span: Span, first: Int, column: Int) -> SIMD[DType.float32, PAGE]:
    """Of a page, for the block that starts at this column. Its unused positions may hold anything."""
    var is_used = iota[DType.int32, PAGE]().lt(Int32(span.count - first))
    return is_used.select(span.values(first).scales[PAGE](column, 0), SIMD[DType.float32, PAGE](0))


@always_inline
def _weight_scales[ROWS: Int](span: Span) -> Eight:
    """For each row, the finest under which its weights times their values' scales can be rounded."""
    var maximum = Array[Floats, 8](fill=Floats(0))
    var total = Array[Floats, 8](fill=Floats(0))
    for first in range(0, span.count, PAGE):
        var largest = _value_scales(span, first, 0)
        comptime if span.dtype == DType.int8:
            for column in range(BLOCK, span.dim, BLOCK):
                largest = larger(largest, _value_scales(span, first, column))
        comptime for slot in range(0, PAGE, W):
            var scales = largest.slice[W, offset=slot]()
            comptime for r in range(ROWS):
                var weights = span.scores.unsafe_load[width=W](r * SPAN + first + slot)
                maximum[r] = larger(maximum[r], weights * scales)
                total[r] = fma(weights, scales, total[r])
    comptime if span.dtype == DType.int8:
        return maximum_of_each(maximum) * (1 / _LARGEST_BYTE)
    else:
        return larger(maximum_of_each(maximum) * (1 / LARGEST_INT16), sum_of_each(total) * (1 / _INT16_TOTAL))


@always_inline
def _round_weights[ROWS: Int](codes: IntPtr, span: Span, column: Int, steps: Eight):
    """Fills [ROWS, SPAN] words, for the values' block that starts at this column."""
    for first in range(0, span.count, PAGE):
        var scales = _value_scales(span, first, column)
        comptime for r in range(ROWS):
            var weights = span.scores.unsafe_load[width=PAGE](r * SPAN + first) * scales
            var rounded = fma(weights, steps[r], _DITHER).cast[DType.int32]()
            raw[span.dtype](codes.unsafe_offset(r * SPAN)).unsafe_store(first, rounded.cast[span.dtype]())


@no_inline
def mix_integers[ROWS: Int](tile: FloatPtr, span: Span, kept: Eight):
    """Adds the weighted values to the share of each query's sums that is `kept`."""
    comptime SIZE = size_of[span.dtype]()
    var codes = on_stack[DType.int32, ROWS * SPAN]()
    var scales = _weight_scales[ROWS](span)
    var steps = scales.gt(1e-36).select(1 / scales, Eight(0))
    for column in range(0, span.dim, 2 * W):
        if column == 0 or (span.dtype == DType.int8 and column % BLOCK == 0):
            _round_weights[ROWS](codes, span, column, steps)
        var sums = Array[Ints, 2 * ROWS](fill=Ints(0))
        for first in range(0, span.count, PAGE):
            var ahead = span.after_values(first) + column * PAGE * SIZE
            _add_block[ROWS, SPAN](sums, span, codes.unsafe_offset(first * SIZE // 4), span.values(first), 0, column, ahead)
        comptime for i in range(2 * ROWS):
            var target = tile.unsafe_offset(i // 2 * RECORD + column + i % 2 * W)
            var earlier = target.unsafe_load[width=W]() * kept[i // 2]
            target.unsafe_store(fma(sums[i].cast[DType.float32](), Floats(scales[i // 2]), earlier))
    keep(codes)

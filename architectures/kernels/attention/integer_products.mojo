"""Attention's two matmuls over a cache of int16 or q8_0, as exact sums of integers.

Queries are rounded as a matmul's inputs are. A span's softmax weights are first multiplied by the scales of their
values, and then rounded under one scale, so that the whole span is one integer sum.
"""

from std.benchmark import keep
from std.math import fma, iota
from std.memory import bitcast
from std.sys import size_of

from ..arithmetic import Eight, ROUNDER, larger, maximum_of_each, sum_of_each
from ..common import FloatPtr, Floats, IntPtr, Ints, W, Words, on_stack, raw
from ..weights.dots import SHORT_SUMS, UNSIGNED_BYTES, as_multiplier, dot, dot16, in_order, spread_word, widen
from ..weights.formats import BLOCK, format_of
from ..weights.rounding import Record, codes_of, head_scale, round_blocks
from .cache_types import PAGE, Stored
from .tile import QUERY_AT, RECORD, SCORES, SPAN, Span

comptime _Q8_0 = format_of["q8_0"]()
comptime _BYTE_QUERY = Record[_Q8_0]
comptime _LARGEST_BYTE = Float32(255 if UNSIGNED_BYTES else 127)
comptime _INT16_TOTAL = Float32(65400)
"""Of a span's rounded weights. No value is above 2**15, so their weighted sum fits 32 bits."""


@always_inline
def round_query[dtype: DType](target: FloatPtr, query: FloatPtr, width: Int) -> Float32:
    """Returns the scale that its products with keys still lack."""
    comptime if dtype == DType.int16:
        var scale = head_scale(query, width)
        for first in range(0, width, BLOCK):
            raw[DType.int16](target).unsafe_store(first, codes_of[DType.int16](query.unsafe_offset(first), 1 / scale))
        return scale
    else:
        round_blocks[_Q8_0](raw[DType.uint8](target), _BYTE_QUERY.BYTES, query, width // BLOCK)
        return 1


@always_inline
def _add_word[dtype: DType, are_keys: Bool](sums: Ints, stored: Words, word: Ints) -> Ints:
    """Bytes of keys take the place of q8_0's codes. Bytes of values take that of inputs, since weights are unsigned."""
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
    var width = span.pages.width
    for first in range(0, span.count, PAGE):
        var keys = span.keys(first)
        for slot in range(0, PAGE, 2 * W):
            var ahead = span.after_keys(first) + slot * width * size_of[span.dtype]()
            var scores = tile.unsafe_offset(SCORES + first + slot)
            var sums = Array[Ints, 2 * ROWS](fill=Ints(0))
            comptime if span.dtype == DType.int16:
                for row in range(0, width, BLOCK):
                    _add_block[ROWS, RECORD](sums, span, queries.unsafe_offset(row // 2), keys, row, slot, ahead)
                comptime for half in range(2):
                    var scales = keys.scales(0, slot + half * W)
                    comptime for r in range(ROWS):
                        scores.unsafe_store(r * RECORD + half * W, sums[2 * r + half].cast[DType.float32]() * scales)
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
            var earlier = scores.unsafe_load[width=W](r * RECORD + half * W) if adds else Floats(0)
            scores.unsafe_store(r * RECORD + half * W, fma(sums[2 * r + half].cast[DType.float32](), both, earlier))


@always_inline
def _round_weights[ROWS: Int](codes: IntPtr, tile: FloatPtr, span: Span, column: Int) -> Eight:
    """Fills [ROWS, SPAN] words, for the values' block that starts at this column. Returns each row's scale."""
    var scales = on_stack[DType.float32, SPAN + 16 * W]()
    var maxima = scales.unsafe_offset(SPAN)
    var totals = maxima.unsafe_offset(8 * W)
    var end = (span.count + PAGE - 1) & -PAGE
    for first in range(0, end, PAGE):
        var values = span.values(first)
        comptime for slot in range(0, PAGE, W):  # A page's unused positions may hold anything.
            var is_used = iota[DType.int32, W](Int32(first + slot)).lt(Int32(span.count))
            scales.unsafe_store(first + slot, is_used.select(values.scales(column, slot), Floats(0)))

    var maximum = Array[Floats, 8](fill=Floats(0))
    var total = Array[Floats, 8](fill=Floats(0))
    for key in range(0, end, W):
        comptime for r in range(ROWS):
            var weight = tile.unsafe_load[width=W](r * RECORD + SCORES + key)
            maximum[r] = larger(maximum[r], weight * scales.unsafe_load[width=W](key))
            total[r] = fma(weight, scales.unsafe_load[width=W](key), total[r])
    comptime for r in range(8):
        maxima.unsafe_store(r * W, maximum[r])
        totals.unsafe_store(r * W, total[r])
    var scale = maximum_of_each(maxima) * (1 / _LARGEST_BYTE)
    comptime if span.dtype == DType.int16:
        scale = larger(maximum_of_each(maxima) * (1 / Float32(32766)), sum_of_each(totals) * (1 / _INT16_TOTAL))
    var steps = scale.gt(1e-36).select(1 / scale, Eight(0))

    for key in range(0, end, PAGE):
        var factors = scales.unsafe_load[width=PAGE](key)
        comptime for r in range(ROWS):
            var weights = tile.unsafe_load[width=PAGE](r * RECORD + SCORES + key) * factors
            var rounded = bitcast[DType.int32, PAGE](fma(weights, type_of(weights)(steps[r]), ROUNDER))
            raw[span.dtype](codes.unsafe_offset(r * SPAN)).unsafe_store(key, rounded.cast[span.dtype]())
    keep(scales)
    return scale


@no_inline
def mix_integers[ROWS: Int](tile: FloatPtr, span: Span, kept: Eight):
    """Adds the weighted values to the share of each query's sums that is `kept`."""
    comptime SIZE = size_of[span.dtype]()
    var codes = on_stack[DType.int32, ROWS * SPAN]()
    var scales = Eight(0)
    for column in range(0, span.dim, 2 * W):
        if column == 0 or (span.dtype == DType.int8 and column % BLOCK == 0):
            scales = _round_weights[ROWS](codes, tile, span, column)
        var sums = Array[Ints, 2 * ROWS](fill=Ints(0))
        for first in range(0, span.count, PAGE):
            var ahead = span.after_values(first) + column * PAGE * SIZE
            _add_block[ROWS, SPAN](sums, span, codes.unsafe_offset(first * SIZE // 4), span.values(first), 0, column, ahead)
        comptime for i in range(2 * ROWS):
            var target = tile.unsafe_offset(i // 2 * RECORD + column + i % 2 * W)
            var earlier = target.unsafe_load[width=W]() * kept[i // 2]
            target.unsafe_store(fma(sums[i].cast[DType.float32](), Floats(scales[i // 2]), earlier))
    keep(codes)

"""The innermost loop of a matmul with quantized weights.

Each span of inputs is rounded to int8 under its own scale. A span's integer sum is exact, and the
spans and segments are added in order, so a row's bits do not depend on the tile here either.
"""

from std.math import fma
from std.memory import bitcast

from ..common import Prefetch, BytePtr, FEW_REGISTERS, FloatPtr, Floats, Ints, W, add_segment, prefetch_l2, raw
from ..weights.blocks import Blocks
from ..weights.dots import SHORT_SUMS, as_multiplier, dot, in_order, offset_start, spread_word, widen
from ..weights.dots import TwoRows, each_row, matrix_dot, two_rows
from ..weights.formats import BLOCK, Format, SEGMENT_BLOCKS, WORDS

comptime INTEGER_RECORD = 48
"""Bytes that one row's block takes: eight words of codes, then the words named below."""
comptime _RECORD = INTEGER_RECORD // 4
comptime _SCALE = WORDS
comptime _GROUPS = _SCALE + 1
"""For each group: where its partial sum starts, to undo an offset; or its inputs' sum, which a minimum multiplies."""

comptime INTEGER_ROWS = 4 if FEW_REGISTERS else 6


@always_inline
def quantize_span[format: Format](records: BytePtr, stride: Int, values: FloatPtr):
    """Fills the records of a span's blocks, which lie `stride` bytes apart."""
    comptime SPAN = format.span
    comptime SIZE = BLOCK // format.groups
    # Magnitudes have the order of their bits, and integers compare faster.
    var magnitudes = Ints(0)
    comptime for i in range(0, SPAN * BLOCK, W):
        magnitudes = max(magnitudes, raw[DType.int32](values).unsafe_load[width=W](i) & 0x7FFFFFFF)
    var largest = bitcast[DType.float32, 1](magnitudes.reduce_max())
    var steps = 127 / largest if largest > 1e-30 else 0
    var scale = largest / 127
    raw[DType.float32](records)[unsafe_offset=_SCALE] = scale
    for block in range(SPAN):
        var record = records.unsafe_offset(block * stride)
        comptime for group in range(format.groups):
            var codes = round(values.unsafe_load[width=SIZE](block * BLOCK + group * SIZE) * steps).cast[DType.int32]()
            raw[DType.int8](record).unsafe_store(group * SIZE, codes.cast[DType.int8]())
            comptime if format.has_minimum:
                raw[DType.float32](record)[unsafe_offset=_GROUPS + group] = scale * Float32(codes.reduce_add())
            elif format.offset:
                raw[DType.int32](record)[unsafe_offset=_GROUPS + group] = offset_start[format.offset](codes)


@always_inline
def _multiplier[B: Blocks, //, half: Int](weights: B, block: Int, group: Int) -> Ints:
    comptime if B.FORMAT.span > 1:
        return weights.multiplier[half](block, group)
    else:
        return as_multiplier(Ints(1))


@always_inline
def _fetch_for_word[LINES: Int, word: Int](ahead: Int):
    """A block's lines are spread over its words: in a burst, many requests would find no room."""
    comptime for line in range(LINES * word // WORDS, LINES * (word + 1) // WORDS):
        prefetch_l2(ahead + 64 * line)


@always_inline
def _add_block[
    B: Blocks, ROWS: Int, LINES: Int
](mut totals: Array[Ints, ROWS * 2], weights: B, block: Int, records: BytePtr, ahead: Int):
    """Adds a block's products, each times its group's factor."""
    comptime FORMAT = B.FORMAT
    comptime RUN = FORMAT.run()
    var words = raw[DType.int32](records)
    var source = weights.afresh()
    comptime for first in range(0, WORDS, RUN):
        comptime group = first * FORMAT.groups // WORDS
        var partials = Array[Ints, ROWS * 2](fill=Ints(0))
        comptime if FORMAT.offset:
            comptime assert RUN * FORMAT.groups == WORDS, "an offset is undone once for a group"
            comptime for i in range(ROWS * 2):
                partials[i] = Ints(words[unsafe_offset=i // 2 * _RECORD + _GROUPS + group])
        comptime for word in range(first, first + RUN):
            _fetch_for_word[LINES, word](ahead)
            var low = source.codes[0](block, word)
            var high = source.codes[1](block, word)
            comptime for r in range(ROWS):
                var x = spread_word[word](words.unsafe_offset(r * _RECORD))
                partials[2 * r] = in_order(dot[False](partials[2 * r], low, x))
                partials[2 * r + 1] = in_order(dot[False](partials[2 * r + 1], high, x))
        comptime for half in range(2):
            var multiplier = _multiplier[half](weights, block, group)
            comptime for r in range(ROWS):
                totals[2 * r + half] = in_order(totals[2 * r + half] + widen(partials[2 * r + half], multiplier))


@always_inline
def _add_interleaved_block[
    B: Blocks, ROWS: Int
](mut totals: Array[Ints, ROWS * 2], weights: B, block: Int, records: BytePtr):
    """As `_add_block`, two rows and two words at a time."""
    comptime FORMAT = B.FORMAT
    comptime RUN = FORMAT.run()
    var words = raw[DType.int32](records)
    comptime for group in range(FORMAT.groups):
        var partials = Array[TwoRows, ROWS](fill=TwoRows(0))
        comptime if FORMAT.offset:
            comptime for i in range(ROWS):
                var starts = words.unsafe_offset(i // 2 * 2 * _RECORD + _GROUPS + group)
                partials[i] = two_rows(starts[], starts[unsafe_offset=_RECORD])
        comptime for word in range(group * RUN, (group + 1) * RUN, 2):
            var low = weights.two_words[0](block, word)
            var high = weights.two_words[1](block, word)
            comptime for r in range(0, ROWS, 2):
                var upper = words.unsafe_load[width=2](r * _RECORD + word)
                var x = upper.join(words.unsafe_load[width=2]((r + 1) * _RECORD + word))
                partials[r] = matrix_dot(partials[r], low, x)
                partials[r + 1] = matrix_dot(partials[r + 1], high, x)
        comptime for half in range(2):
            var multiplier = _multiplier[half](weights, block, group)
            comptime for r in range(0, ROWS, 2):
                var upper, lower = each_row(partials[r + half])
                totals[2 * r + half] = in_order(totals[2 * r + half] + widen(upper, multiplier))
                totals[2 * r + 2 + half] = in_order(totals[2 * r + 2 + half] + widen(lower, multiplier))


@always_inline
def _add_signed_block[
    B: Blocks, ROWS: Int, LINES: Int
](mut totals: Array[Ints, ROWS * 2], weights: B, block: Int, records: BytePtr, ahead: Int):
    """As `_add_block`, for codes so large that each word's products are widened at once."""
    var words = raw[DType.int32](records)
    var source = weights.afresh()
    var low_multiplier = _multiplier[0](weights, block, 0)
    var high_multiplier = _multiplier[1](weights, block, 0)
    comptime for word in range(WORDS):
        _fetch_for_word[LINES, word](ahead)
        var low = source.codes[0](block, word)
        var high = source.codes[1](block, word)
        comptime for r in range(ROWS):
            var x = spread_word[word](words.unsafe_offset(r * _RECORD))
            totals[2 * r] = in_order(totals[2 * r] + widen(dot[True](Ints(0), low, x), low_multiplier))
            totals[2 * r + 1] = in_order(totals[2 * r + 1] + widen(dot[True](Ints(0), high, x), high_multiplier))


@always_inline
def _add_span[
    B: Blocks, //, ROWS: Int, LINES: Int, AT: Int
](mut acc: Array[Floats, _], weights: B, records: BytePtr, ahead: Prefetch):
    """For one strip, whose sums start `AT` this place."""
    comptime FORMAT = B.FORMAT
    comptime SPAN = FORMAT.span
    var floats = raw[DType.float32](records)
    var totals = Array[Ints, ROWS * 2](fill=Ints(0))
    var next = ahead.address
    # A single row spends most of its time unpacking, which is quicker where the block's number is known.
    comptime UNROLLED = SPAN if ROWS == 1 else 1
    for first_block in range(0, SPAN, UNROLLED):
        comptime for i in range(UNROLLED):
            var block = first_block + i
            var record = records.unsafe_offset(block * ROWS * INTEGER_RECORD)
            comptime if not LINES:
                ahead.fetch(next, ahead.pace)
            comptime if B.INTERLEAVED and ROWS > 1:
                _add_interleaved_block[B, ROWS](totals, weights, block, record)
            elif FORMAT.signed and SHORT_SUMS:
                _add_signed_block[B, ROWS, LINES](totals, weights, block, record, next)
            else:
                _add_block[B, ROWS, LINES](totals, weights, block, record, next)
            next += ahead.pace
    comptime for half in range(2):
        var scale = weights.scale[half]()
        comptime for r in range(ROWS):
            comptime at = AT + 2 * r + half
            var both = scale * floats[unsafe_offset=r * _RECORD + _SCALE]
            acc[at] = fma(totals[2 * r + half].cast[DType.float32](), both, acc[at])
    comptime if FORMAT.has_minimum:
        comptime for block in range(SPAN):
            comptime for group in range(FORMAT.groups):
                var low = weights.minimum[0](block, group)
                var high = weights.minimum[1](block, group)
                comptime for r in range(ROWS):
                    comptime at = AT + 2 * r
                    var total = Floats(floats[unsafe_offset=(block * ROWS + r) * _RECORD + _GROUPS + group])
                    acc[at] = fma(low, total, acc[at])
                    acc[at + 1] = fma(high, total, acc[at + 1])


@always_inline
def integer_tile[
    B: Blocks, //, ROWS: Int, COUNT: Int, LINES: Int = 0
](
    sums: FloatPtr,  # [COUNT, ROWS, 2, W]
    inputs: BytePtr,  # [blocks, ROWS] records, from the start of a segment
    first: B,  # The tile takes COUNT strips from this one on.
    spans: Int,
    adds: Bool,  # The sums go on from those of earlier segments.
    ahead: Prefetch,
):
    """A tile that reads its weights from memory fetches `LINES` for each block of a strip; another, at any pace."""
    comptime SPAN = B.FORMAT.span
    comptime SEGMENT_SPANS = SEGMENT_BLOCKS // SPAN
    var next = Prefetch(ahead.address, ahead.pace // COUNT, ahead.once)
    for start in range(0, spans, SEGMENT_SPANS):
        var acc = Array[Floats, COUNT * ROWS * 2](fill=Floats(0))
        for i in range(1 if SEGMENT_SPANS == 1 else min(SEGMENT_SPANS, spans - start)):
            var records = inputs.unsafe_offset((start + i) * SPAN * ROWS * INTEGER_RECORD)
            comptime for s in range(COUNT):
                _add_span[ROWS, LINES, s * ROWS * 2](acc, first.span[s](start + i), records, next)
                next.address += SPAN * next.pace
        add_segment(sums, acc, adds=adds or start > 0)

"""The innermost loop of a matmul with quantized weights.

Each span of inputs is rounded to int8 or int16 under its own scale. A span's integer sum is exact, and the
spans and segments are added in order, so a row's bits do not depend on the tile here either.
"""

from std.math import fma

from ..common import Prefetch, BytePtr, FEW_REGISTERS, FloatPtr, Floats, IntPtr, Ints, READS_RUNS
from ..common import add_segment, prefetch_l2, raw
from ..weights.blocks import Blocks
from ..weights.dots import SHORT_SUMS, as_multiplier, dot, dot16, in_order, spread_word, widen
from ..weights.dots import TwoRows, each_row, matrix_dot, two_rows
from ..weights.formats import Format, INT16_RUN, SEGMENT_BLOCKS, WORDS
from ..weights.rounding import Record


def integer_rows(format: Format) -> Int:
    """In a full tile. Bytes need registers for partial sums too."""
    return 4 if FEW_REGISTERS and not format.is_int16 else 6


def integer_runs(lines: Int) -> Int:
    """For a tile that fetches so many lines for each block. More than ten runs would be slower."""
    return lines if lines <= 10 else (lines + 1) // 2


@always_inline
def _multiplier[B: Blocks, //, half: Int](weights: B, block: Int, group: Int) -> Ints:
    comptime if B.FORMAT.has_factors():
        return weights.multiplier[half](block, group)
    else:
        return as_multiplier(Ints(1))


@always_inline
def _fetch_for_word[LINES: Int, word: Int](ahead: Prefetch):
    """A block's lines are spread over its words: in a burst, many requests would find no room."""
    comptime for line in range(LINES * word // WORDS, LINES * (word + 1) // WORDS):
        comptime if READS_RUNS:
            comptime RUNS = integer_runs(LINES)
            prefetch_l2(ahead.address + line % RUNS * ahead.stride + line // RUNS * 64)
        else:
            prefetch_l2(ahead.address + 64 * line)


@always_inline
def _add_block[
    B: Blocks, ROWS: Int, LINES: Int
](mut totals: Array[Ints, ROWS * 2], weights: B, block: Int, records: BytePtr, ahead: Prefetch):
    """Adds a block's products, each times its group's factor."""
    comptime FORMAT = B.FORMAT
    comptime R = Record[FORMAT]
    comptime RUN = FORMAT.run()
    var words = raw[DType.int32](records)
    var source = weights.afresh()
    comptime for first in range(0, WORDS, RUN):
        comptime group = first * FORMAT.groups // WORDS
        var partials = Array[Ints, ROWS * 2](fill=Ints(0))
        comptime if FORMAT.offset:
            comptime assert RUN * FORMAT.groups == WORDS, "an offset is undone once for a group"
            comptime for i in range(ROWS * 2):
                partials[i] = Ints(words[unsafe_offset=i // 2 * R.WORDS + R.GROUPS + group])
        comptime for word in range(first, first + RUN):
            _fetch_for_word[LINES, word](ahead)
            var low = source.codes[0](block, word)
            var high = source.codes[1](block, word)
            comptime for r in range(ROWS):
                var x = spread_word[word](words.unsafe_offset(r * R.WORDS))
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
    comptime R = Record[FORMAT]
    comptime RUN = FORMAT.run()
    var words = raw[DType.int32](records)
    comptime for group in range(FORMAT.groups):
        var partials = Array[TwoRows, ROWS](fill=TwoRows(0))
        comptime if FORMAT.offset:
            comptime for i in range(ROWS):
                var starts = words.unsafe_offset(i // 2 * 2 * R.WORDS + R.GROUPS + group)
                partials[i] = two_rows(starts[], starts[unsafe_offset=R.WORDS])
        comptime for word in range(group * RUN, (group + 1) * RUN, 2):
            var low = weights.two_words[0](block, word)
            var high = weights.two_words[1](block, word)
            comptime for r in range(0, ROWS, 2):
                var upper = words.unsafe_load[width=2](r * R.WORDS + word)
                var x = upper.join(words.unsafe_load[width=2]((r + 1) * R.WORDS + word))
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
](mut totals: Array[Ints, ROWS * 2], weights: B, block: Int, records: BytePtr, ahead: Prefetch):
    """As `_add_block`, for codes so large that each word's products are widened at once."""
    comptime R = Record[B.FORMAT]
    var words = raw[DType.int32](records)
    var source = weights.afresh()
    var low_multiplier = _multiplier[0](weights, block, 0)
    var high_multiplier = _multiplier[1](weights, block, 0)
    comptime for word in range(WORDS):
        _fetch_for_word[LINES, word](ahead)
        var low = source.codes[0](block, word)
        var high = source.codes[1](block, word)
        comptime for r in range(ROWS):
            var x = spread_word[word](words.unsafe_offset(r * R.WORDS))
            totals[2 * r] = in_order(totals[2 * r] + widen(dot[True](Ints(0), low, x), low_multiplier))
            totals[2 * r + 1] = in_order(totals[2 * r + 1] + widen(dot[True](Ints(0), high, x), high_multiplier))


@always_inline
def _add_int16_span[
    B: Blocks, //, ROWS: Int, LINES: Int, AT: Int
](mut acc: Array[Floats, _], weights: B, records: BytePtr, ahead: Prefetch):
    """As `_add_span`. Its runs are added as floats, which AMD's processors do beside their multiplying."""
    comptime R = Record[B.FORMAT]
    comptime RUN = INT16_RUN // 2  # In words
    var totals = Array[Floats, ROWS * 2](fill=Floats(0))
    comptime for block in range(B.FORMAT.span):
        var words = raw[DType.int32](records).unsafe_offset(block * ROWS * R.WORDS)
        var next = ahead
        next.address += block * ahead.pace
        comptime if not LINES:
            ahead.fetch(next.address, ahead.pace)
        comptime for first in range(0, 2 * WORDS, RUN):
            var sums = Array[Ints, ROWS * 2](fill=Ints(0))
            comptime for word in range(first, first + RUN):
                comptime if word % 2 == 0:
                    _fetch_for_word[LINES, word // 2](next)
                var low = weights.codes[0](block, word)
                var high = weights.codes[1](block, word)
                comptime for r in range(ROWS):
                    var x = spread_word[word](words.unsafe_offset(r * R.WORDS))
                    sums[2 * r] = in_order(dot16[word == first](sums[2 * r], low, x))
                    sums[2 * r + 1] = in_order(dot16[word == first](sums[2 * r + 1], high, x))
            comptime for i in range(ROWS * 2):
                var run = sums[i].cast[DType.float32]()
                totals[i] = in_order(totals[i] + run if block or first else run)
    comptime for i in range(ROWS * 2):
        var both = weights.scale[i % 2]() * raw[DType.float32](records)[unsafe_offset=i // 2 * R.WORDS + R.SCALE]
        acc[AT + i] = fma(totals[i], both, acc[AT + i])


@always_inline
def _add_span[
    B: Blocks, //, ROWS: Int, LINES: Int, AT: Int
](mut acc: Array[Floats, _], weights: B, records: BytePtr, ahead: Prefetch):
    """For one strip, whose sums start `AT` this place."""
    comptime FORMAT = B.FORMAT
    comptime R = Record[FORMAT]
    comptime SPAN = FORMAT.span
    var floats = raw[DType.float32](records)
    var totals = Array[Ints, ROWS * 2](fill=Ints(0))
    var next = ahead
    # A single row spends most of its time unpacking, which is quicker where the block's number is known.
    comptime UNROLLED = SPAN if ROWS == 1 else 1
    for first_block in range(0, SPAN, UNROLLED):
        comptime for i in range(UNROLLED):
            var block = first_block + i
            var record = records.unsafe_offset(block * ROWS * R.BYTES)
            comptime if not LINES:
                ahead.fetch(next.address, ahead.pace)
            comptime if B.INTERLEAVED and ROWS % 2 == 0:
                _add_interleaved_block[B, ROWS](totals, weights, block, record)
            elif FORMAT.signed and SHORT_SUMS:
                _add_signed_block[B, ROWS, LINES](totals, weights, block, record, next)
            else:
                _add_block[B, ROWS, LINES](totals, weights, block, record, next)
            next.address += ahead.pace
    comptime for half in range(2):
        var scale = weights.scale[half]()
        comptime for r in range(ROWS):
            comptime at = AT + 2 * r + half
            var input_scale = Floats(floats[unsafe_offset=r * R.WORDS + R.SCALE])
            var total = totals[2 * r + half].cast[DType.float32]()
            comptime if FORMAT.has_minimum:
                var sums = _sums_of_inputs[ROWS, half](weights, raw[DType.int32](records).unsafe_offset(r * R.WORDS))
                acc[at] = in_order(fma(fma(sums, weights.minimum[half](), total * scale), input_scale, acc[at]))
            else:
                acc[at] = fma(total, scale * input_scale, acc[at])


@always_inline
def _sums_of_inputs[B: Blocks, //, ROWS: Int, half: Int](weights: B, row: IntPtr) -> Floats:
    """Over a span, each group's times its multiple of the minimum."""
    comptime R = Record[B.FORMAT]
    comptime if B.FORMAT.has_factors():
        var sums = Ints(0)
        comptime for pair in range(B.FORMAT.pairs_of_groups()):
            var two = Ints(row[unsafe_offset=pair * ROWS * R.WORDS + R.GROUPS])
            sums = dot16[pair == 0](sums, weights.two_multiples[half](pair), two)
        return sums.cast[DType.float32]()
    else:
        return Floats(raw[DType.float32](row)[unsafe_offset=R.GROUPS])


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
    var next = Prefetch(ahead.address, ahead.pace // COUNT, ahead.once, ahead.stride or 64)
    for start in range(0, spans, SEGMENT_SPANS):
        var acc = Array[Floats, COUNT * ROWS * 2](fill=Floats(0))
        for i in range(1 if SEGMENT_SPANS == 1 else min(SEGMENT_SPANS, spans - start)):
            var records = inputs.unsafe_offset((start + i) * SPAN * ROWS * Record[B.FORMAT].BYTES)
            comptime for s in range(COUNT):
                comptime if B.FORMAT.is_int16:
                    _add_int16_span[ROWS, LINES, s * ROWS * 2](acc, first.span[s](start + i), records, next)
                else:
                    _add_span[ROWS, LINES, s * ROWS * 2](acc, first.span[s](start + i), records, next)
                next.address += SPAN * next.pace
        add_segment(sums, acc, adds=adds or start > 0)

"""Rounds activations to integers, a span at a time. Each span has its own scale.

Products of int16 are summed in 32 bits. By Cauchy-Schwarz a sum is at most the product of the two vectors' Euclidean
norms, so each side's scale keeps its norm within a budget, and no input can overflow a sum. A number whose square
is beyond float32 gives NaN, as it does in a norm.
"""

from std.benchmark import keep
from std.math import fma, sqrt
from std.memory import bitcast

from ..arithmetic import Eight, fold, larger
from ..common import BytePtr, FloatPtr, Floats, IntPtr, Ints, W, on_stack, raw
from .dots import by_halves, offset_start
from .formats import BLOCK, Format, INT16_RUN, SEGMENT_BLOCKS, WORDS

comptime LARGEST_INT16 = Float32(32766)
comptime _NORM = Float32(46320)
"""Just below the square root of 2**31, since rounding may lengthen a vector. `weights/int16.py` has the same."""
comptime _FINEST_INT16_SCALE = Float32(1e-18)
"""A number whose square vanishes in float32 then rounds to zero."""


struct Record[format: Format]:
    """One block of a row's rounded inputs: its codes, then the words named here."""

    comptime SCALE = 2 * WORDS if Self.format.is_int16 else WORDS
    """In a span's first block."""
    comptime GROUPS = Self.SCALE + 1
    """For each group, where its partial sum starts, to undo an offset. A type with a minimum has the inputs' sum
    instead; and if it has factors too, block i has those of the span's groups 2 * i and 2 * i + 1, as int16."""
    comptime WORDS = Self.SCALE + 4
    comptime BYTES = 4 * Self.WORDS


@always_inline
def _magnitudes(values: FloatPtr, size: Int) -> Ints:
    """The largest in each lane, or NaN if any is. Magnitudes have the order of their bits, and integers compare faster."""
    var magnitudes = Ints(0)
    for i in range(0, size, W):
        magnitudes = max(magnitudes, raw[DType.int32](values).unsafe_load[width=W](i) & 0x7FFFFFFF)
    return magnitudes


@always_inline
def _squares(values: FloatPtr, size: Int) -> Floats:
    var squares = Floats(0)
    for i in range(0, size, W):
        squares = fma(values.unsafe_load[width=W](i), values.unsafe_load[width=W](i), squares)
    return squares


@always_inline
def largest_magnitude(values: FloatPtr, size: Int) -> Float32:
    return bitcast[DType.float32, 1](_magnitudes(values, size).reduce_max())


@always_inline
def _int16_scale(largest: SIMD[DType.float32, _], square: type_of(largest)) -> type_of(largest):
    """The finest under which the largest number fits 16 bits, and a vector with this squared norm the budget."""
    return larger(sqrt(square) * (1 / _NORM), largest * (1 / LARGEST_INT16)) + _FINEST_INT16_SCALE


@always_inline
def head_scales(heads: FloatPtr, stride: Int, count: Int, size: Int) -> Eight:
    """For up to eight vectors of int16 codes, each of which makes one sum. `size` is whole SIMD vectors."""
    var squares = on_stack[DType.float32, 16 * W]()
    var magnitudes = raw[DType.int32](squares.unsafe_offset(8 * W))
    for i in range(8):
        var length = size if i < count else 0
        squares.unsafe_store(i * W, _squares(heads.unsafe_offset(i * stride), length))
        magnitudes.unsafe_store(i * W, _magnitudes(heads.unsafe_offset(i * stride), length))
    var largest = fold[8, by_maximum=True](magnitudes.unsafe_load[width=8 * W]())
    return _int16_scale(bitcast[DType.float32, 8](largest), fold[8](squares.unsafe_load[width=8 * W]()))


@always_inline
def int8_steps(largest: SIMD[DType.float32, _]) -> type_of(largest):
    return largest.gt(1e-30).select(127 / largest, type_of(largest)(0))


@always_inline
def codes_of[dtype: DType, size: Int = BLOCK](values: FloatPtr, steps: Float32) -> SIMD[dtype, size]:
    """`steps` is one over the scale."""
    return round(values.unsafe_load[width=size]() * steps).cast[DType.int32]().cast[dtype]()


@always_inline
def round_blocks[format: Format](records: BytePtr, stride: Int, values: FloatPtr, blocks: Int):
    """Fills the records of whole spans, which lie `stride` bytes apart."""
    var scratch = on_stack[DType.int32, 2 * SEGMENT_BLOCKS * W]()
    var whole = blocks & -SEGMENT_BLOCKS
    for first in range(0, whole, SEGMENT_BLOCKS):
        var source = values.unsafe_offset(first * BLOCK)
        _round_segment[format](records.unsafe_offset(first * stride), stride, source, SEGMENT_BLOCKS, scratch)
    if format.span < SEGMENT_BLOCKS and whole < blocks:
        var source = values.unsafe_offset(whole * BLOCK)
        _round_segment[format](records.unsafe_offset(whole * stride), stride, source, blocks - whole, scratch)
    keep(scratch)


@always_inline
def _round_segment[format: Format](records: BytePtr, stride: Int, values: FloatPtr, blocks: Int, scratch: IntPtr):
    """Its spans' scales are worked out side by side, one to a lane. Missing spans repeat the last."""
    comptime R = Record[format]
    comptime SPAN = format.span
    comptime SPANS = SEGMENT_BLOCKS // SPAN
    comptime for span in range(SPANS):
        var source = values.unsafe_offset(min(span * SPAN, blocks - SPAN) * BLOCK)
        scratch.unsafe_store(span * W, _magnitudes(source, SPAN * BLOCK))
    var largest = bitcast[DType.float32, SPANS](fold[SPANS, by_maximum=True](scratch.unsafe_load[width=SPANS * W]()))
    var scales = largest / 127
    var steps = int8_steps(largest)
    comptime if format.is_int16:
        comptime RUNS = SEGMENT_BLOCKS * BLOCK // INT16_RUN
        var squares = raw[DType.float32](scratch)
        comptime for run in range(RUNS):
            var source = values.unsafe_offset(min(run * INT16_RUN, blocks * BLOCK - INT16_RUN))
            squares.unsafe_store(run * W, _squares(source, INT16_RUN))
        scales = _int16_scale(largest, fold[SPANS, by_maximum=True](fold[RUNS](squares.unsafe_load[width=RUNS * W]())))
        steps = 1 / scales

    comptime CODE = DType.int16 if format.is_int16 else DType.int8
    comptime GROUPS = SEGMENT_BLOCKS * format.groups
    comptime SIZE = BLOCK // format.groups
    comptime for group in range(GROUPS):
        comptime block = group // format.groups
        var sums = Ints(0)
        if block < blocks:
            var record = records.unsafe_offset(block * stride)
            var codes = codes_of[DType.int32, SIZE](values.unsafe_offset(group * SIZE), steps[block // SPAN])
            raw[CODE](record).unsafe_store(group * SIZE % BLOCK, codes.cast[CODE]())
            comptime if group % (SPAN * format.groups) == 0:
                raw[DType.float32](record)[unsafe_offset=R.SCALE] = scales[block // SPAN]
            sums = codes.reduce_add[W]()
        comptime if format.has_minimum or format.offset:
            scratch.unsafe_store(group * W, sums if format.has_minimum else by_halves(sums))
    comptime if format.has_minimum or format.offset:
        var totals = fold[GROUPS](scratch.unsafe_load[width=GROUPS * W]())
        var starts = offset_start[format.offset](totals)
        comptime for block in range(SEGMENT_BLOCKS):
            var target = records.unsafe_offset(block * stride + 4 * R.GROUPS)
            if block < blocks:
                comptime if format.offset:
                    raw[DType.int32](target).unsafe_store(starts.slice[format.groups, offset=block * format.groups]())
                elif not format.has_factors():
                    raw[DType.float32](target)[] = totals.cast[DType.float32]()[block]
                elif block < format.pairs_of_groups():
                    raw[DType.int16](target).unsafe_store(totals.cast[DType.int16]().slice[2, offset=2 * block]())

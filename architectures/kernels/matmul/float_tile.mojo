"""The innermost loop of a matmul with float32, bfloat16 or float16 weights."""

from std.math import fma

from ..common import Prefetch, BytePtr, FloatPtr, Floats, READS_RUNS, add_segment, prefetch_l2, prefetch_once, raw
from ..weights.formats import BLOCK, SEGMENT_BLOCKS, format_of
from ..weights.panels import STRIPS, Strip

comptime FLOAT_RECORD = BLOCK * 4
"""Bytes that one row's block of inputs takes."""
comptime PAIRS_PANELS = STRIPS == 1
"""Where a panel is only two vectors wide, a tile takes two: each input that it loads then serves four sums."""
comptime FLOAT_ROWS = 6
"""Rows in a full tile, which leaves registers for the operands."""
comptime FLOAT_RUNS = 8
"""That a single tile fetches side by side, where the processor `READS_RUNS`."""


@always_inline
def float_tile[
    weight_type: StaticString, ROWS: Int, COUNT: Int
](
    sums: FloatPtr,  # [COUNT, ROWS, 2, W]
    inputs: BytePtr,  # [blocks, ROWS] records
    first: Strip,  # The tile takes COUNT strips from this one on.
    blocks: Int,
    ahead: Prefetch,
):
    comptime LINES = format_of[weight_type]().cache_lines() // BLOCK
    var x = raw[DType.float32](inputs)
    var next = ahead.address
    var step = ahead.pace // BLOCK
    for start in range(0, blocks, SEGMENT_BLOCKS):
        var acc = Array[Floats, COUNT * ROWS * 2](fill=Floats(0))
        for block in range(start, min(start + SEGMENT_BLOCKS, blocks)):
            for pair in range(0, BLOCK, 2):
                comptime for i in range(2):
                    var at = next
                    comptime if READS_RUNS:
                        at += (pair // 2 % FLOAT_RUNS) * ahead.stride + i * min(ahead.stride, 64 * LINES)
                    comptime for line in range(LINES):
                        if ROWS <= 2 and ahead.once:
                            prefetch_once(at + 64 * line)
                        else:
                            prefetch_l2(at + 64 * line)
                    var weights = Array[Floats, COUNT * 2](fill=Floats(0))
                    comptime for s in range(COUNT):
                        weights[2 * s] = first.beside[s]().floats[weight_type, 0](block * BLOCK + pair + i)
                        weights[2 * s + 1] = first.beside[s]().floats[weight_type, 1](block * BLOCK + pair + i)
                    comptime for r in range(ROWS):
                        var value = Floats(x[unsafe_offset=r * BLOCK + pair + i])
                        comptime for w in range(COUNT * 2):
                            comptime at = (w // 2 * ROWS + r) * 2 + w % 2
                            acc[at] = fma(value, weights[w], acc[at])
                    next += step
            x = x.unsafe_offset(ROWS * BLOCK)
        add_segment(sums, acc, adds=start > 0)

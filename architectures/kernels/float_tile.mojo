"""The innermost loop of a product with float32, bfloat16 or float16 weights."""

from std.math import fma

from .common import BytePtr, FloatPtr, Floats, W, fetch_soon, raw
from .panels import BLOCK, FLOAT32, Strip

comptime FLOAT_RECORD = BLOCK * 4
"""Bytes that one row's block of inputs takes."""


@always_inline
def float_tile[
    layout: Int, ROWS: Int, COUNT: Int
](
    sums: FloatPtr,  # [COUNT, ROWS, 2, W]
    inputs: BytePtr,  # [blocks, ROWS] records
    first: Strip[layout],  # The tile takes COUNT strips of this one's panel.
    blocks: Int,
    ahead: Int,  # The tile prefetches from this address on, `pace` bytes a block.
    pace: Int,
):
    var acc = Array[Floats, COUNT * ROWS * 2](fill=Floats(0))
    var x = raw[DType.float32](inputs)
    var next = ahead
    var step = pace // BLOCK
    for block in range(blocks):
        for pair in range(0, BLOCK, 2):
            comptime for i in range(2):
                fetch_soon(next)
                comptime if layout == FLOAT32:
                    fetch_soon(next + 64)
                comptime for s in range(COUNT):
                    var strip = first.beside(s)
                    var low = strip.floats[0](block * BLOCK + pair + i)
                    var high = strip.floats[1](block * BLOCK + pair + i)
                    comptime for r in range(ROWS):
                        comptime at = (s * ROWS + r) * 2
                        var value = Floats(x[unsafe_offset=r * BLOCK + pair + i])
                        acc[at] = fma(value, low, acc[at])
                        acc[at + 1] = fma(value, high, acc[at + 1])
                next += step
        x = x.unsafe_offset(ROWS * BLOCK)
    comptime for i in range(COUNT * ROWS * 2):
        sums.unsafe_store(i * W, acc[i])

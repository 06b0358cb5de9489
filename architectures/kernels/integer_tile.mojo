"""The innermost loop of a matmul with quantized weights.

Each block of 32 inputs is rounded to int8 under its own scale. The integer sums are exact, and the
blocks are added in order, so a row's bits do not depend on the tile here either.
"""

from std.math import ceildiv, fma
from std.memory import bitcast
from std.sys import CompilationTarget, llvm_intrinsic

from .common import Prefetch, BytePtr, FEW_REGISTERS, FloatPtr, Floats, Ints, W, Words, prefetch_l2, raw
from .panels import BLOCK, Strip, format_of

comptime INTEGER_RECORD = 48
"""Bytes that one row's block takes: eight words of codes, then the words named below."""
comptime _SCALE = 8
comptime _STARTS = 9  # One for each scale group: its integer sum starts here, to undo the offset.
comptime _TOTAL = 11  # The sum of the rounded inputs, which a block's minimum multiplies.

comptime INTEGER_ROWS = 4 if FEW_REGISTERS else 6
comptime _VNNI = CompilationTarget.has_vnni() and W >= 8
comptime _AVX2 = CompilationTarget.has_avx2()
comptime _Bytes = SIMD[DType.int8, 4 * W]


@always_inline
def quantize_block[weight_type: StaticString](record: BytePtr, values: SIMD[DType.float32, BLOCK]):
    comptime FORMAT = format_of[weight_type]()
    # VNNI takes unsigned weights, so `_dot` adds 128 to signed ones.
    comptime offset = Int32(128 if FORMAT.signed and _VNNI else FORMAT.code_offset)
    var largest = abs(values).reduce_max()
    var codes = round(values * (127 / largest if largest > 1e-30 else 0)).cast[DType.int32]()
    var words = raw[DType.int32](record)
    raw[DType.int8](record).unsafe_store(codes.cast[DType.int8]())
    raw[DType.float32](record)[unsafe_offset=_SCALE] = largest / 127
    comptime if FORMAT.scale_groups == 2:
        words[unsafe_offset=_STARTS] = -offset * codes.slice[16]().reduce_add()
        words[unsafe_offset=_STARTS + 1] = -offset * codes.slice[16, offset=16]().reduce_add()
    else:
        words[unsafe_offset=_STARTS] = -offset * codes.reduce_add()
    comptime if FORMAT.has_minimum:
        raw[DType.float32](record)[unsafe_offset=_TOTAL] = largest / 127 * Float32(codes.reduce_add())


@always_inline
def _dot[signed: Bool](total: Ints, codes: Words, inputs: Ints) -> Ints:
    """Adds to each lane the products of its four code bytes and four input bytes."""
    var w = bitcast[DType.int8, 4 * W](codes)
    var x = bitcast[DType.int8, 4 * W](inputs)
    comptime if _VNNI:
        comptime name = "llvm.x86.avx512.vpdpbusd.512" if W == 16 else "llvm.x86.avx512.vpdpbusd.256"
        return llvm_intrinsic[name, Ints, has_side_effect=False](total, w ^ -128 if signed else w, x)
    elif _AVX2:
        comptime Pairs = SIMD[DType.int16, 2 * W]
        comptime prefix = "llvm.x86.avx512." if W == 16 else "llvm.x86.avx2."
        comptime if signed:  # Moving the sign to the input keeps a pair's sum within int16.
            comptime if W == 8:
                x = llvm_intrinsic["llvm.x86.avx2.psign.b", _Bytes, has_side_effect=False](x, w)
            else:
                x = w.lt(0).select(-x, x)
            w = abs(w)
        comptime multiply = prefix + ("pmaddubs.w.512" if W == 16 else "pmadd.ub.sw")
        comptime widen = prefix + ("pmaddw.d.512" if W == 16 else "pmadd.wd")
        var pairs = llvm_intrinsic[multiply, Pairs, has_side_effect=False](w, x)
        return total + llvm_intrinsic[widen, Ints, has_side_effect=False](pairs, Pairs(1))
    else:
        var products = (w.cast[DType.int16]() * x.cast[DType.int16]()).cast[DType.int32]()
        var twos = products.deinterleave()
        var fours = (twos[0] + twos[1]).deinterleave()
        return total + rebind[Ints](fours[0] + fours[1])


@always_inline
def integer_tile[
    weight_type: StaticString, ROWS: Int, COUNT: Int
](
    sums: FloatPtr,
    inputs: BytePtr,
    first: Strip[weight_type],
    blocks: Int,
    ahead: Prefetch,
):
    """Takes the arguments of `float_tile`."""
    comptime FORMAT = format_of[weight_type]()
    comptime GROUPS = FORMAT.scale_groups
    comptime RECORD = INTEGER_RECORD // 4
    comptime LINES = FORMAT.cache_lines
    var acc = Array[Floats, COUNT * ROWS * 2](fill=Floats(0))
    var step = min(ceildiv(ahead.pace, LINES), 64)
    for block in range(blocks):
        var words = raw[DType.int32](inputs).unsafe_offset(block * ROWS * RECORD)
        var floats = raw[DType.float32](words)
        comptime for line in range(LINES):
            prefetch_l2(ahead.address + block * ahead.pace + line * step)
        comptime for s in range(COUNT):
            var strip = first.beside[s]()
            comptime for group in range(GROUPS):
                var dots = Array[Ints, ROWS * 2](fill=Ints(0))
                comptime for i in range(ROWS * 2):
                    dots[i] = Ints(words[unsafe_offset=i // 2 * RECORD + _STARTS + group])
                comptime for word in range(group * 8 // GROUPS, (group + 1) * 8 // GROUPS):
                    var low = strip.codes[0](block, word)
                    var high = strip.codes[1](block, word)
                    comptime for r in range(ROWS):
                        var x = Ints(words[unsafe_offset=r * RECORD + word])
                        dots[2 * r] = _dot[FORMAT.signed](dots[2 * r], low, x)
                        dots[2 * r + 1] = _dot[FORMAT.signed](dots[2 * r + 1], high, x)
                comptime for half in range(2):
                    var scale = strip.scale[half](block, group)
                    comptime for r in range(ROWS):
                        comptime at = (s * ROWS + r) * 2 + half
                        var both = scale * floats[unsafe_offset=r * RECORD + _SCALE]
                        acc[at] = fma(dots[2 * r + half].cast[DType.float32](), both, acc[at])
                        comptime if FORMAT.has_minimum:
                            var total = Floats(floats[unsafe_offset=r * RECORD + _TOTAL])
                            acc[at] = fma(-strip.minimum[half](block), total, acc[at])
    comptime for i in range(COUNT * ROWS * 2):
        sums.unsafe_store(i * W, acc[i])

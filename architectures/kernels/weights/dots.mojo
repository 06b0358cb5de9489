"""Sums of products of bytes or of int16, in each processor's best instructions. All give the same, exact integers.

VNNI adds four products to a 32-bit lane at once. AVX2 adds two to each 16-bit half of a lane, so there a run of
words is summed in the halves, and widened once. The halves may wrap on the way, as long as their last value fits.
Arm's `sdot` is like VNNI with signed codes. I8mm's `smmla` adds eight products for each of two rows and two outputs.
"""

from std.math import iota
from std.memory import bitcast
from std.sys import CompilationTarget, inlined_assembly, llvm_intrinsic

from ..common import IntPtr, Ints, NEON, W, Words

comptime UNSIGNED_BYTES = CompilationTarget.has_vnni() and W >= 8
"""Whether codes up to 255 can be multiplied. Elsewhere two such products would overflow 16 bits."""
comptime SHORT_SUMS = CompilationTarget.has_avx2() and not UNSIGNED_BYTES
comptime MATRIX_DOTS = NEON and CompilationTarget._has_feature["i8mm"]()
comptime _SIGNED_DOTS = NEON and CompilationTarget._has_feature["dotprod"]()

comptime TwoRows = SIMD[DType.int32, 2 * W]
"""Two outputs' sums for one row, then for the other, then the next two outputs'."""
comptime _Register = SIMD[DType.int32, 4]  # Of Arm
comptime _Bytes = SIMD[DType.int8, 4 * W]
comptime _Shorts = SIMD[DType.int16, 2 * W]


@always_inline
def in_order[dtype: DType, //](value: SIMD[dtype, W]) -> SIMD[dtype, W]:
    """Makes the compiler finish this sum here. Left alone, it regroups a tile's sums until registers run out."""
    comptime if CompilationTarget.has_avx2():
        return inlined_assembly["", SIMD[dtype, W], constraints="=v,0", has_side_effect=True](value)
    elif NEON:
        var low, high = rebind[SIMD[DType.int32, 8]](bitcast[DType.int32, W](value)).split()
        return bitcast[dtype, W](_in_register(rebind[_Register](low)).join(_in_register(rebind[_Register](high))))
    else:
        return value


@always_inline
def _in_register(value: _Register) -> _Register:
    return inlined_assembly["", _Register, constraints="=w,0", has_side_effect=True](value)


@always_inline
def _arm_dot[name: StaticString](sums: _Register, left: SIMD[_, 4], right: SIMD[_, 4]) -> _Register:
    var operands = (bitcast[DType.int8, 16](left), bitcast[DType.int8, 16](right))
    return llvm_intrinsic[name, _Register, has_side_effect=False](sums, operands[0], operands[1])


@always_inline
def spread_word[word: Int](words: IntPtr) -> Ints:
    """One word in every lane."""
    comptime if NEON:  # `sdot` can take any lane of a register, so one load serves four words, unless it is split up.
        var four = words.unsafe_load[width=4](word // 4 * 4)
        return Ints(inlined_assembly["", _Register, constraints="=w,0", has_side_effect=False](four)[word % 4])
    else:
        return Ints(words[unsafe_offset=word])


@always_inline
def dot[signed: Bool](partial: Ints, codes: Words, inputs: Ints) -> Ints:
    """Adds to each lane's partial sum the products of its four codes and four inputs."""
    var w = bitcast[DType.int8, 4 * W](codes)
    var x = bitcast[DType.int8, 4 * W](inputs)
    comptime if UNSIGNED_BYTES:
        comptime name = "llvm.x86.avx512.vpdpbusd.512" if W == 16 else "llvm.x86.avx512.vpdpbusd.256"
        return llvm_intrinsic[name, Ints, has_side_effect=False](partial, w, x)
    elif SHORT_SUMS:
        comptime if signed:  # The instruction takes unsigned codes, so the sign moves to the input.
            comptime if W == 8:
                x = llvm_intrinsic["llvm.x86.avx2.psign.b", _Bytes, has_side_effect=False](x, w)
            else:
                x = w.lt(0).select(-x, x)
            w = abs(w)
        comptime name = "llvm.x86.avx512.pmaddubs.w.512" if W == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        var pairs = llvm_intrinsic[name, _Shorts, has_side_effect=False](w, x)
        return bitcast[DType.int32, W](bitcast[DType.int16, 2 * W](partial) + pairs)
    elif _SIGNED_DOTS:
        var sums = partial
        comptime for at in range(0, W, 4):
            var four = _arm_dot["llvm.aarch64.neon.sdot.v4i32.v16i8"](
                partial.slice[4, offset=at](), codes.slice[4, offset=at](), inputs.slice[4, offset=at]()
            )
            sums = sums.insert[offset=at](four)
        return sums
    else:
        var products = (w.cast[DType.int16]() * x.cast[DType.int16]()).cast[DType.int32]()
        var twos = products.deinterleave()
        var fours = (twos[0] + twos[1]).deinterleave()
        return partial + rebind[Ints](fours[0] + fours[1])


@always_inline
def dot16[from_zero: Bool = False](sums: Ints, codes: Words, inputs: Ints) -> Ints:
    """Adds to each lane the products of its two int16 codes and two inputs. A sum may wrap on the way."""
    var w = bitcast[DType.int16, 2 * W](codes)
    var x = bitcast[DType.int16, 2 * W](inputs)
    comptime if UNSIGNED_BYTES and W == 16 and not from_zero:  # LLVM would split the intrinsic in two for Intel.
        return inlined_assembly["vpdpwssd $2, $1, $0", Ints, constraints="=v,v,v,0", has_side_effect=False](w, x, sums)
    elif CompilationTarget.has_avx2():
        return sums + _add_pairs(w, x)
    else:
        var even, odd = (w.cast[DType.int32]() * x.cast[DType.int32]()).deinterleave()
        return sums + rebind[Ints](even + odd)


@always_inline
def _add_pairs(left: _Shorts, right: _Shorts) -> Ints:
    comptime name = "llvm.x86.avx512.pmaddw.d.512" if W == 16 else "llvm.x86.avx2.pmadd.wd"
    return llvm_intrinsic[name, Ints, has_side_effect=False](left, right)


@always_inline
def matrix_dot(partial: TwoRows, codes: SIMD[DType.uint32, 2 * W], inputs: _Register) -> TwoRows:
    """`codes` have two words for each output, and `inputs` two for each row."""
    var sums = partial
    comptime for at in range(0, 2 * W, 4):
        var four = _arm_dot["llvm.aarch64.neon.smmla.v4i32.v16i8"](
            partial.slice[4, offset=at](), inputs, codes.slice[4, offset=at]()
        )
        sums = sums.insert[offset=at](_in_register(four))
    return sums


@always_inline
def two_rows(upper: Int32, lower: Int32) -> TwoRows:
    var sums = TwoRows(0)
    comptime for at in range(0, 2 * W, 4):
        sums = sums.insert[offset=at](_Register(upper, upper, lower, lower))
    return sums


@always_inline
def each_row(sums: TwoRows) -> Tuple[Ints, Ints]:
    var rows = bitcast[DType.int64, W](sums).deinterleave()
    return (bitcast[DType.int32, W](rows[0]), bitcast[DType.int32, W](rows[1]))


@always_inline
def as_multiplier(factor: Ints) -> Ints:
    """A factor as `widen` takes it."""
    comptime if SHORT_SUMS:
        var low_half_twice = (iota[DType.uint32, W]() & 3) * 0x04040404 + 0x01000100
        return bitcast[DType.int32, W](_shuffle_bytes(bitcast[DType.uint8, 4 * W](factor), low_half_twice))
    else:
        return factor


@always_inline
def widen(partial: Ints, multiplier: Ints) -> Ints:
    """Each lane's whole sum, times a factor."""
    comptime if SHORT_SUMS:
        return _add_pairs(bitcast[DType.int16, 2 * W](partial), bitcast[DType.int16, 2 * W](multiplier))
    else:
        return partial * multiplier


@always_inline
def by_halves(inputs: Ints) -> Ints:
    """Moves each input to the half of a lane that its products will go to, so that one sum serves both halves."""
    comptime if SHORT_SUMS:
        return inputs << ((iota[DType.int32, W]() & 2) * 8)
    else:
        return inputs


@always_inline
def offset_start[offset: Int](sums: SIMD[DType.int32, _]) -> type_of(sums):
    """From sums of inputs `by_halves`: the partial sum from which `dot` gives the products of `code - offset`."""
    var start = sums * Int32(-offset)
    comptime if SHORT_SUMS:  # A negative low half has borrowed from the high one.
        return start + ((start & 0x8000) << 1)
    else:
        return start


@always_inline
def look_up(table: SIMD[DType.uint8, 16], indices: Words) -> Words:
    """Replaces each byte, which is below 16, with the table's."""
    comptime if CompilationTarget.has_avx2():
        var twice = table.join(table)
        return _shuffle_bytes(twice.join(twice).slice[4 * W](), indices)
    else:
        return bitcast[DType.uint32, W](table._dynamic_shuffle(bitcast[DType.uint8, 4 * W](indices)))


@always_inline
def _shuffle_bytes(bytes: SIMD[DType.uint8, 4 * W], indices: Words) -> Words:
    """Within each run of 16."""
    comptime name = "llvm.x86.avx512.pshuf.b.512" if W == 16 else "llvm.x86.avx2.pshuf.b"
    var at = bitcast[DType.uint8, 4 * W](indices)
    return bitcast[DType.uint32, W](llvm_intrinsic[name, type_of(at), has_side_effect=False](bytes, at))

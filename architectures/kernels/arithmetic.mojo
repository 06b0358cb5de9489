"""The exponential, and reducing several vectors at once."""

from std.math import fma
from std.memory import bitcast

from .common import Floats, W

comptime _ROUNDER = Float32(12582912)
"""Adding 1.5 * 2**23 leaves the nearest integer in the low bits."""
comptime Eight = SIMD[DType.float32, 8]
comptime _LOG2_E = Float32(1.4426950408889634)
comptime _POWERS_OF_TWO = [
    Eight(1, 0.693282962, 0.242211457, 0.0550091177, 0, 0, 0, 0),
    Eight(1, 0.693124187, 0.240240986, 0.0559064825, 0.00958287539, 0, 0, 0),
    Eight(1, 0.693146978, 0.24022242, 0.0555073376, 0.009671518, 0.00132647425, 0, 0),
]
"""Minimax polynomials for 2**r, where |r| <= 1/2, of degrees 3 to 5. They err by 1e-4, 3e-6 and 1e-7 of the value."""


@always_inline
def polynomial[coefficients: Eight, degree: Int](x: SIMD[DType.float32, _]) -> type_of(x):
    """The constant comes first."""
    var value = type_of(x)(coefficients[degree])
    comptime for power in reversed(range(degree)):
        value = fma(value, x, coefficients[power])
    return value


@always_inline
def exp_nonpositive[size: SIMDLength, //, degree: Int = 5](x: SIMD[DType.float32, size]) -> type_of(x):
    """`exp(x)` for x <= 0: exactly 1 at 0, and exactly 0 where it would soon be subnormal."""
    var shifted = fma(x, _LOG2_E, _ROUNDER)
    var fraction = polynomial[_POWERS_OF_TWO[degree - 3], degree](fma(x, _LOG2_E, _ROUNDER - shifted))
    var value = bitcast[DType.uint32, size](fraction) + (bitcast[DType.uint32, size](shifted) << 23)
    return x.lt(-60).select(type_of(x)(0), bitcast[DType.float32, size](value))


@always_inline
def larger(a: SIMD[_, _], b: type_of(a)) -> type_of(a):
    """One instruction, where `max` takes three to look for NaN."""
    return a.gt(b).select(a, b)


@always_inline
def fold[runs: Int, by_maximum: Bool = False](lanes: SIMD[_, _]) -> SIMD[lanes.dtype, runs]:
    """The sum of each of so many equal runs of lanes, in a third of the time that they would take one by one."""
    comptime if lanes.length == runs:
        return rebind[SIMD[lanes.dtype, runs]](lanes)
    else:
        var even, odd = lanes.deinterleave()
        return fold[runs, by_maximum](larger(even, odd) if by_maximum else even + odd)


@always_inline
def _joined(vectors: Array[Floats, 8]) -> SIMD[DType.float32, 8 * W]:
    var lanes = SIMD[DType.float32, 8 * W](0)
    comptime for i in range(8):
        lanes = lanes.insert[offset=i * W](vectors[i])
    return lanes


@always_inline
def sum_of_each(vectors: Array[Floats, 8]) -> Eight:
    return fold[8](_joined(vectors))


@always_inline
def maximum_of_each(vectors: Array[Floats, 8]) -> Eight:
    return fold[8, by_maximum=True](_joined(vectors))

"""The non-linearities that follow a matmul."""

from std.math import fma

from .arithmetic import Eight, exp_nonpositive, larger, polynomial
from .common import Floats

comptime IDENTITY = 0
comptime RELU = 1
comptime SILU = 2
comptime GELU = 3
comptime GELU_TANH = 4
comptime SIGMOID = 5
comptime SOFT_CAP = 6
comptime CLAMPED_SWIGLU = 7
"""These two take a bound, so they have functions of their own."""


def activation_named[name: StaticString]() -> Int:
    """The number that `activate` takes. As a run-time value, it lets all activations share one compiled matmul."""
    comptime if name == "none":
        return IDENTITY
    elif name == "relu":
        return RELU
    elif name == "silu":
        return SILU
    elif name == "soft_cap":
        return SOFT_CAP
    elif name == "clamped_swiglu":
        return CLAMPED_SWIGLU
    elif name == "sigmoid":
        return SIGMOID
    elif name == "gelu":
        return GELU
    else:
        comptime assert name == "gelu_tanh", "no kernel has this activation"
        return GELU_TANH


@always_inline
def _sigmoid(x: Floats) -> Floats:
    var small = exp_nonpositive(-abs(x))
    return x.lt(0).select(small, Floats(1)) / (1 + small)


@always_inline
def _gelu(x: Floats) -> Floats:
    """`relu(x) - |x| * tail(|x|)`, with a polynomial for the log of the normal distribution's tail. Within 2e-7."""
    comptime LOG_TAIL = Eight(
        -0.693146555, -0.797912865, -0.31810941, -0.0368789309, 0.00551311792, -0.000507599948, 2.01298459e-05, 0
    )
    var size = abs(x).gt(9).select(Floats(9), abs(x))
    return fma(-size, exp_nonpositive(polynomial[LOG_TAIL, 6](size)), larger(x, Floats(0)))


@always_inline
def soft_cap(x: Floats, bound: Float32) -> Floats:
    """`bound * tanh(x / bound)`."""
    var small = exp_nonpositive(abs(x) * (-2 / bound))
    var size = bound * (1 - small) / (1 + small)
    return x.lt(0).select(-size, size)


@always_inline
def clamped_swiglu(gate: Floats, factor: Floats, bound: Float32) -> Floats:
    """That of gpt-oss."""
    var low = min(gate, bound)
    return low * _sigmoid(1.702 * low) * (min(max(factor, -bound), bound) + 1)


@always_inline
def activate(x: Floats, kind: Int) -> Floats:
    if kind == IDENTITY:
        return x
    if kind == RELU:
        return max(x, 0)
    if kind == SIGMOID:
        return _sigmoid(x)
    if kind == GELU:
        return _gelu(x)
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    return x * _sigmoid(x if kind == SILU else 1.5957691216057308 * (x + 0.044715 * x * x * x))

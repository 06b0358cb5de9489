"""Rotary position embedding."""

import extensibility
from std.math import cos, fma, sin

from ..common import FloatPtr, W, load_up_to, store_up_to
from ..tensors import IntVector, Matrix, OutMatrix


@always_inline
def rotate(head: FloatPtr, rotation: FloatPtr, dim: Int):
    """Turns each pair (i, i + dim / 2) in place. `rotation` holds the cosines, then the sines."""
    var half = dim // 2
    for i in range(0, half, W):
        var a = load_up_to(head.unsafe_offset(i), half - i)
        var b = load_up_to(head.unsafe_offset(half + i), half - i)
        var cosine = load_up_to(rotation.unsafe_offset(i), half - i)
        var sine = load_up_to(rotation.unsafe_offset(half + i), half - i)
        store_up_to(head.unsafe_offset(i), fma(a, cosine, -(b * sine)), half - i)
        store_up_to(head.unsafe_offset(half + i), fma(b, cosine, a * sine), half - i)


@extensibility.register("pipelines_rotation")
struct RotationOp:
    """Each token's cosines and sines, worked out once for all layers."""

    @staticmethod
    def execute(
        result: OutMatrix,  # [tokens, dim]
        positions: IntVector,
        rope: Matrix,  # [frequency or magnitude, dim / 2]
    ):
        var half = rope.dim_size(1)
        for token in range(positions.dim_size(0)):
            for i in range(half):
                # Models are trained with this angle rounded to float32.
                var angle = Float64(Float32(positions[token]) * rope[0, i])
                result[token, i] = Float32(cos(angle)) * rope[1, i]
                result[token, half + i] = Float32(sin(angle)) * rope[1, i]

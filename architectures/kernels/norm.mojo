"""RMS and layer normalization, alone or as the first stage of another kernel."""

import extensibility
from std.math import fma, sqrt

from .common import FloatPtr, Floats, W, load_up_to, store_up_to
from .tensors import Handle, Matrix, OutMatrix, data
from .threads.pool import Ranges, ThreadPool
from .threads.sharing import NUMBER_WORK

comptime NO_NORM = 0
comptime RMS_NORM = 1
comptime LAYER_NORM = 2


def norm_named[name: StaticString]() -> Int:
    comptime if name == "none":
        return NO_NORM
    elif name == "rms":
        return RMS_NORM
    else:
        comptime assert name == "layer", "no kernel has this norm"
        return LAYER_NORM


@fieldwise_init
struct Norm(TrivialRegisterPassable):
    var kind: Int
    var weights: FloatPtr  # `size` gains, then for a layer norm `size` shifts
    var eps: Float32

    @no_inline
    def apply(self, target: FloatPtr, source: FloatPtr, size: Int):
        var mean = Float32(0)
        if self.kind == LAYER_NORM:
            var total = Floats(0)
            for i in range(0, size, W):
                total += load_up_to(source.unsafe_offset(i), size - i)
            mean = total.reduce_add() / Float32(size)
        var squares = Floats(0)
        var whole = size - size % W
        for i in range(0, whole, W):
            var centred = source.unsafe_load[width=W](i) - mean
            squares = fma(centred, centred, squares)
        var variance = squares.reduce_add()
        for i in range(whole, size):
            var centred = source[unsafe_offset=i] - mean
            variance = fma(centred, centred, variance)
        var scale = 1 / sqrt(variance / Float32(size) + self.eps)
        for i in range(0, size, W):
            var value = (load_up_to(source.unsafe_offset(i), size - i) - mean) * scale
            value *= load_up_to(self.weights.unsafe_offset(i), size - i)
            if self.kind == LAYER_NORM:
                value += load_up_to(self.weights.unsafe_offset(size + i), size - i)
            store_up_to(target.unsafe_offset(i), value, size - i)


@fieldwise_init
struct _Rows(Ranges):
    var result: FloatPtr
    var x: FloatPtr
    var residual: FloatPtr
    var adds: Bool
    var factor: Float32
    var size: Int
    var norm: Norm

    def run(self, first: Int, end: Int):
        for row in range(first, end):
            var at = row * self.size
            self.norm.apply(self.result.unsafe_offset(at), self.x.unsafe_offset(at), self.size)
            if self.adds:
                self._add_residual(at)

    @always_inline
    def _add_residual(self, start: Int):
        var end = start + self.size
        for at in range(start, end, W):
            var value = load_up_to(self.result.unsafe_offset(at), end - at)
            value += load_up_to(self.residual.unsafe_offset(at), end - at)
            store_up_to(self.result.unsafe_offset(at), value * self.factor, end - at)


@extensibility.register("pipelines_norm")
struct NormOp:
    """`norm(x)`; if it `adds`, `(norm(x) + residual) * factor`. Rows wider than the weights are normalized in parts."""

    @staticmethod
    def execute[
        kind: StaticString, eps: Float32, adds: Bool
    ](
        result: OutMatrix,
        x: Matrix,
        weights: Matrix,
        residual: Matrix,
        factor: Matrix,
        threads: Handle,
    ):
        var jobs = _Rows(
            data(result),
            data(x),
            data(residual),
            adds,
            factor[0, 0],
            weights.dim_size(1),
            Norm(norm_named[kind](), data(weights), eps),
        )
        var rows = x.dim_size(0) * (x.dim_size(1) // jobs.size)
        ThreadPool(threads).run_ranges(jobs, rows, jobs.size * NUMBER_WORK)

"""RMS and layer normalization, alone or as the first stage of another kernel."""

import extensibility
from std.math import fma, iota, sqrt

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


@always_inline
def _sum[squared: Bool](values: FloatPtr, size: Int, mean: Float32) -> Float32:
    """Of their differences from the mean. Four vectors at a time, since each sum waits for the one before."""
    var totals = SIMD[DType.float32, 4 * W](0)
    var whole = size & -(4 * W)
    for i in range(0, whole, 4 * W):
        var centred = values.unsafe_load[width=4 * W](i) - mean
        totals = fma(centred, centred, totals) if squared else totals + centred
    var total = totals.reduce_add[W]()
    for i in range(whole, size, W):
        var exists = iota[DType.int32, W]().lt(Int32(size - i))
        var centred = exists.select(load_up_to(values.unsafe_offset(i), size - i) - mean, Floats(0))
        total = fma(centred, centred, total) if squared else total + centred
    return total.reduce_add()


@fieldwise_init
struct Norm(TrivialRegisterPassable):
    var kind: Int
    var weights: FloatPtr  # `size` gains, then for a layer norm `size` shifts
    var eps: Float32

    @no_inline
    def apply(self, target: FloatPtr, source: FloatPtr, size: Int):
        var weights = self.weights
        var shifts = self.kind == LAYER_NORM
        var mean = _sum[squared=False](source, size, 0) / Float32(size) if shifts else 0
        var scale = 1 / sqrt(_sum[squared=True](source, size, mean) / Float32(size) + self.eps)

        @always_inline
        def write(at: Int, count: Int) {imm}:
            var value = (load_up_to(source.unsafe_offset(at), count) - mean) * scale
            var shift = load_up_to(weights.unsafe_offset(size + at), count) if shifts else Floats(0)
            store_up_to(target.unsafe_offset(at), fma(value, load_up_to(weights.unsafe_offset(at), count), shift), count)

        for at in range(0, size & -W, W):
            write(at, W)
        if size % W:
            write(size & -W, size % W)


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

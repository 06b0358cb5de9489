"""Multiplies activations by some columns of a wider tensor, or by its only column."""

import extensibility

from .common import FloatPtr, Floats, W, load_up_to, store_up_to
from .tensors import Handle, IntVector, Matrix, OutMatrix, data
from .threads.pool import Ranges, ThreadPool
from .threads.sharing import NUMBER_WORK


@fieldwise_init
struct _Rows(Ranges):
    var result: FloatPtr
    var x: FloatPtr  # [rows, size]
    var size: Int
    var factors: FloatPtr  # [rows, stride]
    var stride: Int

    def run(self, first: Int, end: Int):
        for row in range(first, end):
            var factors = self.factors.unsafe_offset(row * self.stride)
            for i in range(0, self.size, W):
                var at = row * self.size + i
                var count = self.size - i
                var factor = Floats(factors[]) if self.stride == 1 else load_up_to(factors.unsafe_offset(i), count)
                store_up_to(self.result.unsafe_offset(at), load_up_to(self.x.unsafe_offset(at), count) * factor, count)


@extensibility.register("pipelines_multiply")
struct MultiplyOp:
    @staticmethod
    def execute(
        result: OutMatrix,
        x: Matrix,
        factors: Matrix,
        first_column: IntVector,
        threads: Handle,
    ):
        var rows = _Rows(
            data(result),
            data(x),
            x.dim_size(1),
            data(factors).unsafe_offset(Int(first_column[0])),
            factors.dim_size(1),
        )
        ThreadPool(threads).run_ranges(rows, x.dim_size(0), rows.size * NUMBER_WORK)

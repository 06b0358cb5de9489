"""Multiplies activations by some columns of a wider tensor, or by its only column."""

import extensibility
from extensibility import InputTensor, OutputTensor

from .common import FloatPtr, Floats, W, load_up_to, raw, store_up_to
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
        result: OutputTensor[dtype=DType.float32, rank=2, ...],
        x: InputTensor[dtype=DType.float32, rank=2, ...],
        factors: InputTensor[dtype=DType.float32, rank=2, ...],
        first_column: InputTensor[dtype=DType.int32, rank=1, ...],
        threads: InputTensor[dtype=DType.int64, rank=1, ...],
    ):
        var rows = _Rows(
            raw[DType.float32](result.unsafe_ptr()),
            raw[DType.float32](x.unsafe_ptr()),
            x.dim_size(1),
            raw[DType.float32](factors.unsafe_ptr()).unsafe_offset(Int(first_column[0])),
            factors.dim_size(1),
        )
        ThreadPool(threads).run_ranges(rows, x.dim_size(0), rows.size * NUMBER_WORK)

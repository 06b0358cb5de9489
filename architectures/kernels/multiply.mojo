"""Multiplies activations by some columns of a wider tensor, or by its only column."""

import extensibility
from extensibility import InputTensor, OutputTensor


@extensibility.register("pipelines_multiply")
struct MultiplyOp:
    @staticmethod
    def execute(
        result: OutputTensor[dtype=DType.float32, rank=2, ...],
        x: InputTensor[dtype=DType.float32, rank=2, ...],
        factors: InputTensor[dtype=DType.float32, rank=2, ...],
        first_column: InputTensor[dtype=DType.int32, rank=1, ...],
    ):
        var first = Int(first_column[0])
        var step = Int(factors.dim_size(1) > 1)
        for row in range(x.dim_size(0)):
            for i in range(x.dim_size(1)):
                result[row, i] = x[row, i] * factors[row, first + i * step]

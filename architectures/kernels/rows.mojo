"""Picks the rows that go through the output head."""

import extensibility
from extensibility import InputTensor, OutputTensor

from .common import copy, raw


@extensibility.register("pipelines_rows")
struct RowsOp:
    @staticmethod
    def execute(
        result: OutputTensor[dtype=DType.float32, rank=2, ...],
        x: InputTensor[dtype=DType.float32, rank=2, ...],
        rows: InputTensor[dtype=DType.int32, rank=1, ...],
    ):
        var size = x.dim_size(1)
        for i in range(rows.dim_size(0)):
            var source = raw[DType.float32](x.unsafe_ptr()).unsafe_offset(Int(rows[i]) * size)
            copy(raw[DType.float32](result.unsafe_ptr()).unsafe_offset(i * size), source, size)

"""Picks the rows that go on: through the output head, or through the layers that share keys."""

import extensibility

from .common import copy
from .tensors import IntVector, Matrix, OutMatrix, data


@extensibility.register("pipelines_rows")
struct RowsOp:
    @staticmethod
    def execute(result: OutMatrix, x: Matrix, rows: IntVector):
        var size = x.dim_size(1)
        for i in range(rows.dim_size(0)):
            var source = data(x).unsafe_offset(Int(rows[i]) * size)
            copy(data(result).unsafe_offset(i * size), source, size)

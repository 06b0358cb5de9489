"""Picks the rows that go on: through a model's last layers, or through its output head."""

import extensibility

from .common import FloatPtr, IntPtr, copy
from .tensors import Handle, IntVector, Matrix, OutMatrix, data
from .threads.pool import Ranges, ThreadPool
from .threads.sharing import NUMBER_WORK


@fieldwise_init
struct _Pick(Ranges):
    var result: FloatPtr
    var x: FloatPtr
    var rows: IntPtr
    var size: Int

    def run(self, first: Int, end: Int):
        for i in range(first, end):
            var source = self.x.unsafe_offset(Int(self.rows[unsafe_offset=i]) * self.size)
            copy(self.result.unsafe_offset(i * self.size), source, self.size)


@extensibility.register("pipelines_rows")
struct RowsOp:
    @staticmethod
    def execute(result: OutMatrix, x: Matrix, rows: IntVector, threads: Handle):
        var jobs = _Pick(data(result), data(x), data(rows), x.dim_size(1))
        ThreadPool(threads).run_ranges(jobs, rows.dim_size(0), jobs.size * NUMBER_WORK)

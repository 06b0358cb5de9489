"""What sampling and log-probabilities need from a row of logits: its normalizer and its best."""

import extensibility
from extensibility import OutputTensor
from std.math import log

from .arithmetic import exp_nonpositive
from .common import FloatPtr, Floats, IntPtr, LOWEST, W, load_up_to
from .tensors import Handle, Matrix, OutMatrix, data
from .threads.pool import Jobs, ThreadPool
from .threads.sharing import NUMBER_WORK


@no_inline
def _summarize(ids: IntPtr, best: FloatPtr, keep: Int, logits: FloatPtr, size: Int) -> Float32:
    """Lists the best logits, the lower id first among equals, and returns the log-sum-exp."""
    for rank in range(keep):
        ids[unsafe_offset=rank] = 0
        best[unsafe_offset=rank] = LOWEST
    var floor = LOWEST
    for start in range(0, size, W):
        if not load_up_to(logits.unsafe_offset(start), size - start).gt(floor).reduce_or():
            continue
        for id in range(start, min(start + W, size)):
            var value = logits[unsafe_offset=id]
            if not value > floor:
                continue
            var rank = keep - 1
            while rank > 0 and value > best[unsafe_offset=rank - 1]:
                ids[unsafe_offset=rank] = ids[unsafe_offset=rank - 1]
                best[unsafe_offset=rank] = best[unsafe_offset=rank - 1]
                rank -= 1
            ids[unsafe_offset=rank] = Int32(id)
            best[unsafe_offset=rank] = value
            floor = best[unsafe_offset=keep - 1]

    var top = best[unsafe_offset=0]
    var whole = size - size % W
    var totals = SIMD[DType.float64, W](0)
    for start in range(0, whole, W):
        totals += exp_nonpositive(logits.unsafe_load[width=W](start) - top).cast[DType.float64]()
    var total = totals.reduce_add()
    for id in range(whole, size):
        total += Float64(exp_nonpositive(Floats(logits[unsafe_offset=id] - top))[0])
    return Float32(Float64(top) + log(total))


@fieldwise_init
struct _Rows(Jobs):
    var normalizers: FloatPtr
    var top_ids: IntPtr
    var top_logits: FloatPtr
    var logits: FloatPtr
    var keep: Int
    var size: Int

    def job(self, index: Int):
        self.normalizers[unsafe_offset=index] = _summarize(
            self.top_ids.unsafe_offset(index * self.keep),
            self.top_logits.unsafe_offset(index * self.keep),
            self.keep,
            self.logits.unsafe_offset(index * self.size),
            self.size,
        )


@extensibility.register("pipelines_scores")
struct ScoresOp:
    @staticmethod
    def execute(
        normalizers: OutputTensor[dtype=DType.float32, rank=1, ...],
        top_ids: OutputTensor[dtype=DType.int32, rank=2, ...],
        top_logits: OutMatrix,
        logits: Matrix,
        threads: Handle,
    ):
        var jobs = _Rows(
            data(normalizers),
            data(top_ids),
            data(top_logits),
            data(logits),
            top_ids.dim_size(1),
            logits.dim_size(1),
        )
        var pool = ThreadPool(threads)
        pool.run(jobs, pool.sharing.assign(logits.dim_size(0), logits.dim_size(0) * jobs.size * NUMBER_WORK))

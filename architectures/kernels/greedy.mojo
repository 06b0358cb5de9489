"""The ops of the loop in which a graph feeds itself its best tokens."""

import extensibility
from extensibility import InputTensor, OutputTensor
from extensibility import _MutableInputTensor as MutableInputTensor
from std.math import isfinite

from .common import copy
from .tensors import Handle, IntMatrix, IntVector, Matrix, data
from .threads.pool import ThreadPool

comptime _FloatVector = InputTensor[dtype=DType.float32, rank=1, ...]
comptime _OutVector = OutputTensor[dtype=DType.int32, rank=1, ...]


@extensibility.register("pipelines_unset")
struct UnsetOp:
    """Memory as it happens to be, for what the loop's first pass replaces unread."""

    @staticmethod
    def execute(result: OutputTensor[...], threads: Handle):
        pass


@extensibility.register("pipelines_next_pass")
struct NextPassOp:
    """Counts a pass, and decides whether another follows. If so, the trail keeps what that one would replace.

    None follows if any row's best token is watched, or leads by less than the least margin, or is not finite.
    """

    @staticmethod
    def execute(
        passes: _OutVector,
        goes_on: OutputTensor[dtype=DType.bool, rank=1, ...],
        tokens: _OutVector,
        trail_tokens: MutableInputTensor[dtype=DType.int32, rank=2, ...],  # [passes, rows]
        trail_margins: MutableInputTensor[dtype=DType.float32, rank=2, ...],
        trail_hidden: MutableInputTensor[dtype=DType.float32, rank=3, ...],
        watched: IntVector,
        least_margin: _FloatVector,
        earlier_passes: IntVector,
        hidden: Matrix,
        normalizers: _FloatVector,
        top_ids: IntMatrix,
        top_logits: Matrix,
        threads: Handle,
    ):
        var step = Int(earlier_passes[0])
        passes[0] = Int32(step + 1)
        goes_on[0] = False
        if step == trail_tokens.dim_size(0):
            return
        for row in range(tokens.dim_size(0)):
            var margin = top_logits[row, 0] - top_logits[row, 1]
            if not isfinite(normalizers[row]) or margin < least_margin[0]:
                return
            for i in range(watched.dim_size(0)):
                if watched[i] == top_ids[row, 0]:
                    return
            tokens[row] = top_ids[row, 0]
            trail_tokens[step, row] = top_ids[row, 0]
            trail_margins[step, row] = margin
        copy(data(trail_hidden).unsafe_offset(step * hidden.size()), data(hidden), hidden.size())
        ThreadPool(threads).repeat_matrices()
        goes_on[0] = True

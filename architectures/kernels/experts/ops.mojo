"""A mixture of experts as two grouped matmuls, in which each chosen expert runs once for all its tokens."""

import extensibility
from extensibility import InputTensor, OutputTensor
from std.sys import size_of

from ..activations import IDENTITY, activation_named
from ..common import Scratch, raw
from ..matmul.cuts import ExpertSlices
from ..matmul.driver import Matmul
from ..matmul.epilogue import Epilogue
from ..norm import Norm, norm_named
from ..routing import Choice, ChoicePtr, Router
from ..threads.pool import Ranges, ThreadPool
from ..threads.sharing import NUMBER_WORK
from .fused import run_fused
from .spread import run_spread


@fieldwise_init
struct _Routing(Ranges):
    var router: Router
    var choices: ChoicePtr  # [tokens, chosen]

    def run(self, first: Int, end: Int):
        for token in range(first, end):
            self.router.choose(self.choices.unsafe_offset(token * self.router.chosen), token)


@no_inline
def _run_experts[
    up_type: StaticString, down_type: StaticString
](up: Matmul[up_type], down: Matmul[down_type], router: Router, threads: ThreadPool):
    """`up` and `down` are expert 0's, as if it took all the tokens."""
    var tokens = up.rows
    var memory = Scratch(2 * tokens * router.chosen * size_of[Choice]())
    var by_token = ChoicePtr(unsafe_from_address=Int(memory.start[DType.uint8]()))
    var by_expert = by_token.unsafe_offset(tokens * router.chosen)
    threads.run_ranges(_Routing(router, by_token), tokens, router.experts * router.chosen * NUMBER_WORK)
    var groups = router.sort(by_expert, by_token, tokens, up.ROWS, up.shape().block_rows() // up.ROWS)
    var cut = ExpertSlices.of(up.shape(), down.shape(), down.spans(), tokens, len(groups), threads.sharing)
    if cut.are_even:
        run_fused(up, down, groups, by_expert, router.chosen, cut, threads)
    else:
        run_spread(up, down, groups, by_expert, router.chosen, threads)
    _ = memory^


@extensibility.register("pipelines_experts")
struct ExpertsOp:
    """`scale * sum(weight * down(gated up(norm(x)))) + residual`. The experts' panels lie one expert after another."""

    @staticmethod
    def execute[
        up_type: StaticString,
        down_type: StaticString,
        inner: Int,
        chosen: Int,
        normalizes: Bool,
        has_factors: Bool,
        norm: StaticString,
        eps: Float32,
        biased: Bool,
        activation: StaticString,
        bound: Float32,
        scale: Float32,
        adds: Bool,
    ](
        result: OutputTensor[dtype=DType.float32, rank=2, ...],
        x: InputTensor[dtype=DType.float32, rank=2, ...],
        logits: InputTensor[dtype=DType.float32, rank=2, ...],
        up_weights: InputTensor[dtype=DType.uint8, rank=2, ...],
        down_weights: InputTensor[dtype=DType.uint8, rank=2, ...],
        norm_weights: InputTensor[dtype=DType.float32, rank=2, ...],
        up_bias: InputTensor[dtype=DType.float32, rank=2, ...],
        down_bias: InputTensor[dtype=DType.float32, rank=2, ...],
        factors: InputTensor[dtype=DType.float32, rank=2, ...],
        residual: InputTensor[dtype=DType.float32, rank=2, ...],
        threads: InputTensor[dtype=DType.int64, rank=1, ...],
    ):
        var experts = logits.dim_size(1)
        var last = Epilogue(
            result=raw[DType.float32](result.unsafe_ptr()),
            bias=raw[DType.float32](down_bias.unsafe_ptr()),
            residual=raw[DType.float32](residual.unsafe_ptr()),
            biased=biased,
            adds=adds,
            activation=IDENTITY,
            scale=scale,
            gated=False,
            outputs=result.dim_size(1),
            stride=result.dim_size(1),
            tokens=None,
            shrunk=None,
        )
        var first = last
        first.bias = raw[DType.float32](up_bias.unsafe_ptr())
        first.adds = False
        first.activation = activation_named[activation]()
        first.scale = bound
        first.gated = True
        first.outputs = inner
        var normalize = Norm(norm_named[norm](), raw[DType.float32](norm_weights.unsafe_ptr()), eps)
        var up = Matmul[up_type](
            raw[DType.float32](x.unsafe_ptr()),
            raw[DType.uint8](up_weights.unsafe_ptr()),
            normalize,
            first,
            x.dim_size(0),
            x.dim_size(1),
            up_weights.dim_size(0) // experts,
            up_weights.dim_size(1),
        )
        var down = Matmul[down_type](
            up.x,
            raw[DType.uint8](down_weights.unsafe_ptr()),
            normalize,
            last,
            up.rows,
            inner,
            down_weights.dim_size(0) // experts,
            down_weights.dim_size(1),
        )
        var weighting = Optional(raw[DType.float32](factors.unsafe_ptr())) if has_factors else None
        var router = Router(raw[DType.float32](logits.unsafe_ptr()), experts, chosen, normalizes, weighting)
        _run_experts(up, down, router, ThreadPool(threads))

"""A mixture of experts as two grouped matmuls, in which each chosen expert runs once for all its tokens."""

import extensibility
from std.sys import size_of

from ..activations import IDENTITY, activation_named
from ..common import Scratch
from ..matmul.cuts import ExpertSlices
from ..matmul.driver import Matmul
from ..matmul.epilogue import Epilogue
from ..norm import Norm, norm_named
from ..routing import Choice, ChoicePtr, Router
from ..tensors import Handle, Matrix, OutMatrix, PackedMatrix, data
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
        result: OutMatrix,
        x: Matrix,
        logits: Matrix,
        up_weights: PackedMatrix,
        down_weights: PackedMatrix,
        norm_weights: Matrix,
        up_bias: Matrix,
        down_bias: Matrix,
        factors: Matrix,
        residual: Matrix,
        threads: Handle,
    ):
        var experts = logits.dim_size(1)
        var last = Epilogue(
            result=data(result),
            bias=data(down_bias),
            residual=data(residual),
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
        first.bias = data(up_bias)
        first.adds = False
        first.activation = activation_named[activation]()
        first.scale = bound
        first.gated = True
        first.outputs = inner
        var normalize = Norm(norm_named[norm](), data(norm_weights), eps)
        var up = Matmul[up_type](
            data(x),
            data(up_weights),
            normalize,
            first,
            x.dim_size(0),
            x.dim_size(1),
            up_weights.dim_size(0) // experts,
            up_weights.dim_size(1),
        )
        var down = Matmul[down_type](
            up.x,
            data(down_weights),
            normalize,
            last,
            up.rows,
            inner,
            down_weights.dim_size(0) // experts,
            down_weights.dim_size(1),
        )
        var weighting = Optional(data(factors)) if has_factors else None
        var router = Router(data(logits), experts, chosen, normalizes, weighting)
        _run_experts(up, down, router, ThreadPool(threads))

"""The ops of a linear layer and of the output head. An op has no optional inputs: those that are not used hold anything.

The `handle` is `pipelines_with_adapters`'s, for the threads and the batch's adapters.
"""

import extensibility
from std.sys import size_of

from ..activations import activation_named
from ..common import FloatPtr, Scratch, copy, fill, raw
from ..norm import NO_NORM, Norm, norm_named
from ..tensors import Handle, IntMatrix, IntVector, Matrix, OutMatrix, PackedMatrix, data
from ..threads.pool import ThreadPool
from ..weights.panels import PANEL
from .adapters import Adapters, Shrunk, ShrunkPtr, shrink
from .chosen import multiply_chosen
from .driver import Matmul
from .epilogue import Epilogue
from .jobs import run_matmul


@no_inline
def _run_adapted[weight_type: StaticString](var matmul: Matmul[weight_type], adapters: Adapters, threads: ThreadPool):
    var rank = adapters.largest_rank()
    var scratch = Scratch(size_of[Shrunk]() + matmul.rows * rank * 4)
    if rank:
        var start = Int(scratch.start[DType.uint8]())
        var shrunk = ShrunkPtr(unsafe_from_address=start)
        shrunk.unsafe_write(Shrunk(adapters, FloatPtr(unsafe_from_address=start + size_of[Shrunk]()), rank))
        shrink(shrunk[], matmul.x, matmul.inputs, matmul.norm, threads)
        matmul.epilogue.shrunk = shrunk
    run_matmul(matmul, threads)
    _ = scratch^


@always_inline
def _matmul[
    weight_type: StaticString
](x: Matrix, weights: PackedMatrix, norm: Norm, epilogue: Epilogue) -> Matmul[weight_type]:
    return Matmul[weight_type](
        data(x),
        data(weights),
        norm,
        epilogue,
        x.dim_size(0),
        x.dim_size(1),
        weights.dim_size(0),
        weights.dim_size(1),
    )


@always_inline
def _multiply[weight_type: StaticString](matmul: Matmul[weight_type], handle: Handle):
    var adapters = Adapters(handle, matmul.weights)
    if adapters.count:
        _run_adapted(matmul, adapters, ThreadPool(handle))
    else:
        run_matmul(matmul, ThreadPool(handle))


@extensibility.register("pipelines_linear")
struct LinearOp:
    @staticmethod
    def execute[
        weight_type: StaticString,
        norm: StaticString,
        eps: Float32,
        biased: Bool,
        activation: StaticString,
        scale: Float32,
        gated: Bool,
        adds: Bool,
    ](
        result: OutMatrix,
        x: Matrix,
        weights: PackedMatrix,
        norm_weights: Matrix,
        bias: Matrix,
        residual: Matrix,
        handle: Handle,
    ):
        var epilogue = Epilogue(
            result=data(result),
            bias=data(bias),
            residual=data(residual),
            biased=biased,
            adds=adds,
            activation=activation_named[activation](),
            scale=scale,
            gated=gated,
            outputs=result.dim_size(1),
            stride=result.dim_size(1),
            tokens=None,
            shrunk=None,
        )
        var normalize = Norm(norm_named[norm](), data(norm_weights), eps)
        _multiply(_matmul[weight_type](x, weights, normalize, epilogue), handle)


@extensibility.register("pipelines_joined_linear")
struct JoinedLinearOp:
    """Two or three matrices of different types, whose outputs lie side by side. The third may have none."""

    @staticmethod
    def execute[
        type0: StaticString,
        type1: StaticString,
        type2: StaticString,
        outputs0: Int,
        outputs1: Int,
        outputs2: Int,
        norm: StaticString,
        eps: Float32,
        biased: Bool,
        activation: StaticString,
    ](
        result: OutMatrix,
        x: Matrix,
        weights0: PackedMatrix,
        weights1: PackedMatrix,
        weights2: PackedMatrix,
        bias0: Matrix,
        bias1: Matrix,
        bias2: Matrix,
        norm_weights: Matrix,
        handle: Handle,
    ):
        var normalize = Norm(norm_named[norm](), data(norm_weights), eps)
        var epilogue = Epilogue(
            result=data(result),
            bias=data(bias0),
            residual=data(result),
            biased=biased,
            adds=False,
            activation=activation_named[activation](),
            scale=1,
            gated=False,
            outputs=outputs0,
            stride=result.dim_size(1),
            tokens=None,
            shrunk=None,
        )
        _multiply(_matmul[type0](x, weights0, normalize, epilogue), handle)
        epilogue.move_on(outputs1, data(bias1))
        _multiply(_matmul[type1](x, weights1, normalize, epilogue), handle)
        comptime if outputs2:
            epilogue.move_on(outputs2, data(bias2))
            _multiply(_matmul[type2](x, weights2, normalize, epilogue), handle)


@always_inline
def _head[
    weight_type: StaticString, biased: Bool, activation: StaticString, scale: Float32
](logits: OutMatrix, hidden: Matrix, weights: PackedMatrix, bias: Matrix) -> Matmul[weight_type]:
    var epilogue = Epilogue(
        result=data(logits),
        bias=data(bias),
        residual=data(logits),
        biased=biased,
        adds=False,
        activation=activation_named[activation](),
        scale=scale,
        gated=False,
        outputs=logits.dim_size(1),
        stride=logits.dim_size(1),
        tokens=None,
        shrunk=None,
    )
    return _matmul[weight_type](hidden, weights, Norm(NO_NORM, data(bias), 0), epilogue)


@extensibility.register("pipelines_head")
struct HeadOp:
    """If any panels are listed, the logits of all others are minus infinity."""

    @staticmethod
    def execute[
        weight_type: StaticString, biased: Bool, activation: StaticString, scale: Float32
    ](logits: OutMatrix, hidden: Matrix, weights: PackedMatrix, bias: Matrix, panels: IntVector, handle: Handle):
        var matmul = _head[weight_type, biased, activation, scale](logits, hidden, weights, bias)
        if panels.dim_size(0):
            fill(data(logits), logits.size(), Float32.MIN)
            multiply_chosen(matmul, data(panels), panels.dim_size(0), ThreadPool(handle))
        else:
            _multiply(matmul, handle)


@extensibility.register("pipelines_rescore")
struct RescoreOp:
    """Corrects the logits of a coarse head with these weights, in the panels of each row's best few tokens."""

    comptime BEST = 6

    @staticmethod
    def execute[
        weight_type: StaticString, biased: Bool, activation: StaticString, scale: Float32
    ](
        logits: OutMatrix,
        hidden: Matrix,
        weights: PackedMatrix,
        bias: Matrix,
        coarse: Matrix,
        top_ids: IntMatrix,
        handle: Handle,
    ):
        copy(data(logits), data(coarse), logits.size())
        var panels = List[Int32]()
        for row in range(top_ids.dim_size(0)):
            for rank in range(Self.BEST):
                var panel = top_ids[row, rank] // PANEL
                if panel not in panels:
                    panels.append(panel)
        var matmul = _head[weight_type, biased, activation, scale](logits, hidden, weights, bias)
        multiply_chosen(matmul, raw[DType.int32](panels.unsafe_ptr()), len(panels), ThreadPool(handle))
        _ = panels^

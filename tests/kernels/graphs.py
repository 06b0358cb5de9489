"""Each kernel alone in a graph whose sizes are all symbolic. As a program, compiles them for a CPU target."""

import os
import sys

from max import driver, engine
from max.dtype import DType
from max.graph import DeviceRef, Graph, KernelLibrary, Module, TensorType, ops

from architectures.backends.backend import ADAPTERS
from architectures.backends.inputs import Input
from architectures.backends.threads import ADAPTED_HANDLE_WORDS, HANDLE_WORDS, THREAD_POOL
from architectures.graphs import KERNELS, add_join_graph, input_type
from architectures.weights.types import WEIGHT_TYPES

EPS = 1e-5
_PLAIN = {"norm": "none", "biased": False, "activation": "none", "scale": 1.0, "gated": False, "adds": False}
MATMULS = dict.fromkeys(WEIGHT_TYPES, _PLAIN) | {
    "float32": _PLAIN | {"norm": "layer", "biased": True, "activation": "gelu", "scale": 0.3, "adds": True},
    "bfloat16": _PLAIN | {"norm": "rms", "biased": True, "activation": "silu", "gated": True},
    "float16": _PLAIN | {"activation": "gelu_tanh", "adds": True},
    "q8_0": _PLAIN | {"biased": True, "activation": "relu", "gated": True},
}
JOINED = {"three": {"q5_0": 45, "float16": 7, "q8_0": 70}, "two": {"q5_0": 33, "q8_0": 1, "float16": 0}}
"""Each piece's type and outputs."""
_ROUTED = {"chosen": 3, "normalizes": True, "has_factors": False, "biased": False, "adds": True}
_ROUTED |= {"activation": "silu", "bound": 1.0, "scale": 0.5, "norm": "rms", "eps": EPS}
EXPERTS = {
    "k_types": _ROUTED | {"up_type": "q4_k", "down_type": "q6_k", "inner": 600, "normalizes": False},
    "int16": _ROUTED | {"up_type": "int16", "down_type": "int16", "inner": 330},
    "mixed": _ROUTED | {"up_type": "bfloat16", "down_type": "mxfp4", "inner": 75, "biased": True, "has_factors": True},
}
ATTENTIONS = {
    "causal": {"dim": 64, "causal": True, "window": 0, "rotates": True, "biased": False, "cap": 0.0},
    "window": {"dim": 22, "causal": True, "window": 37, "rotates": True, "biased": False, "cap": 1.5},
    "whole": {"dim": 80, "causal": False, "window": 0, "rotates": False, "biased": True, "cap": 0.0},
    "two_sided": {"dim": 512, "causal": False, "window": 70, "rotates": True, "biased": False, "cap": 0.0},
}
_SCAN = {"head_dim": 40, "key_heads": 2, "key_dim": 19, "tiled": False, "biased": True, "eps": EPS}
RECURRENT = dict.fromkeys(("convolution", "mamba2", "delta"), _SCAN)
CPU = DeviceRef.CPU()


def _matrix(name, dtype="float32"):
    return Input(dtype, (f"{name}_rows", f"{name}_columns"))


def _vector(name):
    return Input("int32", (name,))


_PAGED = [Input("uint8", ("pages", "layers", "heads", 2, "size"), mutable=True), _matrix("rows")]
_PAGED += [_vector("offsets"), _vector("lengths"), _matrix("table", "int32")]


def _add(module, kernels, name, kernel, inputs, parameters, *, stops_early=False):
    """The graph's first input only gives the result its shape."""
    adapters = [*ADAPTERS.values()] if kernel.endswith("linear") else []
    specs = [_matrix("like"), *inputs, *adapters, THREAD_POOL]
    with Graph(name, input_types=[input_type(s, CPU) for s in specs], module=module, kernel_library=kernels) as graph:
        like, *operands, memory = graph.inputs
        handle = TensorType(DType.int64, [HANDLE_WORDS], CPU)
        threads = ops.inplace_custom("pipelines_start_threads", CPU, [memory], [handle])[0]
        if adapters:
            *operands, runs, matrices = operands
            handle = TensorType(DType.int64, [ADAPTED_HANDLE_WORDS], CPU)
            threads = ops.custom("pipelines_with_adapters", CPU, [runs, matrices, threads], [handle])[0]
        if kernel == "store":
            ops.inplace_custom("pipelines_store", CPU, [*operands, threads, memory], parameters=parameters)
            results = [like]
        else:
            call = ops.inplace_custom if inputs[0].mutable else ops.custom
            types = [like.type]
            if kernel == "scores":
                rows = like.tensor.shape[:1]
                types = [TensorType(DType.float32, rows, CPU), TensorType(DType.int32, like.tensor.shape, CPU), *types]
            results = call(f"pipelines_{kernel}", CPU, [*operands, threads], types, parameters)
        ops.inplace_custom("pipelines_stop_threads", CPU, [memory, like if stops_early else results[-1]])
        graph.output(*results)
    return graph


def compile_all(target, path, *weight_types):
    driver.set_virtual_cpu_target("" if target == "host" else target)
    module, kernels = Module(), KernelLibrary()
    kernels.load_paths([KERNELS])
    add_join_graph(module, kernels)
    for name in weight_types or WEIGHT_TYPES:
        inputs = [_matrix("x"), _matrix("weights", "uint8"), *map(_matrix, ("norm", "bias", "residual"))]
        settings = {"weight_type": name, "eps": EPS, **MATMULS.get(name, _PLAIN)}
        _add(module, kernels, f"linear_{name}", "linear", inputs, settings)
        if name == "float16":
            _add(module, kernels, "stops_early", "linear", inputs, settings, stops_early=True)
        inputs = [_vector("ids"), _matrix("table", "uint8"), _matrix("media"), _matrix("base")]
        settings = {"weight_type": name, "shift": 2, "scale": 0.5, "has_media": True, "adds": True}
        _add(module, kernels, f"embedding_{name}", "embedding", inputs, settings)
    for name, pieces in JOINED.items():
        inputs = [_matrix("x"), *(_matrix(dtype, "uint8") for dtype in pieces)]
        inputs += map(_matrix, ("bias0", "bias1", "bias2", "norm"))
        settings = {"norm": "none", "eps": EPS, "biased": True, "activation": "relu"}
        for number, (dtype, outputs) in enumerate(pieces.items()):
            settings |= {f"type{number}": dtype, f"outputs{number}": outputs}
        _add(module, kernels, f"joined_{name}", "joined_linear", inputs, settings)
    for name, settings in EXPERTS.items():
        inputs = [_matrix("x"), _matrix("logits"), _matrix("up", "uint8"), _matrix("down", "uint8")]
        inputs += map(_matrix, ("norm", "up_bias", "down_bias", "factors", "residual"))
        _add(module, kernels, f"experts_{name}", "experts", inputs, settings)
    for name, settings in ATTENTIONS.items():
        inputs = [*_PAGED, *map(_matrix, ("rotation", "norm", "bias", "sinks")), _vector("layer")]
        settings = {"scale": 0.25, "stores": True, "norm": "none", "eps": EPS, "norms_values": False, **settings}
        settings |= {"has_sinks": False, "gated": False}
        _add(module, kernels, name, "attention", inputs, settings)
    _add(module, kernels, "store", "store", [*_PAGED, _vector("layer")], {"dim": 22})
    for rule, settings in RECURRENT.items():
        inputs = [Input("float32", ("slots", "layers", "size"), mutable=True), _matrix("rows")]
        inputs += map(_vector, ("offsets", "table", "saves"))
        inputs += [*map(_matrix, ("filters", "bias", "dynamics", "norm")), _vector("layer")]
        _add(module, kernels, rule, "recurrent", inputs, {"rule": rule, **settings})
    inputs = [*map(_matrix, ("x", "weights", "residual", "factor"))]
    _add(module, kernels, "norm", "norm", inputs, {"kind": "rms", "eps": EPS, "adds": True})
    _add(module, kernels, "multiply", "multiply", [_matrix("x"), _matrix("factors"), _vector("column")], {})
    graph = _add(module, kernels, "scores", "scores", [_matrix("logits")], {})
    engine.InferenceSession(devices=[driver.CPU()]).compile(graph).export_mef(path)


if __name__ == "__main__":
    compile_all(*sys.argv[1:])
    os._exit(0)

"""Turns a plan into one MAX module, so that all of a model's graphs compile together."""

from functools import partial
from pathlib import Path

from max.dtype import DType
from max.graph import BufferType, DeviceRef, Graph, KernelLibrary, Module, TensorType, ops

from architectures.backends.backend import CPU
from architectures.backends.cpu import CpuNet
from architectures.backends.inputs import Input
from architectures.backends.portable import PortableNet
from architectures.backends.threads import JOIN_THREADS, THREAD_POOL
from architectures.plan import GraphPlan

KERNELS = Path(__file__).parent / "kernels"


def build_module(plan: GraphPlan) -> Graph:
    """Returns one of the graphs: compiling it compiles its whole module, with the kernels that it has loaded."""
    net_type = CpuNet if plan.backend == CPU else PortableNet
    device = DeviceRef.GPU() if plan.device == "gpu" else DeviceRef.CPU()
    module, kernels = Module(), KernelLibrary()
    kernels.load_paths([KERNELS])
    if plan.backend == CPU:
        add_join_graph(module, kernels)
    for name in plan.graphs:
        inputs = plan.inputs(name)
        types = [input_type(each, device) for each in inputs.values()]
        with Graph(name, input_types=types, module=module, kernel_library=kernels) as graph:
            net = net_type(plan.body, dict(zip(inputs, graph.inputs, strict=True)), device)
            if name == "head":
                results = net.head(net.inputs["hidden"].tensor)
            else:
                forward = partial(getattr(plan.architecture, name), c=plan.config)
                results = net.run(forward, plan.architecture.hand_on)
            graph.output(*net.outputs(results))
    return graph


def add_join_graph(module: Module, kernels: KernelLibrary) -> None:
    cpu = DeviceRef.CPU()
    types = [input_type(THREAD_POOL, cpu)]
    with Graph(JOIN_THREADS, input_types=types, module=module, kernel_library=kernels) as graph:
        count = TensorType(DType.int64, [1], cpu)
        graph.output(*ops.inplace_custom("pipelines_join_threads", cpu, graph.inputs, [count]))


def input_type(spec: Input, device: DeviceRef) -> TensorType | BufferType:
    return (BufferType if spec.mutable else TensorType)(getattr(DType, spec.dtype), spec.shape, device)

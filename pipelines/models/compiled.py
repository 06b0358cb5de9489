"""A bundle's MEF (MAX's file of compiled graphs), bound to weights and ready to execute."""

import functools
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from max import driver, engine
from max.driver import Buffer

from architectures.weights.positions import LONG_ROPE
from architectures.weights.specs import HOST_PREFIX, matrix_numbers
from pipelines.bundle.manifest import MEF
from pipelines.bundle.resolve import Bundle
from pipelines.cores import pin_threads
from pipelines.machine import relaxed_timers
from pipelines.models.captured import CapturedGraph
from pipelines.models.forks import note_threads_started
from pipelines.models.helpers import Helpers

_POOL_THREAD = "\N{FIRE} Thread"
"""How MAX names the threads of its pool."""


class CompiledGraphs:
    """Not for two threads at once: the kernels' threads meet in memory that this object owns."""

    def __init__(self, bundle: Bundle, gpu: int | None, threads: int, *, long_context: bool) -> None:
        note_threads_started(self)
        self._long_context = long_context
        self._plan = bundle.plan
        self._on_gpu = gpu is not None
        self._device = driver.CPU() if gpu is None else driver.Accelerator(gpu)
        self._compiled = engine.read(bundle.graphs.path / MEF)
        self._session = engine.InferenceSession(devices=[self._device])
        self._input_names = {graph: tuple(self._plan.inputs(graph)) for graph in self._plan.graphs}
        self._threads = threads
        if self._plan.strategy.uses_kernels:
            # With no core to spare, one that slept while Python ran would wake on another's core and wait there.
            pin_threads(_POOL_THREAD, threads)
        self._has_run = False
        self.bind(bundle.weights.map_weights())

    def bind(self, weights: Mapping[str, np.ndarray]) -> None:
        """Takes each tensor's bytes, in its stored shape. MAX reads them in place."""
        registry = {}
        for name, info in self._plan.tensors.items():
            assert weights[name].shape == info.stored_shape
            if name.startswith(HOST_PREFIX):
                continue
            registry[name] = weights[name].view(np.float32) if info.layout == "plain" else weights[name]
        if self._long_context:
            registry["rope"] = weights[LONG_ROPE].view(np.float32)
        self._models = self._session.init_all(self._compiled, weights_registry=registry)
        self._registry = registry
        addresses = [registry[name].ctypes.data for name in matrix_numbers(self._plan.tensors)]
        self._own_inputs = {"matrices": Buffer.from_dlpack(np.array(addresses, np.int64))}
        if self._plan.strategy.uses_kernels:
            self._helpers = Helpers(self._models, self._threads)
            self._own_inputs["threads"] = self._helpers.memory
        self._captures: WeakKeyDictionary[object, CapturedGraph] = WeakKeyDictionary()
        self.weights = weights

    def prepare(self, graph: str, inputs: Mapping[str, Any]) -> Callable[[], list[Buffer]]:
        """A function that executes the graph. On the CPU, it reads the arrays as they are at each call."""
        names = self._input_names[graph]
        own = self._own_inputs
        buffers = [own[name] if name in own else self._buffer(inputs[name]) for name in names]
        if self._plan.strategy.uses_kernels:
            return functools.partial(self._helpers.execute, self._models[graph], *buffers)
        return functools.partial(self._models[graph].execute, *buffers)

    def run(self, graph: str, inputs: Mapping[str, Any]) -> list[Buffer]:
        execute = self.prepare(graph, inputs)
        if self._has_run:
            return execute()
        # The first execution starts MAX's log thread, which polls every 100 µs for good, interrupting the kernels.
        with relaxed_timers(0.5):
            results = execute()
        self._has_run = True
        return results

    def replay(self, owner: object, graph: str, inputs: Mapping[str, Any]) -> list[Buffer]:
        """As `run`, on a GPU, for an owner whose inputs keep their sizes. Its next call overwrites the results."""
        values = [inputs[name] for name in self._input_names[graph]]
        if owner not in self._captures:
            self._captures[owner] = CapturedGraph(self._models[graph], values, self._device)
        return self._captures[owner].replay(values)

    def _buffer(self, value: np.ndarray | Buffer) -> Buffer:
        if isinstance(value, Buffer):
            return value
        buffer = Buffer.from_dlpack(value)
        return buffer.to(self._device) if self._on_gpu else buffer

"""Runs graphs that are built on the CPU's kernels."""

import functools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from max import driver
from max.driver import Buffer
from max.engine import Model

from architectures.backends.threads import GRAIN, JOIN_THREADS, thread_memory
from architectures.weights.specs import matrix_numbers
from pipelines.bundle.resolve import Bundle
from pipelines.models.batcher import NO_ADAPTERS, ModelInputs
from pipelines.models.compiled import Accept, CompiledGraphs, GreedyRun, ModelOutputs
from pipelines.models.logprobs import HeadOutputs
from pipelines.system.cores import pin_threads

_POOL_THREAD = "\N{FIRE} Thread"
"""How MAX names the threads of its pool."""


class CpuGraphs(CompiledGraphs):
    def __init__(self, bundle: Bundle, threads: int, *, long_context: bool) -> None:
        self._threads = threads
        super().__init__(bundle, driver.CPU(), long_context=long_context)
        # With no core to spare, a thread that slept while Python ran would wake on another's core and wait there.
        pin_threads(_POOL_THREAD, threads)

    def bind(self, weights: Mapping[str, np.ndarray]) -> None:
        super().bind(weights)
        self._helpers = Helpers(self._models, self._threads)
        addresses = [self._registry[name].ctypes.data for name in matrix_numbers(self._plan.tensors)]
        self._own_inputs = {
            "matrices": Buffer.from_dlpack(np.array(addresses, np.int64)),
            "threads": self._helpers.memory,
        }

    def forward(self, inputs: ModelInputs, head_rows: Sequence[int] = ()) -> ModelOutputs:
        """The graph ends with the output head, which saves a second execution for each token."""
        arrays = inputs.arrays | {"head_rows": np.array(head_rows, np.int32)}
        with self._timers():
            hidden, *head = self.prepare(inputs.graph, arrays)()
        return ModelOutputs(hidden.to_numpy(), _head_outputs(head) if head_rows else None)

    def head(self, hidden: np.ndarray) -> HeadOutputs:
        with self._timers():
            return _head_outputs(self.prepare("head", {"hidden": hidden, "adapters": NO_ADAPTERS})())

    def run_greedily(self, inputs: ModelInputs, steps: int, accept: Accept, deadline: float) -> GreedyRun:
        """Each pass pushes Python out of the processor's caches, so the inputs are bound once and advanced in place."""
        rows = np.arange(len(inputs.sequences), dtype=np.int32)
        execute = self.prepare(inputs.graph, inputs.arrays | {"head_rows": rows})
        states: list[Buffer] = []
        chosen: list[list[int]] = []
        while True:
            hidden, *head = execute()
            states.append(hidden)
            _, normalizers, top_ids, _ = head
            best = top_ids.to_numpy()[:, 0].tolist()
            is_over = len(states) == steps or time.perf_counter() > deadline
            if is_over or not math.isfinite(sum(normalizers.to_numpy().tolist())) or not accept(best):
                return GreedyRun(chosen, states, _head_outputs(head))
            chosen.append(best)
            inputs.advance(best)

    def prepare(self, graph: str, arrays: Mapping[str, Any]) -> Callable[[], list[Buffer]]:
        """A function that executes the graph on the arrays as they are at each call."""
        if self._plan.skips_rows and graph != "head" and "needed_rows" not in arrays:
            arrays = {**arrays, **_all_rows(arrays)}
        own = self._own_inputs
        values = [own[name] if name in own else arrays[name] for name in self._input_names[graph]]
        buffers = [each if isinstance(each, Buffer) else Buffer.from_dlpack(each) for each in values]
        return functools.partial(self._helpers.execute, self._models[graph], *buffers)


def _all_rows(arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The very same arrays, which `ModelInputs.advance` changes in place."""
    same = {f"needed.{name}": arrays[name] for name in ("positions", "row_offsets", "adapters")}
    return same | {"needed_rows": np.arange(len(arrays["tokens"]), dtype=np.int32)}


def _head_outputs(results: Sequence[Buffer]) -> HeadOutputs:
    return HeadOutputs(*(result.to_numpy() for result in results))


class Helpers:
    """A graph ends without waiting for its helper threads, so their code and memory must outlive it.

    When this is dropped, or the process exits, it waits.
    """

    def __init__(self, graphs: Mapping[str, Model], threads: int, grain: int = GRAIN) -> None:
        self.memory = Buffer.from_dlpack(thread_memory(threads, grain))
        """The graphs' input."""
        self._graphs = graphs
        self._in_use = threading.Lock()
        weakref.finalize(self, _join, graphs, self.memory, self._in_use, os.getpid())

    def execute(self, graph: Model, *inputs: Buffer) -> list[Buffer]:
        try:
            with self._in_use:
                return graph.execute(*inputs)
        finally:
            if not threading.main_thread().is_alive():  # The process is exiting, and finalizers may have run already.
                self.join()

    def join(self) -> int:
        """Waits for them now. Returns how many threads the last graph could use, which MAX's pool may limit."""
        return _join(self._graphs, self.memory, self._in_use, os.getpid())


def _join(graphs: Mapping[str, Model], memory: Buffer, in_use: "threading.Lock", process: int) -> int:
    if os.getpid() != process:  # A forked child has no threads to wait for.
        return 0
    with in_use:  # At an exit, a server's thread may still be running a graph.
        (threads,) = graphs[JOIN_THREADS].execute(memory)
    return int(threads.to_numpy()[0])

"""Runs graphs that are built on the CPU's kernels."""

import functools
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from max import driver
from max.driver import Buffer
from max.engine import Model

from architectures.backends.threads import GRAIN, JOIN_THREADS, thread_memory
from architectures.weights.specs import matrix_numbers
from pipelines.bundle.resolve import Bundle
from pipelines.models.batcher import NO_ADAPTERS, ModelInputs
from pipelines.models.compiled import NO_WEIGHTS, CompiledGraphs, Greedy, GreedyRun, ModelOutputs, Weights
from pipelines.models.logprobs import HeadOutputs
from pipelines.system.cores import pin_threads

_POOL_THREAD = "\N{FIRE} Thread"
"""How MAX names the threads of its pool."""


class CpuGraphs(CompiledGraphs):
    def __init__(self, bundle: Bundle, threads: int, *, long_context: bool, model: Weights = NO_WEIGHTS) -> None:
        self._threads = threads
        self._buffers: dict[str, tuple[np.ndarray, Buffer]] = {}
        """The last array of each input. Most are given again, and wrapping one takes as long as a small op."""
        self._loop_inputs = functools.lru_cache(8)(functools.partial(_loop_inputs, bundle.plan.config.states_size))
        super().__init__(bundle, driver.CPU(), long_context=long_context, model=model)
        # With no core to spare, a thread that slept while Python ran would wake on another's core and wait there.
        pin_threads(_POOL_THREAD, threads)

    def bind(self, weights: Weights) -> None:
        super().bind(weights)
        self._helpers = Helpers(self._models, self._threads)
        addresses = [self._registry[name].ctypes.data for name in matrix_numbers(self._plan.tensors)]
        self._own_inputs = {
            "matrices": Buffer.from_dlpack(np.array(addresses, np.int64)),
            "threads": self._helpers.memory,
        }

    def forward(self, inputs: ModelInputs, head_rows: Sequence[int] = ()) -> ModelOutputs:
        """The graph ends with the output head, which saves a second execution for each token."""
        if inputs.graph == "encode":
            (hidden,) = self._execute("encode", inputs.arrays)
            return ModelOutputs(hidden)
        arrays = self._loop_inputs(0, Greedy()) | inputs.arrays | {"head_rows": np.array(head_rows, np.int32)}
        _, hidden, *head = self._execute("decode", arrays)
        return ModelOutputs(hidden, HeadOutputs(*head) if head_rows else None)

    def head(self, hidden: np.ndarray) -> HeadOutputs:
        return HeadOutputs(*self._execute("head", {"hidden": hidden, "adapters": NO_ADAPTERS}))

    def run_greedily(self, inputs: ModelInputs, greedy: Greedy) -> GreedyRun:
        """All in one execution: between two, Python and MAX take a tenth of a small model's pass."""
        loop = self._loop_inputs(len(inputs.sequences), greedy)
        (passes,), hidden, *head = self._execute("decode", loop | inputs.arrays)
        if passes == 1:
            return GreedyRun.of_one_pass(hidden, HeadOutputs(*head))
        tokens, margins, earlier = (loop[f"trail.{name}"][: passes - 1] for name in ("tokens", "margins", "hidden"))
        return GreedyRun(tokens.copy(), margins.copy(), np.concatenate([earlier, hidden[None]]), HeadOutputs(*head))

    def _execute(self, graph: str, arrays: Mapping[str, Any]) -> list[np.ndarray]:
        if "needed_rows" in self._input_names[graph] and "needed_rows" not in arrays:
            arrays = {**arrays, **_all_rows(arrays)}
        own = self._own_inputs
        buffers = [own[name] if name in own else self._buffer(name, arrays[name]) for name in self._input_names[graph]]
        with self._timers():
            return [result.to_numpy() for result in self._helpers.execute(self._models[graph], *buffers)]

    def _buffer(self, name: str, value: np.ndarray | Buffer) -> Buffer:
        if isinstance(value, Buffer):
            return value
        if name not in self._buffers or self._buffers[name][0] is not value:
            self._buffers[name] = value, Buffer.from_dlpack(value)
        return self._buffers[name][1]


def _loop_inputs(width: int, rows: int, greedy: Greedy) -> dict[str, np.ndarray]:
    """With the whole head for each row."""
    trail = greedy.passes - 1, rows
    return {
        "head_rows": np.arange(rows, dtype=np.int32),
        "head_panels": np.zeros(0, np.int32),
        "trail.tokens": np.empty(trail, np.int32),
        "trail.margins": np.empty(trail, np.float32),
        "trail.hidden": np.empty((*trail, width), np.float32),
        "watched": np.fromiter(greedy.watched, np.int32),
        "least_margin": np.array([greedy.least_margin], np.float32),
    }


def _all_rows(arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    same = {f"needed.{name}": arrays[name] for name in ("positions", "row_offsets", "adapters")}
    return same | {"needed_rows": np.arange(len(arrays["tokens"]), dtype=np.int32)}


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

"""A bundle's MEF, bound to weights and ready to execute."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from max import driver, engine
from max.driver import Buffer

from architectures.plan import CREW_WORDS
from architectures.weights.specs import HOST_PREFIX
from pipelines.bundle.manifest import MEF
from pipelines.bundle.resolve import Bundle
from pipelines.errors import PipelinesError
from pipelines.machine import pin_threads, relaxed_timers, skip_native_exit_handlers, usable_cores
from pipelines.options import LoadOptions

_log = logging.getLogger("pipelines")
_POOL_THREAD = "\N{FIRE} Thread"
"""How MAX names the threads of its pool."""
_pool_process: int | None = None
"""The process in which MAX has started its threads."""


def check_not_forked() -> None:
    """A child inherits MAX's pool without its threads, and locks without their owners; it would wait for good."""
    if _pool_process not in (None, os.getpid()):
        raise PipelinesError(
            "this process was forked after a model was loaded, and MAX's threads do not survive a fork; "
            'start processes with spawn, as multiprocessing.get_context("spawn") does, or load only after the fork'
        )


class CompiledGraphs:
    """Not for two threads at once: the kernels' threads meet in memory that this object owns."""

    def __init__(self, bundle: Bundle, options: LoadOptions) -> None:
        global _pool_process
        if _pool_process is None:
            _pool_process = os.getpid()
            # At its exit, a forked child would wait in MAX for threads that it does not have.
            os.register_at_fork(after_in_child=skip_native_exit_handlers)
        self._plan = bundle.plan
        self._on_gpu = options.gpu is not None
        self._device = driver.CPU() if options.gpu is None else driver.Accelerator(options.gpu)
        self._compiled = engine.read(bundle.graphs.path / MEF)
        self._session = engine.InferenceSession(devices=[self._device])
        self._input_names = {graph: tuple(self._plan.inputs(graph)) for graph in self._plan.graphs}
        cores = usable_cores()
        if options.threads and options.threads > cores:
            _log.warning("Using %d threads, not %d: this process may use no more cores.", cores, options.threads)
        threads = min(options.threads or cores, cores)
        self._crew = Buffer.from_dlpack(np.full(CREW_WORDS, threads, np.int64))
        if self._plan.strategy == "continuous":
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
            if info.layout == "plain":
                registry[name] = weights[name].view(np.float32)
            elif self._plan.strategy == "continuous":
                registry[name] = weights[name]
            else:
                from architectures.weights.encodings import widen

                registry[name] = widen(weights[name], info)
        self._models = self._session.init_all(self._compiled, weights_registry=registry)
        self._registry = registry
        self.weights = weights

    def run(self, graph: str, inputs: Mapping[str, Any]) -> list[Buffer]:
        buffers = [self._crew if name == "crew" else self._buffer(inputs[name]) for name in self._input_names[graph]]
        if self._has_run:
            return self._models[graph].execute(*buffers)
        # The first execution starts MAX's log thread, which polls every 100 µs for good, interrupting the kernels.
        with relaxed_timers(0.5):
            results = self._models[graph].execute(*buffers)
        self._has_run = True
        return results

    def _buffer(self, value: np.ndarray | Buffer) -> Buffer:
        if isinstance(value, Buffer):
            return value
        buffer = Buffer.from_dlpack(value)
        return buffer.to(self._device) if self._on_gpu else buffer

"""A graph that fails leaves its helper threads behind, so their code and memory must outlive it."""

import os
import weakref
from collections.abc import Mapping

from max.driver import Buffer
from max.engine import Model

from architectures.strategies.paged.threads import GRAIN, JOIN_THREADS, thread_memory


class Helpers:
    """The threads of a module's graphs. When it is dropped, it waits for them, and only then lets the graphs go."""

    def __init__(self, graphs: Mapping[str, Model], threads: int, grain: int = GRAIN) -> None:
        self.memory = Buffer.from_dlpack(thread_memory(threads, grain))
        """The graphs' input."""
        self._graphs = graphs
        finalizer = weakref.finalize(self, _join, graphs, self.memory, os.getpid())
        finalizer.atexit = False  # A server's thread may still be running a graph.

    def join(self) -> int:
        """Waits for them now. Returns how many threads the last graph could use, which MAX's pool may limit."""
        return _join(self._graphs, self.memory, os.getpid())


def _join(graphs: Mapping[str, Model], memory: Buffer, process: int) -> int:
    if os.getpid() != process:  # A forked child has no threads to wait for.
        return 0
    (threads,) = graphs[JOIN_THREADS].execute(memory)
    return int(threads.to_numpy()[0])

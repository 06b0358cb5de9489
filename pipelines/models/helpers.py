"""A graph ends without waiting for its helper threads, so their code and memory must outlive it."""

import os
import threading
import weakref
from collections.abc import Mapping

from max.driver import Buffer
from max.engine import Model

from architectures.strategies.paged.threads import GRAIN, JOIN_THREADS, thread_memory


class Helpers:
    """The threads of a module's graphs. When it is dropped, or the process exits, it waits for them."""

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

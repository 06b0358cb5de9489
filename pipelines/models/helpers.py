"""A graph ends without waiting for its helper threads, so their code and memory must outlive it.

They are waited for when their graphs are dropped, at the process's exit, which unloads their code, and before a fork,
whose child would wait for them for good.
"""

import os
import threading
import weakref
from collections.abc import Mapping

from max.driver import Buffer
from max.engine import Model

from architectures.strategies.paged.threads import GRAIN, JOIN_THREADS, thread_memory


class _Pool:
    """What waiting takes. It is apart from `Helpers`, so that a finalizer can hold it."""

    def __init__(self, graphs: Mapping[str, Model], memory: Buffer) -> None:
        self.in_use = threading.Lock()
        self._graphs = graphs
        self._memory = memory
        self._process = os.getpid()

    def join(self) -> int:
        """Does nothing in a forked child, which has no helpers, or while some thread is running a graph."""
        if os.getpid() != self._process or not self.in_use.acquire(blocking=False):
            return 0
        try:
            (threads,) = self._graphs[JOIN_THREADS].execute(self._memory)
            return int(threads.to_numpy()[0])
        finally:
            self.in_use.release()


_pools: weakref.WeakValueDictionary[int, _Pool] = weakref.WeakValueDictionary()


def _join_all() -> None:
    for reference in _pools.valuerefs():  # A copy, since another thread may be loading a model.
        if pool := reference():
            pool.join()


os.register_at_fork(before=_join_all)


class Helpers:
    """The threads of a module's graphs. When it is dropped, it waits for them, and only then lets the graphs go."""

    def __init__(self, graphs: Mapping[str, Model], threads: int, grain: int = GRAIN) -> None:
        self.memory = Buffer.from_dlpack(thread_memory(threads, grain))
        """The graphs' input."""
        self._pool = _pools[id(self)] = _Pool(graphs, self.memory)
        self._last_join = weakref.finalize(self, self._pool.join)

    def execute(self, graph: Model, *inputs: Buffer) -> list[Buffer]:
        with self._pool.in_use:
            results = graph.execute(*inputs)
        if not self._last_join.alive:  # The process is exiting, and nothing else will wait.
            self.join()
        return results

    def join(self) -> int:
        """Waits for them now. Returns how many threads the last graph could use, which MAX's pool may limit."""
        return self._pool.join()

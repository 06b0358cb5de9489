"""A graph that a GPU has recorded once, and replays without the host launching each of its kernels."""

import itertools
import weakref
from collections.abc import Sequence

import numpy as np
from max.driver import Buffer, Device
from max.engine import Model

_keys = itertools.count()


class CapturedGraph:
    """A replay uses the memory that the capture did. So buffers must be the same each time; arrays are copied."""

    def __init__(self, graph: Model, inputs: Sequence[np.ndarray | Buffer], device: Device) -> None:
        self._graph = graph
        self._device = device
        self._key = next(_keys)
        self._inputs = [each if isinstance(each, Buffer) else Buffer.from_dlpack(each).copy(device) for each in inputs]
        device.synchronize()
        graph.execute(*self._inputs)  # Loads the kernels, which cannot be done during a capture.
        self._results = graph.capture(self._key, *self._inputs)
        weakref.finalize(self, graph.release_captured_graph, self._key).atexit = False

    def replay(self, inputs: Sequence[np.ndarray | Buffer]) -> list[Buffer]:
        for target, value in zip(self._inputs, inputs, strict=True):
            if not isinstance(value, Buffer):
                target.inplace_copy_from(Buffer.from_dlpack(value))
        self._device.synchronize()  # Copies are only queued, and their arrays are the caller's.
        self._graph.replay(self._key, *self._inputs)
        return self._results

"""Runs graphs that are built on the portable kernels, on a GPU or on the CPU."""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from max import driver
from max.driver import Buffer
from max.engine import Model

from kvcache.params import pages_for
from pipelines.bundle.resolve import Bundle
from pipelines.models.batcher import ModelInputs
from pipelines.models.compiled import Bucket, CompiledGraphs, Greedy, GreedyRun, ModelOutputs
from pipelines.models.logprobs import HeadOutputs

_ROWS_AND_PARTS = 32
"""With fewer rows than this, sums are made in parts, so that a GPU still has enough to do at once."""
_keys = itertools.count()


class PortableGraphs(CompiledGraphs):
    def __init__(self, bundle: Bundle, device: driver.Device, row_multiple: int, *, long_context: bool) -> None:
        super().__init__(bundle, device, long_context=long_context)
        self._row_multiple = row_multiple
        self.captures = not device.is_host

    def bind(self, weights: Mapping[str, np.ndarray]) -> None:
        super().bind(weights)
        self._captured = weakref.WeakKeyDictionary[Bucket, CapturedGraph]()

    def forward(self, inputs: ModelInputs, head_rows: Sequence[int] = ()) -> ModelOutputs:
        arrays, rows = inputs.arrays, int(inputs.row_offsets[-1])
        if rows > len(inputs.sequences):  # Padding single tokens would only multiply their work.
            arrays = _with_rows(arrays, rows + -rows % self._row_multiple)
        (states,) = self._run(inputs.graph, _sizes(arrays) | arrays)
        hidden = states.to_numpy()[:rows]
        return ModelOutputs(hidden, self.head(hidden[np.array(head_rows)]) if head_rows else None)

    def head(self, hidden: np.ndarray) -> HeadOutputs:
        logits, _, _ = self._run("head", {"hidden": hidden, "parts": _parts(len(hidden))})
        return HeadOutputs.from_logits(logits.to_numpy())

    def run_greedily(self, inputs: ModelInputs, greedy: Greedy) -> GreedyRun:
        """The best tokens stay on the device, and nothing comes to the host until all passes are queued."""
        arrays, parts = inputs.arrays, _parts(len(inputs.sequences))
        states, heads = [], []
        while True:
            states += self._run(inputs.graph, _sizes(arrays) | arrays)
            heads.append(self._run("head", {"hidden": states[-1], "parts": parts}))
            if len(states) == greedy.passes:
                break
            _, best, _ = heads[-1]
            arrays = arrays | {"tokens": best, "positions": arrays["positions"] + 1, "lengths": arrays["lengths"] + 1}
        chosen: list[list[int]] = []
        for _, best, means in heads[:-1]:
            ids = best.to_numpy().tolist()
            if not np.isfinite(means.to_numpy()).all() or not greedy.watched.isdisjoint(ids):
                break
            chosen.append(ids)
        logits, _, _ = heads[len(chosen)]
        tokens = np.array(chosen, np.int32).reshape(-1, len(inputs.sequences))
        hidden = np.stack([each.to_numpy() for each in states[: len(chosen) + 1]])
        return GreedyRun(tokens, np.zeros(tokens.shape), hidden, HeadOutputs.from_logits(logits.to_numpy()))

    def encode(self, inputs: ModelInputs, bucket: Bucket) -> np.ndarray:
        if not (self.captures and bucket.shape):
            return super().encode(inputs, bucket)
        arrays = _filling(inputs.arrays, *bucket.shape)
        values = [arrays[name] for name in self._input_names[inputs.graph]]
        if bucket not in self._captured:
            self._captured[bucket] = CapturedGraph(self._models[inputs.graph], values, self._device)
        (hidden,) = self._captured[bucket].replay(values)
        return hidden.to_numpy()[: inputs.row_offsets[-1]]

    def _run(self, graph: str, arrays: Mapping[str, Any]) -> list[Buffer]:
        values = [arrays[name] for name in self._input_names[graph]]
        buffers = [each if isinstance(each, Buffer) else Buffer.from_dlpack(each).to(self._device) for each in values]
        with self._timers():
            return self._models[graph].execute(*buffers)


def _parts(rows: int) -> np.ndarray:
    return np.zeros(max(_ROWS_AND_PARTS // rows, 1), np.int32)


def _sizes(arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The backend's own inputs."""
    sizes = {"parts": _parts(arrays["tokens"].shape[0]), "keys": np.zeros(arrays["lengths"].max(), np.int32)}
    if "source_lengths" in arrays:
        sizes["source_keys"] = np.zeros(arrays["source_lengths"].max(), np.int32)
    return sizes


def _with_rows(arrays: dict[str, Any], rows: int) -> dict[str, Any]:
    """The added rows belong to no sequence."""
    names = [name for name in ("tokens", "positions", "segments") if name in arrays]
    return arrays | {name: _padded(arrays[name], *arrays[name].shape[:-1], rows) for name in names}


def _filling(arrays: dict[str, Any], sequences: int, length: int) -> dict[str, Any]:
    """In the sizes of the largest batch of this shape. The added sequences have no rows."""
    arrays = _with_rows(arrays, sequences * length)
    tables = {name: _padded(arrays[name], sequences, pages_for(length)) for name in arrays if name.startswith("table.")}
    offsets = arrays["row_offsets"]
    return {
        **arrays,
        **tables,
        "row_offsets": np.pad(offsets, (0, sequences + 1 - len(offsets)), "edge"),
        "lengths": _padded(arrays["lengths"], sequences),
        "parts": _parts(sequences * length),
        "keys": np.zeros(length, np.int32),
    }


def _padded(array: np.ndarray, *shape: int) -> np.ndarray:
    return np.pad(array, [(0, size - filled) for size, filled in zip(shape, array.shape, strict=True)])


class CapturedGraph:
    """A graph that a GPU has recorded once, and replays without the host launching each of its kernels.

    A replay uses the memory that the capture did. So buffers must be the same each time; arrays are copied.
    """

    def __init__(self, graph: Model, inputs: Sequence[np.ndarray | Buffer], device: driver.Device) -> None:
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

"""Keys and values in contiguous, padded tensors: one for each group of layers and each batch.

The graph takes the tensors and returns longer ones, which stay on the device and are fed back for as long as
the batch keeps its members. When they change, their rows are laid out anew on the host. Pages only count
what each sequence holds against the cache's size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from architectures.strategies.base import DeviceTensor
from kvcache.manager import CachedSequence, KVCacheManager
from kvcache.params import NO_LAYERS, Capacity, KVCacheParams, PageSpec, SlotSpec

_SPARE_COLUMNS = 64
"""Padding that a tensor may gather before it is laid out anew."""


def tensor_shape(group: PageSpec | SlotSpec, batch: int | str, columns: int | str) -> tuple[Any, ...]:
    """Each layer's keys, then its values."""
    assert isinstance(group, PageSpec), "the padded strategy has no recurrent state"
    return 2 * len(group.layers), batch, group.kv_heads, columns, group.head_dim


@dataclass(frozen=True)
class _Row:
    """Where a sequence lies. No tensor is ever written to, so sequences that part can go on sharing one."""

    tensors: Sequence[DeviceTensor]
    index: int
    columns: np.ndarray
    """The column of each position."""


class ContiguousCache(KVCacheManager):
    def __init__(self, params: KVCacheParams, capacity: Capacity) -> None:
        super().__init__(KVCacheParams(params.hidden_size, NO_LAYERS), capacity, prefix_cache=False)
        self._specs = params.groups
        self._rows: WeakKeyDictionary[CachedSequence, _Row] = WeakKeyDictionary()

    def fetch(self, sequences: Sequence[CachedSequence]) -> tuple[Sequence[DeviceTensor | np.ndarray], np.ndarray]:
        """The batch's tensors, and for each sequence the position in each column, or -1."""
        rows = [self._rows.get(sequence) if sequence.length else None for sequence in sequences]
        width = max(1, *(sequence.length for sequence in sequences))
        if tensors := _reusable(rows, width):
            positions = np.full((len(rows), tensors[0].shape[3]), -1, np.int32)
            for line, sequence in zip(positions, sequences, strict=True):
                line[self._rows[sequence].columns[: sequence.length]] = np.arange(sequence.length)
            return tensors, positions

        fresh = [np.zeros(tensor_shape(spec, len(rows), width), np.float32) for spec in self._specs]
        positions = np.full((len(rows), width), -1, np.int32)
        batches = {id(row.tensors): row.tensors for row in rows if row}
        on_host = {key: [tensor.to_numpy() for tensor in batch] for key, batch in batches.items()}
        for i, (row, sequence) in enumerate(zip(rows, sequences, strict=True)):
            if row is None:
                continue
            length = sequence.length
            positions[i, :length] = np.arange(length)
            for target, source in zip(fresh, on_host[id(row.tensors)], strict=True):
                target[:, i, :, :length] = source[:, row.index][:, :, row.columns[:length]]
        return fresh, positions

    def keep(self, sequences: Sequence[CachedSequence], tensors: Sequence[DeviceTensor], positions: np.ndarray) -> None:
        """Takes over what the graph returned; `positions` describes its columns as `fetch` does."""
        for index, sequence in enumerate(sequences):
            self._rows[sequence] = _Row(tensors, index, np.flatnonzero(positions[index] >= 0))

    def fork(self, sequence: CachedSequence) -> CachedSequence:
        child = super().fork(sequence)
        if sequence in self._rows:
            self._rows[child] = self._rows[sequence]
        return child

    def release(self, sequence: CachedSequence) -> None:
        super().release(sequence)
        self._rows.pop(sequence, None)


def _reusable(rows: Sequence[_Row | None], width: int) -> Sequence[DeviceTensor]:
    """The tensors that hold just these rows, in this order and without much padding; else none."""
    tensors = rows[0].tensors if rows[0] else ()
    if not all(row and row.tensors is tensors and row.index == i for i, row in enumerate(rows)):
        return ()
    _, batch, _, columns, _ = tensors[0].shape
    return tensors if batch == len(rows) and columns <= width + _SPARE_COLUMNS else ()

"""Keys and values in one contiguous, padded tensor for each batch.

The graph takes the tensor and returns a longer one, which stays on the device and is fed back for as long as
the batch keeps its members. When they change, their rows are laid out anew on the host. Pages only count
what each sequence holds against the cache's size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np

from kvcache.manager import CachedSequence, KVCacheManager
from kvcache.params import KVCacheParams

_SPARE_COLUMNS = 64
"""Padding that a tensor may gather before it is laid out anew."""


class DeviceTensor(Protocol):
    """[2 * layers, batch, kv_heads, columns, head_dim]"""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def to_numpy(self) -> np.ndarray: ...


@dataclass(frozen=True)
class _Row:
    tensor: DeviceTensor
    index: int
    columns: np.ndarray
    """The column of each position."""


class NaiveKVCacheManager(KVCacheManager):
    def __init__(self, params: KVCacheParams, pages: int) -> None:
        super().__init__(params, pages, prefix_cache=False)
        self._rows: WeakKeyDictionary[CachedSequence, _Row] = WeakKeyDictionary()

    def fetch(self, sequences: Sequence[CachedSequence]) -> tuple[DeviceTensor | np.ndarray, np.ndarray]:
        """The batch's tensor, and for each sequence the position in each column, or -1."""
        rows = [self._rows.get(sequence) if sequence.length else None for sequence in sequences]
        width = max(1, *(sequence.length for sequence in sequences))
        tensor = rows[0].tensor if rows[0] else None
        if (
            tensor is not None
            and all(row and row.tensor is tensor and row.index == i for i, row in enumerate(rows))
            and tensor.shape[1] == len(rows)
            and tensor.shape[3] <= width + _SPARE_COLUMNS
        ):
            positions = np.full((len(rows), tensor.shape[3]), -1, np.int32)
            for line, sequence in zip(positions, sequences, strict=True):
                line[self._rows[sequence].columns[: sequence.length]] = np.arange(sequence.length)
            return tensor, positions

        p = self.params
        fresh = np.zeros((2 * p.layers, len(rows), p.kv_heads, width, p.head_dim), np.float32)
        positions = np.full((len(rows), width), -1, np.int32)
        on_host = {id(row.tensor): row.tensor for row in rows if row}
        arrays = {key: each.to_numpy() for key, each in on_host.items()}
        for i, (row, sequence) in enumerate(zip(rows, sequences, strict=True)):
            if row:
                held = arrays[id(row.tensor)][:, row.index]
                fresh[:, i, :, : sequence.length] = held[:, :, row.columns[: sequence.length]]
                positions[i, : sequence.length] = np.arange(sequence.length)
        return fresh, positions

    def keep(self, sequences: Sequence[CachedSequence], tensor: DeviceTensor, positions: np.ndarray) -> None:
        """Takes over what the graph returned; `positions` describes its columns as `fetch` does."""
        for index, sequence in enumerate(sequences):
            self._rows[sequence] = _Row(tensor, index, np.flatnonzero(positions[index] >= 0))

    def fork(self, sequence: CachedSequence) -> CachedSequence:
        child = super().fork(sequence)
        if sequence in self._rows:
            self._rows[child] = self._rows[sequence]
        return child

    def release(self, sequence: CachedSequence) -> None:
        super().release(sequence)
        self._rows.pop(sequence, None)

    def _copy_keys_and_values(self, source: int, target: int, filled: int) -> None:
        """No tensor is ever written to, so sequences that part can go on sharing one."""

"""A batch as rows: each sequence's tokens, then any padding that it is given."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from architectures.strategies.base import Batcher, Chunks, DeviceTensor, ModelInputs, Padding, ragged_tokens
from architectures.strategies.padded.cache import DevicePages, manager_of
from kvcache.manager import CachedSequence
from kvcache.params import Capacity, KVCacheParams, pages_for

_ROWS_AND_PARTS = 32
"""With fewer rows than this, sums are made in parts, so that a GPU still has enough to do at once."""


def parts_for(rows: int) -> np.ndarray:
    """Only its size matters."""
    return np.zeros(max(_ROWS_AND_PARTS // rows, 1), np.int32)


class PaddedBatcher(Batcher):
    def __init__(self, params: KVCacheParams, capacity: Capacity, padding: Padding, gpu: int | None) -> None:
        self._pages = DevicePages(params, capacity, gpu)
        self.cache = manager_of(self._pages, params, capacity)
        self._multiple = padding.multiple
        self.fixed_shape = padding.shape

    def decoder_inputs(
        self, sequences: Sequence[CachedSequence], chunks: Chunks, sources: Sequence[CachedSequence] = ()
    ) -> ModelInputs:
        real = self._real(chunks)
        tokens, offsets = ragged_tokens(chunks)
        starts = [sequence.length for sequence in sequences]
        places = np.concatenate([start + np.arange(len(chunk)) for start, chunk in zip(starts, chunks, strict=True)])
        arrays = {
            "real": real,
            "sequences": _spread(np.repeat(np.arange(len(chunks)), np.diff(offsets)), real),
            "tokens": _spread(tokens, real),
            "positions": _spread(places, real),
            "places": _spread(places, real, -1),
            "ends": _spread(places + 1, real),
            "parts": parts_for(real.size),
            **self._pages.pools,
            **self._keys("", sequences, int(places.max()) + 1),
        }
        if sources:
            lengths = [source.length for source in sources]
            arrays["source_ends"] = _spread(np.repeat(lengths, np.diff(offsets)), real)
            arrays |= self._keys("source_", sources, max(lengths))
        return ModelInputs("decode", sequences, chunks, sources, offsets, arrays)

    def next_inputs(self, previous: ModelInputs, tokens: Sequence[int], row_offsets: np.ndarray) -> ModelInputs:
        return self.decoder_inputs(previous.sequences, [[token] for token in tokens], previous.sources)

    def fed_back(self, inputs: ModelInputs, tokens: DeviceTensor, steps: int) -> dict[str, Any]:
        arrays = inputs.arrays | {name: inputs.arrays[name] + steps for name in ("positions", "places", "ends")}
        keys = self._keys("", inputs.sequences, int(arrays["ends"].max()))
        return arrays | keys | {"tokens": tokens}

    def encoder_inputs(
        self,
        sequences: Sequence[CachedSequence],
        chunks: Chunks,
        segments: Chunks | None = None,
        positions: Chunks | None = None,
    ) -> ModelInputs:
        inputs = self.decoder_inputs(sequences, chunks)
        arrays, counts = inputs.arrays, np.diff(inputs.row_offsets)
        arrays["ends"] = _spread(np.repeat(counts, counts), arrays["real"])
        arrays["segments"] = np.zeros_like(arrays["tokens"])
        for name, values in (("segments", segments), ("positions", positions)):
            if values:
                arrays[name] = _spread(ragged_tokens(values)[0], arrays["real"])
        return replace(inputs, graph="encode")

    def head_inputs(self, rows: int) -> dict[str, Any]:
        return {"parts": parts_for(rows)}

    def collect(
        self, inputs: ModelInputs, results: Sequence[DeviceTensor]
    ) -> tuple[np.ndarray, Sequence[DeviceTensor]]:
        return results[0].to_numpy()[inputs.arrays["real"]], ()

    def _real(self, chunks: Chunks) -> np.ndarray:
        """Which rows are not padding."""
        if self.fixed_shape:
            return np.arange(math.prod(self.fixed_shape)) < sum(map(len, chunks))
        # Padding a single token would only multiply its work.
        sizes = [count + -count % self._multiple if count > 1 else count for count in map(len, chunks)]
        return np.concatenate([np.arange(size) < len(chunk) for size, chunk in zip(sizes, chunks, strict=True)])

    def _keys(self, prefix: str, sequences: Sequence[CachedSequence], longest: int) -> dict[str, np.ndarray]:
        """The places of the longest sequence's keys, and each one's pages."""
        batch, count = self.fixed_shape or (len(sequences), longest)
        table = np.zeros((batch, pages_for(count)), np.int32)
        for row, sequence in zip(table, sequences, strict=False):
            pages = sequence.tables[0][: len(row)]
            row[: len(pages)] = pages
        return {f"{prefix}keys": np.arange(count, dtype=np.int32), f"{prefix}table": table}


def _spread(values: np.ndarray, real: np.ndarray, padding: int = 0) -> np.ndarray:
    rows = np.full(real.size, padding, np.int32)
    rows[real] = values
    return rows

"""A batch as one ragged vector of tokens, with each sequence's page tables."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from max.driver import Buffer

from architectures.strategies.base import Batcher, Chunks, DeviceTensor, ModelInputs, ragged_tokens
from kvcache.manager import CachedSequence, KVCacheManager

NO_ADAPTERS = np.zeros((0, 3), np.int64)


class RaggedBatcher(Batcher):
    def __init__(self, cache: KVCacheManager) -> None:
        self.cache = cache
        groups = [number for number, spec in enumerate(cache.params.groups) if spec.layers]
        self._pools = {f"pool.{number}": Buffer.from_dlpack(cache.groups[number].storage) for number in groups}
        self._page_groups = [number for number in groups if number not in cache.slot_groups]

    def decoder_inputs(
        self, sequences: Sequence[CachedSequence], chunks: Chunks, sources: Sequence[CachedSequence] = ()
    ) -> ModelInputs:
        tokens, offsets = ragged_tokens(chunks)
        counts = offsets[1:] - offsets[:-1]
        starts = np.array([sequence.length for sequence in sequences], np.int32)
        arrays = {
            "tokens": tokens,
            "positions": np.arange(len(tokens), dtype=np.int32) + np.repeat(starts - offsets[:-1], counts),
            "row_offsets": offsets,
            "lengths": starts + counts,
            "adapters": _adapter_runs(sequences, offsets),
            **self._pools,
            **self._tables("table", sequences),
            **self._slots(sequences, offsets),
        }
        if sources:
            arrays |= self._source_arrays(sources, offsets)
        return ModelInputs("decode", sequences, chunks, sources, offsets, arrays)

    def next_inputs(self, previous: ModelInputs, tokens: Sequence[int], row_offsets: np.ndarray) -> ModelInputs:
        ends = previous.arrays["lengths"]
        arrays = previous.arrays | {
            "tokens": np.array(tokens, np.int32),
            "positions": ends,
            "row_offsets": row_offsets,
            "lengths": ends + 1,
            "adapters": _adapter_runs(previous.sequences, row_offsets),
            **self._slots(previous.sequences, row_offsets),
        }
        if previous.sources:
            arrays["source_offsets"] = row_offsets[previous.row_offsets.searchsorted(arrays["source_offsets"])]
        chunks = [[token] for token in tokens]
        return ModelInputs("decode", previous.sequences, chunks, previous.sources, row_offsets, arrays)

    @staticmethod
    def advance(inputs: ModelInputs, tokens: Sequence[int]) -> None:
        """As `next_inputs`, but in place: only the arrays change. The batch has one token for each sequence.

        No state may be due to be copied.
        """
        inputs.arrays["tokens"][:] = tokens
        inputs.arrays["positions"] += 1
        inputs.arrays["lengths"] += 1

    def encoder_inputs(
        self,
        sequences: Sequence[CachedSequence],
        chunks: Chunks,
        segments: Chunks | None = None,
        positions: Chunks | None = None,
    ) -> ModelInputs:
        inputs = self.decoder_inputs(sequences, chunks)
        arrays = inputs.arrays
        arrays["segments"] = ragged_tokens(segments)[0] if segments else np.zeros_like(arrays["tokens"])
        if positions:
            arrays["positions"] = ragged_tokens(positions)[0]
        return replace(inputs, graph="encode")

    def head_inputs(self, rows: int) -> dict[str, Any]:
        return {"adapters": NO_ADAPTERS}

    def collect(
        self, inputs: ModelInputs, results: Sequence[DeviceTensor]
    ) -> tuple[np.ndarray, Sequence[DeviceTensor]]:
        return results[0].to_numpy(), results[1:]

    def _source_arrays(self, sources: Sequence[CachedSequence], row_offsets: np.ndarray) -> dict[str, np.ndarray]:
        """Neighbours that share a source, as beams do, read it together."""
        firsts = [i for i, source in enumerate(sources) if i == 0 or source.tables != sources[i - 1].tables]
        distinct = [sources[i] for i in firsts]
        return {
            "source_offsets": row_offsets[np.array([*firsts, len(sources)])],
            "source_lengths": np.array([source.length for source in distinct], np.int32),
            **self._tables("source_table", distinct),
        }

    def _tables(self, name: str, sequences: Sequence[CachedSequence]) -> dict[str, np.ndarray]:
        """For each group of pages, [sequences, pages]."""
        arrays = {}
        for number in self._page_groups:
            tables = [sequence.tables[number] for sequence in sequences]
            array = np.zeros((len(tables), max(map(len, tables))), np.int32)
            for row, table in zip(array, tables, strict=True):
                row[: len(table)] = table
            arrays[f"{name}.{number}"] = array
        return arrays

    def _slots(self, sequences: Sequence[CachedSequence], row_offsets: np.ndarray) -> dict[str, np.ndarray]:
        """For each group of slots: each sequence's own, and for each row, one that takes a copy of its state or -1."""
        arrays = {}
        for number, group in self.cache.slot_groups.items():
            saves = np.full(row_offsets[-1], -1, np.int32)
            for i, sequence in enumerate(sequences):
                rows = saves[row_offsets[i] : row_offsets[i + 1]]
                for length, slot in group.copies(sequence.tables[number]).items():
                    if 0 < length - sequence.length <= len(rows):
                        rows[length - sequence.length - 1] = slot
            arrays[f"table.{number}"] = np.array([sequence.tables[number][0] for sequence in sequences], np.int32)
            arrays[f"saves.{number}"] = saves
        return arrays


def _adapter_runs(sequences: Sequence[CachedSequence], row_offsets: np.ndarray) -> np.ndarray:
    """Neighbours that have the same adapter read it together."""
    runs, first = [], 0
    for adapter, neighbours in itertools.groupby(sequence.adapter for sequence in sequences):
        end = first + len(list(neighbours))
        if adapter:
            runs.append((row_offsets[first], row_offsets[end], adapter.address))
        first = end
    return np.array(runs, np.int64) if runs else NO_ADAPTERS

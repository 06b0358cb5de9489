"""Lays a batch out as a graph's inputs: one ragged vector of tokens, with each sequence's page tables."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from max import driver
from max.driver import Buffer
from max.dtype import DType

from kvcache.groups import CachedSequence, PageGroup
from kvcache.manager import KVCacheManager
from kvcache.media import media_within

Chunks = Sequence[Sequence[int]]
"""Some tokens of each sequence of a batch."""
NO_ADAPTERS = np.zeros((0, 3), np.int64)


@dataclass(frozen=True)
class ModelInputs:
    graph: str
    sequences: Sequence[CachedSequence]
    chunks: Chunks
    sources: Sequence[CachedSequence]
    """For an encoder-decoder, what each sequence attends to."""
    row_offsets: np.ndarray
    """Where each sequence's rows start, and where the last ends."""
    arrays: dict[str, Any]
    """By the names of the graph's inputs."""

    @property
    def output_offsets(self) -> np.ndarray:
        """As `row_offsets`, among the hidden states that come out."""
        return self.arrays.get("needed.row_offsets", self.row_offsets)

    def having(self, **arrays: np.ndarray) -> Self:
        """With these inputs added or replaced."""
        return replace(self, arrays=self.arrays | arrays)

    def keeping(self, needed: Sequence[range]) -> Self:
        """For a graph that skips rows. Only these come out: a range of the batch's rows for each sequence."""
        rows, offsets = _ragged(needed)
        arrays = {
            "needed_rows": rows,
            "needed.positions": self.arrays["positions"][rows],
            "needed.row_offsets": offsets,
            "needed.adapters": _adapter_runs(self.sequences, offsets),
        }
        return self.having(**arrays)


class Batcher:
    """Every sequence has room reserved for its chunk, every id has been checked, and any media have been encoded."""

    def __init__(self, cache: KVCacheManager, position_axes: int = 1, device: driver.Device | None = None) -> None:
        """With a `device`, the pages lie there, and only the tables stay on the host."""
        self.cache = cache
        self._position_axes = position_axes
        self._device = device
        self._groups = [number for number, spec in enumerate(cache.params.groups) if spec.layers]
        self._page_groups = [number for number in self._groups if number not in cache.slot_groups]
        self._no_media = np.zeros((1, cache.params.hidden_size), np.float32)  # A row that no token points at

    def decoder_inputs(
        self, sequences: Sequence[CachedSequence], chunks: Chunks, sources: Sequence[CachedSequence] = ()
    ) -> ModelInputs:
        tokens, offsets = _ragged(chunks)
        counts = offsets[1:] - offsets[:-1]
        starts = np.array([sequence.length for sequence in sequences], np.int32)
        positions = np.arange(len(tokens), dtype=np.int32) + np.repeat(starts - offsets[:-1], counts)
        if self._position_axes > 1:
            positions = np.tile(positions, (self._position_axes, 1))
        arrays = {
            "tokens": tokens,
            "positions": positions,
            "media": self._no_media,
            "row_offsets": offsets,
            "lengths": starts + counts,
            "adapters": _adapter_runs(sequences, offsets),
            **self._pools,
            **self._tables("table", sequences),
            **self._slots(sequences, offsets),
        }
        if sources:
            arrays |= self._source_arrays(sources, offsets)
        if any(sequence.media for sequence in sequences):
            _place_media(arrays, sequences)
        return ModelInputs("decode", sequences, chunks, sources, offsets, arrays)

    def next_inputs(
        self, previous: ModelInputs, tokens: Sequence[int], row_offsets: np.ndarray, passes: int = 1
    ) -> ModelInputs:
        """One more token for each sequence of the batch that has just made so many passes. Its chunks ended in text."""
        positions, arrays = previous.arrays["positions"], dict(previous.arrays)
        if len(tokens) < previous.row_offsets[-1]:
            positions = positions.take(previous.row_offsets[1:] - 1, axis=-1)
            arrays |= {"row_offsets": row_offsets, "adapters": _adapter_runs(previous.sequences, row_offsets)}
            if previous.sources:
                arrays["source_offsets"] = row_offsets[previous.row_offsets.searchsorted(arrays["source_offsets"])]
        arrays |= {
            "tokens": np.array(tokens, np.int32),
            "positions": positions + passes,
            "lengths": arrays["lengths"] + passes,
            **self._slots(previous.sequences, row_offsets),
        }
        chunks = [[token] for token in tokens]
        return ModelInputs("decode", previous.sequences, chunks, previous.sources, row_offsets, arrays)

    def encoder_inputs(
        self, sequences: Sequence[CachedSequence], chunks: Chunks, segments: Chunks = (), positions: Chunks = ()
    ) -> ModelInputs:
        """Segments default to zeros, and positions count from zero."""
        inputs = self.decoder_inputs(sequences, chunks)
        arrays = inputs.arrays
        arrays["segments"] = _ragged(segments)[0] if segments else np.zeros_like(arrays["tokens"])
        if positions:
            arrays["positions"] = _ragged(positions)[0]
        return replace(inputs, graph="encode")

    @functools.cached_property
    def _pools(self) -> dict[str, Buffer]:
        """Made when first needed, so that a GPU has freed any cache that this one replaces."""
        pools = {}
        for number in self._groups:
            group = self.cache.groups[number]
            if self._device is None:
                pool = Buffer.from_dlpack(group.storage)
            else:
                assert isinstance(group, PageGroup)
                pool = Buffer.zeros(group.storage.shape, DType.uint8, self._device)
                group.copy_on_device = functools.partial(_copy_page, pool)
            pools[f"pool.{number}"] = pool
        return pools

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


def _ragged(chunks: Chunks) -> tuple[np.ndarray, np.ndarray]:
    """One vector of all tokens, and the offsets at which each chunk starts and the last ends."""
    offsets = np.array([0, *itertools.accumulate(map(len, chunks))], np.int32)
    return np.fromiter(itertools.chain.from_iterable(chunks), np.int32, offsets[-1]), offsets


def _place_media(arrays: dict[str, Any], sequences: Sequence[CachedSequence]) -> None:
    """Points each placeholder at its row of the batch's media, and gives media and the text after them positions."""
    embeddings, count = [arrays["media"]], 1
    for sequence, (first, end) in zip(sequences, itertools.pairwise(arrays["row_offsets"].tolist()), strict=True):
        tokens = arrays["tokens"][first:end]
        positions = np.atleast_2d(arrays["positions"])[:, first:end]
        start = sequence.length
        for media, rows, places in media_within(sequence.media, start, start + len(tokens)):
            assert media.embeddings is not None
            embeddings.append(media.embeddings[rows])
            tokens[places] = -1 - count - np.arange(rows.stop - rows.start)
            count += rows.stop - rows.start
            if media.positions is not None:  # In place of the row's own number
                positions[:, places] += media.positions[:, rows] - np.arange(rows.start, rows.stop)
        for media in sequence.media:
            if media.positions is not None:
                text_after = max(media.start + media.rows - start, 0)
                positions[:, text_after:] += int(media.positions.max()) + 1 - media.rows
    arrays["media"] = np.concatenate(embeddings)


def _copy_page(pool: Buffer, source: int, target: int) -> None:
    pool[target, :, :, :, :].inplace_copy_from(pool[source, :, :, :, :])
    pool.device.synchronize()  # The copy is only queued, and a graph need not wait for that queue.


def _adapter_runs(sequences: Sequence[CachedSequence], row_offsets: np.ndarray) -> np.ndarray:
    """Neighbours that have the same adapter read it together."""
    runs, first = [], 0
    for adapter, neighbours in itertools.groupby(sequence.adapter for sequence in sequences):
        end = first + len(list(neighbours))
        if adapter:
            runs.append((row_offsets[first], row_offsets[end], adapter.address))
        first = end
    return np.array(runs, np.int64) if runs else NO_ADAPTERS

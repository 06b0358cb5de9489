"""A batch as the graphs' inputs, for each of the two cache strategies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from max.driver import Buffer

from dataprocessing.batches import MASKED, batch_padded_tokens_and_mask, ragged_positions, ragged_tokens
from kvcache.manager import CachedSequence, KVCacheManager
from kvcache.naive import DeviceTensor, NaiveKVCacheManager
from kvcache.paged import PagedKVCacheManager

Chunks = Sequence[Sequence[int]]


@dataclass(frozen=True, kw_only=True)
class ModelInputs:
    """Array fields have the names of the graph's inputs."""

    graph: str
    sequences: Sequence[CachedSequence]
    row_offsets: np.ndarray
    """Where each sequence's rows start in the outputs, and where the last ends."""
    tokens: np.ndarray
    positions: np.ndarray
    segments: np.ndarray | None = None


@dataclass(frozen=True, kw_only=True)
class RaggedInputs(ModelInputs):
    lengths: np.ndarray
    page_table: np.ndarray
    pool: Buffer
    source_offsets: np.ndarray | None = None
    """Where the rows of each source start. Neighbours that share one, as beams do, read it together."""
    source_lengths: np.ndarray | None = None
    source_table: np.ndarray | None = None


@dataclass(frozen=True, kw_only=True)
class PaddedInputs(ModelInputs):
    real: np.ndarray
    key_positions: np.ndarray
    mask: np.ndarray
    distances: np.ndarray
    past: DeviceTensor | np.ndarray | None = None
    source: DeviceTensor | np.ndarray | None = None
    source_mask: np.ndarray | None = None


class Batcher(ABC):
    """Every sequence has pages reserved for its chunk, and every id has been checked."""

    cache: KVCacheManager

    @abstractmethod
    def decoder_inputs(self, sequences: Sequence[CachedSequence], chunks: Chunks) -> ModelInputs: ...

    @abstractmethod
    def next_inputs(self, previous: ModelInputs, tokens: Sequence[int], row_offsets: np.ndarray) -> ModelInputs:
        """One more token for each sequence of the batch that has just run."""

    @abstractmethod
    def encoder_inputs(
        self, sequences: Sequence[CachedSequence], chunks: Chunks, segments: Chunks | None, positions: Chunks | None
    ) -> ModelInputs:
        """Segments default to zeros, and positions count from zero."""

    @abstractmethod
    def collect(self, inputs: ModelInputs, results: Sequence[Buffer]) -> np.ndarray:
        """The hidden states, one row a token. Keys and values that came back go to the cache."""


class RaggedBatcher(Batcher):
    cache: PagedKVCacheManager

    def __init__(self, cache: PagedKVCacheManager) -> None:
        self.cache = cache
        self._pool = Buffer.from_dlpack(cache.storage)

    def decoder_inputs(self, sequences: Sequence[CachedSequence], chunks: Chunks) -> RaggedInputs:
        tokens, offsets = ragged_tokens(chunks)
        starts = [sequence.length for sequence in sequences]
        inputs = RaggedInputs(
            graph="decode",
            sequences=sequences,
            row_offsets=offsets,
            tokens=tokens,
            positions=ragged_positions(starts, offsets),
            lengths=np.array([start + len(chunk) for start, chunk in zip(starts, chunks, strict=True)], np.int32),
            page_table=self.cache.page_table(sequences),
            pool=self._pool,
        )
        sources = [sequence.source for sequence in sequences if sequence.source]
        if not sources:
            return inputs
        firsts = [i for i, source in enumerate(sources) if not i or source.pages != sources[i - 1].pages]
        return replace(
            inputs,
            source_offsets=offsets[np.array([*firsts, len(sources)])],
            source_lengths=np.array([sources[i].length for i in firsts], np.int32),
            source_table=self.cache.page_table([sources[i] for i in firsts]),
        )

    def next_inputs(self, previous: ModelInputs, tokens: Sequence[int], row_offsets: np.ndarray) -> RaggedInputs:
        assert isinstance(previous, RaggedInputs)
        ids, ends, sources = np.array(tokens, np.int32), previous.lengths, previous.source_offsets
        if sources is not None:
            sources = row_offsets[previous.row_offsets.searchsorted(sources)]
        return replace(
            previous, tokens=ids, row_offsets=row_offsets, positions=ends, lengths=ends + 1, source_offsets=sources
        )

    def encoder_inputs(
        self, sequences: Sequence[CachedSequence], chunks: Chunks, segments: Chunks | None, positions: Chunks | None
    ) -> RaggedInputs:
        inputs = self.decoder_inputs(sequences, chunks)
        return replace(
            inputs,
            graph="encode",
            segments=ragged_tokens(segments)[0] if segments else np.zeros_like(inputs.tokens),
            positions=ragged_tokens(positions)[0] if positions else inputs.positions,
        )

    def collect(self, inputs: ModelInputs, results: Sequence[Buffer]) -> np.ndarray:
        return results[0].to_numpy()


class PaddedBatcher(Batcher):
    cache: NaiveKVCacheManager

    def __init__(self, cache: NaiveKVCacheManager, pad_to_multiple_of: int) -> None:
        self.cache = cache
        self._multiple = pad_to_multiple_of

    def decoder_inputs(self, sequences: Sequence[CachedSequence], chunks: Chunks) -> PaddedInputs:
        past, past_positions = self.cache.fetch(sequences)
        inputs = replace(self._pad("decode", sequences, chunks, past_positions), past=past)
        if sources := [sequence.source for sequence in sequences if sequence.source]:
            source, columns = self.cache.fetch(sources)
            return replace(inputs, source=source, source_mask=np.where(columns < 0, MASKED, np.float32(0))[:, None])
        return inputs

    def next_inputs(self, previous: ModelInputs, tokens: Sequence[int], row_offsets: np.ndarray) -> PaddedInputs:
        return self.decoder_inputs(previous.sequences, [[token] for token in tokens])

    def encoder_inputs(
        self, sequences: Sequence[CachedSequence], chunks: Chunks, segments: Chunks | None, positions: Chunks | None
    ) -> PaddedInputs:
        inputs = self._pad("encode", sequences, chunks, None)

        def spread(values: Chunks | None, default: np.ndarray) -> np.ndarray:
            padded = default.copy()
            if values:
                padded[inputs.real] = ragged_tokens(values)[0]
            return padded

        zeros = np.zeros_like(inputs.tokens)
        return replace(inputs, segments=spread(segments, zeros), positions=spread(positions, inputs.positions))

    def collect(self, inputs: ModelInputs, results: Sequence[Buffer]) -> np.ndarray:
        assert isinstance(inputs, PaddedInputs)
        if len(results) > 1:
            self.cache.keep(inputs.sequences, results[1], inputs.key_positions)
        return results[0].to_numpy()[inputs.real]

    def _pad(
        self, graph: str, sequences: Sequence[CachedSequence], chunks: Chunks, past: np.ndarray | None
    ) -> PaddedInputs:
        # Padding a step of single tokens would only multiply its work.
        multiple = self._multiple if any(len(chunk) > 1 for chunk in chunks) else 1
        batch = batch_padded_tokens_and_mask(chunks, past, pad_to_multiple_of=multiple)
        return PaddedInputs(graph=graph, sequences=sequences, row_offsets=ragged_tokens(chunks)[1], **vars(batch))

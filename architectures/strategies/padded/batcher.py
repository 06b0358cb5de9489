"""A batch as a rectangle of tokens, padded on the right, with a mask."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from architectures.strategies.base import Batcher, Chunks, DeviceTensor, ModelInputs, ragged_tokens
from architectures.strategies.padded.cache import ContiguousCache
from kvcache.manager import CachedSequence

MASKED = np.float32(-1e30)


@dataclass(frozen=True)
class PaddedBatch:
    tokens: np.ndarray
    """[batch, steps], padded on the right with zeros."""
    real: np.ndarray
    """[batch, steps]: which of them are not padding."""
    positions: np.ndarray
    """[batch, steps]"""
    key_positions: np.ndarray
    """[batch, keys]: those of the past's columns, then of these tokens; -1 for padding."""
    distances: np.ndarray
    """[batch, steps, keys]: key position less query position."""
    mask: np.ndarray
    """[batch, steps, keys]: added to the attention scores."""


def batch_padded_tokens_and_mask(
    chunks: Sequence[Sequence[int]], past: np.ndarray | None = None, *, pad_to_multiple_of: int = 1
) -> PaddedBatch:
    """With a `past`, the positions in a cache's columns, the chunks continue it under a causal mask."""
    counts = np.array([len(chunk) for chunk in chunks])
    steps = -(-counts.max() // pad_to_multiple_of) * pad_to_multiple_of
    real = np.arange(steps) < counts[:, None]
    tokens = np.zeros(real.shape, np.int32)
    tokens[real] = ragged_tokens(chunks)[0]
    starts = 0 if past is None else past.max(axis=1, keepdims=True) + 1
    positions = np.where(real, starts + np.arange(steps), 0).astype(np.int32)
    keys = np.where(real, positions, -1)
    if past is not None:
        keys = np.concatenate([past, keys], axis=1)
    distances = keys[:, None, :] - positions[:, :, None]
    seen = (keys[:, None, :] >= 0) & ((distances <= 0) | (past is None))
    return PaddedBatch(tokens, real, positions, keys, distances, np.where(seen, np.float32(0), MASKED))


class PaddedBatcher(Batcher):
    cache: ContiguousCache

    def __init__(self, cache: ContiguousCache, pad_to_multiple_of: int) -> None:
        self.cache = cache
        self._multiple = pad_to_multiple_of

    def decoder_inputs(
        self, sequences: Sequence[CachedSequence], chunks: Chunks, sources: Sequence[CachedSequence] = ()
    ) -> ModelInputs:
        past, past_positions = self.cache.fetch(sequences)
        arrays = dict(vars(self._pad(chunks, past_positions)))
        arrays |= {f"past.{number}": tensor for number, tensor in enumerate(past)}
        if sources:
            tensors, positions = self.cache.fetch(sources)
            arrays |= {f"source.{number}": tensor for number, tensor in enumerate(tensors)}
            arrays["source_mask"] = np.where(positions < 0, MASKED, np.float32(0))[:, None]
        return ModelInputs("decode", sequences, chunks, sources, ragged_tokens(chunks)[1], arrays)

    def next_inputs(self, previous: ModelInputs, tokens: Sequence[int], row_offsets: np.ndarray) -> ModelInputs:
        return self.decoder_inputs(previous.sequences, [[token] for token in tokens], previous.sources)

    def encoder_inputs(
        self,
        sequences: Sequence[CachedSequence],
        chunks: Chunks,
        segments: Chunks | None = None,
        positions: Chunks | None = None,
    ) -> ModelInputs:
        batch = self._pad(chunks, None)
        arrays = vars(batch) | {"segments": np.zeros_like(batch.tokens)}
        for name, values in (("segments", segments), ("positions", positions)):
            if values:
                arrays[name][batch.real] = ragged_tokens(values)[0]
        return ModelInputs("encode", sequences, chunks, (), ragged_tokens(chunks)[1], arrays)

    def collect(
        self, inputs: ModelInputs, results: Sequence[DeviceTensor]
    ) -> tuple[np.ndarray, Sequence[DeviceTensor]]:
        hidden, *keys_and_values = results
        if keys_and_values:
            self.cache.keep(inputs.sequences, keys_and_values, inputs.arrays["key_positions"])
        return hidden.to_numpy()[inputs.arrays["real"]], ()

    def _pad(self, chunks: Chunks, past: np.ndarray | None) -> PaddedBatch:
        # Padding a step of single tokens would only multiply its work.
        multiple = self._multiple if any(len(chunk) > 1 for chunk in chunks) else 1
        return batch_padded_tokens_and_mask(chunks, past, pad_to_multiple_of=multiple)

"""Sequences of unequal length as arrays: ragged, or padded with a mask."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MASKED = np.float32(-1e30)


def ragged_tokens(chunks: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """One vector of all tokens, and the offsets at which each chunk starts and the last ends."""
    offsets = np.array([0, *itertools.accumulate(map(len, chunks))], np.int32)
    return np.fromiter(itertools.chain.from_iterable(chunks), np.int32, offsets[-1]), offsets


def ragged_positions(starts: Sequence[int], offsets: np.ndarray) -> np.ndarray:
    shifts = np.array(starts, np.int32) - offsets[:-1]
    return np.arange(offsets[-1], dtype=np.int32) + np.repeat(shifts, offsets[1:] - offsets[:-1])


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

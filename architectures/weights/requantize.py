"""Rounds a packed matrix to a smaller type, for a draft."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from architectures.weights.layouts import pack
from architectures.weights.quantize import dequantize, quantize, widen
from architectures.weights.specs import PANEL, TensorInfo
from architectures.weights.types import WEIGHT_TYPES

_BLOCK = 32
_BLOCKS_AT_ONCE = 128
"""Of 32 by 32 weights. As float32, they stay in the second-level cache."""


def requantize(panels: np.ndarray, info: TensorInfo, dtype: str) -> Iterator[np.ndarray]:
    """The bytes of the matrix in the new type, piece by piece."""
    source = WEIGHT_TYPES[info.dtype]
    if dtype == "q4_0" and not source.quantized:
        blocks = panels.reshape(-1, source.block_bytes * PANEL)
        for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
            weights = dequantize(blocks[first : first + _BLOCKS_AT_ONCE], info.dtype).reshape(-1, _BLOCK, PANEL)
            yield _to_q4_0(weights, pairs_halves=source.pairs_halves)
        return
    one_panel = TensorInfo(info.dtype, "panels", (PANEL, info.shape[1]))
    for panel in panels:
        yield pack(quantize(widen(panel[None], one_panel), dtype), replace(one_panel, dtype=dtype))


def _to_q4_0(weights: np.ndarray, *, pairs_halves: bool) -> np.ndarray:
    """From [blocks, inputs, lanes], which it overwrites. Staying in the panels' order makes it several times faster.

    The weight furthest from zero gets the code -8. A search for the scale with the least squared error gave drafts
    that agreed with their model no more often.
    """
    highest, lowest = weights.max(axis=1), weights.min(axis=1)
    scales = np.where(highest > -lowest, highest, lowest) / np.float32(-8)
    weights *= np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > 1e-30)[:, None]
    weights += np.float32(8.5)
    codes = np.minimum(weights, np.float32(15), out=weights).astype(np.uint8)
    nibbles = codes[:, :16] + codes[:, 16:] * np.uint8(16)
    words = nibbles[:, 0::4].astype(np.uint32)
    for byte in range(1, 4):
        words |= nibbles[:, byte::4].astype(np.uint32) << (8 * byte)
    fields = [scales.astype(np.float16), words]
    if pairs_halves:
        fields = [np.concatenate([field[..., 0::2], field[..., 1::2]], axis=-1) for field in fields]
    return np.concatenate([field.reshape(len(weights), -1).view(np.uint8) for field in fields], axis=1)

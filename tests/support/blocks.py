"""Random and rounded numbers, without torch."""

import gguf
import numpy as np

from architectures.weights.types import WEIGHT_TYPES

Type = gguf.GGMLQuantizationType
BYTE_TYPES = [name for name, each in WEIGHT_TYPES.items() if each.quantized and name != "int16"]
# Where a block has its float16 scales, and values for them that keep the weights small.
_SCALES = {
    Type.IQ4_NL: (0, [1e-3]),
    Type.IQ4_XS: (0, [5e-5]),
    Type.IQ2_XXS: (0, [2e-3]),
    Type.Q2_K: (80, [6e-3, 9e-3]),
    Type.Q3_K: (108, [2e-3]),
    Type.Q4_K: (0, [3e-4, 7.5 * 3e-4]),
    Type.Q5_K: (0, [1.5e-4, 7.5 * 3e-4]),
    Type.Q6_K: (208, [5e-5]),
}


def random_blocks(rng, kind, rows, columns):
    """The gguf library reads some types that it cannot write. In those, any bytes are valid."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    if kind not in _SCALES:
        return gguf.quantize(rng.standard_normal((rows, columns), np.float32) / columns**0.5, kind)
    blocks = rng.integers(0, 256, (rows, columns // weights, size), np.uint8)
    start, usual = _SCALES[kind]
    scales = (rng.uniform(0.5, 1, (*blocks.shape[:2], 1)) * usual).astype(np.float16).view(np.uint8)
    blocks[..., start : start + scales.shape[2]] = scales
    return blocks.reshape(rows, -1)


def rounded_to_int8(x, span=32):
    blocks = np.pad(x, ((0, 0), (0, -x.shape[1] % span))).reshape(len(x), -1, span)
    largest = np.abs(blocks).max(axis=2, keepdims=True)
    codes = np.round(blocks * (np.float32(127) / np.maximum(largest, np.float32(1e-30))))
    return (codes * largest / 127).reshape(len(x), -1)[:, : x.shape[1]]


def rounded_to_int16(x):
    """Under the finest scale for each 64 that keeps the codes within 16 bits, and the norm of each 16 below 2**15.5."""
    runs = np.pad(x, ((0, 0), (0, -x.shape[1] % 64))).reshape(len(x), -1, 4, 16)
    by_norm = np.linalg.norm(runs, axis=3, keepdims=True).max(axis=2, keepdims=True) / 46320
    scales = np.maximum(by_norm, np.abs(runs).max(axis=(2, 3), keepdims=True) / 32766) + 1e-18
    return (np.round(runs / scales) * scales).reshape(len(x), -1)[:, : x.shape[1]]


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)

"""Converts between float32 and the types in which weights are stored."""

import gguf
import ml_dtypes
import numpy as np

from architectures.weights.int16 import from_int16, to_int16
from architectures.weights.layouts import unpack
from architectures.weights.specs import TensorInfo
from architectures.weights.types import WEIGHT_TYPES

_NUMPY_TYPES = {"float64": np.float64, "float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def dequantize(rows: np.ndarray, dtype: str) -> np.ndarray:
    """From rows of bytes to rows of float32."""
    if dtype in _NUMPY_TYPES:
        return rows.view(_NUMPY_TYPES[dtype]).astype(np.float32)
    if dtype == "int16":
        return from_int16(rows)
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[dtype.upper()])


def quantize(values: np.ndarray, dtype: str) -> np.ndarray:
    """From rows of float32 to rows of bytes. Quantized rows are padded with zeros to whole blocks."""
    weight_type = WEIGHT_TYPES[dtype]
    if not weight_type.quantized:
        with np.errstate(over="raise"):
            return np.ascontiguousarray(values, _NUMPY_TYPES[dtype]).view(np.uint8)
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % weight_type.block_weights)))
    if dtype == "int16":
        return to_int16(padded)
    return gguf.quantize(padded, gguf.GGMLQuantizationType[dtype.upper()])


def widen(stored: np.ndarray, info: TensorInfo) -> np.ndarray:
    """A bundle's tensor as a float32 array of its own shape."""
    if info.layout == "plain":
        return stored.view(np.float32)
    return np.ascontiguousarray(dequantize(unpack(stored, info), info.dtype)[:, : info.shape[1]])

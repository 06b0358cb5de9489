"""Brings the snapshots of earlier releases up to today's format. Each version has only added tensors."""

import numpy as np

from kvcache.prefix import SCOPE_BYTES

VERSIONS = dict.fromkeys(("1", "2", "3", "4"), ("ends", "scopes")) | {"5": ()}
"""Each with the tensors that it lacks."""
_INT16_NORM = 32750
"""Of a head's codes. They then fit 16 bits, and the budget of `kernels/weights/rounding.mojo`."""
_ROUNDED_ROWS = 256


def converts(version: str, saved_type: str, cache_type: str) -> bool:
    """float32 was every model's default, and a quantized model's is now int16."""
    return version in VERSIONS and (saved_type, cache_type) == ("float32", "int16")


def upgraded(tensors: dict[str, np.ndarray], cache_type: str) -> dict[str, np.ndarray]:
    """All prefixes were in one scope, and only a checkpoint of recurrent state shows where a prompt ended."""
    count = len(tensors["tokens"])
    ends = np.zeros(count, bool)
    ends[tensors.get("state_rows", [])] = True
    tensors = {"ends": ends, "scopes": np.zeros((count, SCOPE_BYTES), np.uint8)} | tensors
    if cache_type == "int16":
        tensors["keys"], tensors["key_scales"] = _as_int16(tensors["keys"])
        tensors["values"], tensors["value_scales"] = _as_int16(tensors["values"])
    return tensors


def _as_int16(heads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    norms = np.sqrt(np.einsum("...d,...d->...", heads, heads))[..., None]
    scales, codes = norms / np.float32(_INT16_NORM) + np.float32(1e-18), np.empty(heads.shape, np.int16)
    for first in range(0, len(heads), _ROUNDED_ROWS):
        rows = slice(first, first + _ROUNDED_ROWS)
        codes[rows] = np.rint(heads[rows] / scales[rows])
    return codes, scales

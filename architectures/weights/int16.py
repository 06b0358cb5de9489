"""The weight type `int16`: blocks of a float32 scale and 64 codes.

The kernels sum each run of 16 products in 32 bits. So a run's codes, like its inputs', have a Euclidean norm below the
square root of 2**31: see `kernels/weights/rounding.mojo`.
"""

import numpy as np

_BLOCK = np.dtype([("scale", np.float32), ("codes", np.int16, 64)])
_RUN = 16
_NORM = 46320
_LARGEST = 32766
_BEYOND_FLOAT16 = 0x1FFF
"""The bits of a float32 that are zero if it has no more digits than a float16."""


def to_int16(values: np.ndarray) -> np.ndarray:
    """From rows of float32, in whole blocks, to rows of bytes.

    Weights that come from 16-bit floats get a power of two as their scale, which keeps all but the smallest exactly.
    """
    weights = np.ascontiguousarray(values, np.float32).reshape(len(values), -1, *_BLOCK["codes"].shape)
    runs = weights.reshape(*weights.shape[:2], -1, _RUN)
    norms = np.sqrt(np.einsum("...i,...i->...", runs, runs, dtype=np.float64).max(axis=2))
    scales = np.maximum(norms / _NORM, np.abs(weights).max(axis=2) / _LARGEST) + np.finfo(np.float32).smallest_normal
    are_short = np.bitwise_or.reduce(weights.view(np.uint32), axis=2) & _BEYOND_FLOAT16 == 0
    blocks = np.empty(scales.shape, _BLOCK)
    blocks["scale"] = np.where(are_short, np.exp2(np.ceil(np.log2(scales))), scales)
    with np.errstate(invalid="ignore"):  # A block that is not finite has such a scale.
        blocks["codes"] = np.rint(weights / blocks["scale"][..., None])
    return blocks.view(np.uint8)


def from_int16(rows: np.ndarray) -> np.ndarray:
    blocks = np.ascontiguousarray(rows).view(_BLOCK)
    return (blocks["codes"] * blocks["scale"][..., None]).reshape(*rows.shape[:-1], -1)

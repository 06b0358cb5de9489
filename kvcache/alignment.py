"""Memory that starts where the kernels, or a disk, need it to."""

import numpy as np

CACHE_LINE = 64


def aligned_zeros(size: int, alignment: int = CACHE_LINE) -> np.ndarray:
    room = np.zeros(size + alignment, np.uint8)
    return room[-room.ctypes.data % alignment :][:size]

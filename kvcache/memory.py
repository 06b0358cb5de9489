"""Large arrays that cost nothing until they are written."""

import contextlib
import math
import mmap

import numpy as np
from numpy.typing import DTypeLike


def lazy_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Page-aligned, and in huge pages where the system has them."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not size:
        return np.zeros(shape, dtype)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    prefer_huge_pages(memory)
    return np.frombuffer(memory, dtype).reshape(shape)


def prefer_huge_pages(memory: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)

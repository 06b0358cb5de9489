"""The machine's two limits."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.c_library import c_library
from benchmarks.workloads import THREADS, Measure, rate
from kvcache.memory import lazy_zeros

_BYTES_A_THREAD = 2**29


def _library() -> ctypes.CDLL:
    library = c_library("limits")
    library.read_memory.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
    library.multiply_add.argtypes, library.multiply_add.restype = (ctypes.c_size_t, ctypes.c_float), ctypes.c_double
    return library


def bandwidth() -> Measure:
    """GB/s, at the best number of streams for each thread and the better kind of prefetch."""
    library, pool = _library(), ThreadPoolExecutor(THREADS)
    memory = lazy_zeros((THREADS, _BYTES_A_THREAD), np.uint8)
    memory[:] = 1

    def reading(streams: int, near: bool) -> Measure:
        def read(part: np.ndarray) -> None:
            for _ in range(4):
                library.read_memory(part.ctypes.data, part.size, streams, near)

        return rate(4 * memory.size / 1e9, lambda: list(pool.map(read, memory)))

    return lambda: max(reading(streams, near)() for streams in (1, 2, 4) for near in (True, False))


def arithmetic() -> Measure:
    """GFLOP/s."""
    library, pool, rounds = _library(), ThreadPoolExecutor(THREADS), 10**8
    operations = THREADS * rounds * library.multiply_add(1, 0.5)
    return rate(operations / 1e9, lambda: list(pool.map(library.multiply_add, [rounds] * THREADS, [0.5] * THREADS)))

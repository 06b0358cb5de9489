"""The memory in which the threads of `kernels/threads/pool.mojo` meet."""

import numpy as np

from architectures.backends.inputs import Input

THREAD_POOL = Input("int64", ("thread_words",), mutable=True)
HANDLE_WORDS = 3
ADAPTED_HANDLE_WORDS = HANDLE_WORDS + 4
JOIN_THREADS = "join_threads"
"""A graph that waits for the helpers of earlier ones. It must run before their memory or their code is freed."""
GRAIN = 200_000
"""The fewest multiply-adds that repay handing them to another thread: between one and two microseconds' worth."""

_FIXED_WORDS = 3 * 1024 + 256
"""For the pool's header, and the `HISTORY` of `kernels/threads/lookahead.mojo`."""
_THREAD_WORDS = 32


def thread_memory(threads: int, grain: int = GRAIN) -> np.ndarray:
    """For graphs that run one at a time."""
    memory = np.zeros(_FIXED_WORDS + threads * _THREAD_WORDS, np.int64)
    memory[:2] = threads, grain
    return memory

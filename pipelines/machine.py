"""What this machine offers: memory, instructions and timers."""

import contextlib
import ctypes
import functools
import platform
import re
import sys
from collections.abc import Iterator

from pipelines import cgroups
from pipelines.cores import sysctl
from pipelines.errors import PipelinesError

# x86 lists much beside its instruction sets; these are the ones that a compiler may use unasked.
_X86_INSTRUCTIONS = re.compile(r"s?sse|pni|avx|amx|apx|fma|f16c|bmi|abm|adx|popcnt|movbe|gfni|v?pclmul|xop|tbm")
_SET_TIMER_SLACK, _GET_TIMER_SLACK = 29, 30  # Linux's numbers for prctl


def available_memory(gpu: int | None = None) -> int:
    """With a GPU, what both it and the host have."""
    import psutil

    own = psutil.Process().memory_info().rss
    limits = [psutil.virtual_memory().available, *(limit - max(used, own) for limit, used in cgroups.memory_limits())]
    if gpu is not None:
        from max import driver

        statistics = driver.Accelerator(gpu).stats
        limits.append(statistics["free_memory"] or statistics["total_memory"])  # Zero stands for unknown.
    return int(min(limits))


def check_weights_fit(model: str, size: int, available: int) -> None:
    if size > available:
        raise PipelinesError(
            f"the weights of {model} need {human_size(size)} of memory, but {human_size(available)} "
            "is available; try --quantization-encoding q8_0 or q4_0, or a smaller GGUF file"
        )


@functools.cache
def processor() -> tuple[str, frozenset[str]]:
    """The platform, and the instruction sets that code compiled here may use."""
    name = f"{platform.machine()}-{platform.system()}".lower()
    if flags := processor_fact("flags"):
        return name, frozenset(flag for flag in flags.split() if _X86_INSTRUCTIONS.match(flag))
    if features := processor_fact("Features"):
        return name, frozenset(features.split())
    # With no list to go by, only the same model of processor fits.
    return name, frozenset([sysctl("machdep.cpu.brand_string")])


def processor_fact(*keys: str) -> str:
    """The first that Linux lists under any of these keys; empty if it has none, or on another system."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            key, _, value = line.partition(":")
            if key.strip() in keys:
                return value.strip()
    return ""


@contextlib.contextmanager
def relaxed_timers(seconds: float) -> Iterator[None]:
    """Linux may wake this thread so much later from a timed wait. Threads that it starts meanwhile stay that way."""
    if sys.platform != "linux":
        yield
        return
    prctl = ctypes.CDLL(None).prctl
    prctl.argtypes = ctypes.c_int, *[ctypes.c_ulong] * 4
    before = prctl(_GET_TIMER_SLACK, 0, 0, 0, 0)
    prctl(_SET_TIMER_SLACK, int(seconds * 1e9), 0, 0, 0)
    try:
        yield
    finally:
        prctl(_SET_TIMER_SLACK, max(before, 0), 0, 0, 0)


def skip_native_exit_handlers() -> None:
    """Makes this process end, with its status, as soon as Python has shut down. Needs glibc."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc["_exit"], None)  # Handlers run last first, and this one does not return.


def human_size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"

"""The processor's cores: how many threads they are worth, and where and when a thread runs."""

import contextlib
import ctypes
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from pipelines.system import cgroups

_PROCESSORS = Path("/sys/devices/system/cpu")
_SET_TIMER_SLACK, _GET_TIMER_SLACK = 29, 30  # Linux's numbers for prctl


def logical_cores() -> list[int]:
    """Those that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def physical_cores() -> list[set[int]]:
    """The logical cores of each. Where the system does not say which are siblings, each stands alone."""
    cores: dict[str, set[int]] = {}
    for number in logical_cores():
        siblings = str(number)
        with contextlib.suppress(OSError):
            siblings = (_PROCESSORS / f"cpu{number}/topology/thread_siblings_list").read_text()
        cores.setdefault(siblings, set()).add(number)
    return list(cores.values())


def most_threads() -> int:
    return min([len(logical_cores()), *map(math.ceil, cgroups.cpu_limits())])


def usual_threads() -> int:
    """Siblings share their core's arithmetic, and a Mac's efficiency cores would keep the others waiting."""
    performance_cores = sysctl("hw.perflevel0.physicalcpu") if sys.platform == "darwin" else ""
    return min(int(performance_cores or len(physical_cores())), most_threads())


def sysctl(name: str) -> str:
    """One of macOS's facts; empty if it has none by this name."""
    environment = os.environ | {"PATH": os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])}
    return subprocess.run(["sysctl", "-n", name], capture_output=True, text=True, env=environment).stdout.strip()


def pin_threads(name: str, count: int) -> None:
    """Gives each thread whose name starts so a core of its own, if there are exactly `count` of them and of cores."""
    if sys.platform != "linux":
        return
    cores = physical_cores()
    if count > len(cores):
        cores = [{number} for number in logical_cores()]
    with contextlib.suppress(OSError):  # Other threads may end meanwhile, and a sandbox may forbid this.
        names = Path("/proc/self/task").glob("*/comm")
        threads = sorted(int(path.parent.name) for path in names if path.read_bytes().startswith(name.encode()))
        if len(threads) == len(cores) == count:
            for thread, core in zip(threads, cores, strict=True):
                os.sched_setaffinity(thread, core)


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

"""Measures contenders in turn, each in a process of its own."""

import atexit
import contextlib
import multiprocessing
import time
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from benchmarks.rows import Contender
from benchmarks.workloads import Checked, Measure

_SETTLING = 0.3
"""Seconds for the last contender's idle threads to stop spinning."""
_measure: Measure


class Outcome(NamedTuple):
    figures: list[float]
    error: float | None


def _set_up(contender: Contender, warm_up: bool) -> None:
    global _measure
    _measure = contender()
    if warm_up:
        _measure()


def _measure_once() -> float:
    return _measure()


def _error() -> float | None:
    return _measure.error() if isinstance(_measure, Checked) else None


def _tear_down() -> None:
    atexit._run_exitfuncs()  # A pool's process would leave without them, and its servers would live on.


def race(contenders: Mapping[str, Contender], rounds: int, *, warm_up: bool = True) -> dict[str, Outcome]:
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, contender in contenders.items():
            processes[name] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            stack.callback(processes[name].submit, _tear_down)
            processes[name].submit(_set_up, contender, warm_up).result()
        figures: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(rounds):
            for name, process in processes.items():
                time.sleep(_SETTLING)
                figures[name].append(process.submit(_measure_once).result())
        return {name: Outcome(figures[name], process.submit(_error).result()) for name, process in processes.items()}

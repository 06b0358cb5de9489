"""Two processes that each take all the cores."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier

from benchmarks.ours import SMALL
from benchmarks.workloads import token_ids

_SECONDS = 8
_WORK = {"Decoding": (1, 32), "Prefill": (512, 1)}
"""Tokens in and out of one call."""


def _tokens_a_second(barrier: Barrier, prompt: int, new: int) -> float:
    import pipelines

    model = pipelines.load(SMALL, quantization_encoding="q8_0", prefix_cache=False)
    model.generate(token_ids(prompt), max_new_tokens=new)
    barrier.wait()
    began, calls = time.perf_counter(), 0
    while time.perf_counter() < began + _SECONDS:
        model.generate(token_ids(prompt), max_new_tokens=new, ignore_eos=True)
        calls += 1
    return calls * max(prompt, new) / (time.perf_counter() - began)


def _side_by_side(count: int, prompt: int, new: int) -> list[float]:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as processes:
        barrier = manager.Barrier(count)
        futures = [processes.submit(_tokens_a_second, barrier, prompt, new) for _ in range(count)]
        return [future.result() for future in futures]


def report() -> None:
    print("| Work | Alone, tokens/s | Each of two, as a share of that |\n|---|--:|--:|")
    for name, sizes in _WORK.items():
        (alone,) = _side_by_side(1, *sizes)
        shares = " and ".join(f"{each / alone:.2f}" for each in _side_by_side(2, *sizes))
        print(f"| {name} | {alone:.0f} | {shares} |", flush=True)

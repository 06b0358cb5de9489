"""How long a small request takes while the same server reads a long prompt."""

import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import GRANITE, SMOL
from benchmarks.clients import start_server
from benchmarks.ours import COMMAND
from benchmarks.workloads import LONG_PROMPT, timed, token_ids

_MODELS = {
    "Granite": (GRANITE, "auto"),
    "1.7B": (SMOL.format("1.7B"), "auto"),
    "1.7B q4_0": (SMOL.format("1.7B"), "q4_0"),
}
_TOKENS_IN, _TOKENS_OUT = 20, 8
_PAUSE = 2
"""Seconds between small requests."""


def _row(model: str, encoding: str) -> str:
    flags = "--model", model, "--quantization-encoding", encoding, "--draft", "none", "--port", 0
    post, seeds = start_server(*COMMAND, "serve", *flags), itertools.count(1)
    small = timed(lambda: post(prompt=token_ids(_TOKENS_IN, next(seeds)), max_tokens=_TOKENS_OUT, ignore_eos=True))
    alone, beside = statistics.median(small() for _ in range(5)), []
    with ThreadPoolExecutor(1) as thread:
        long = thread.submit(post, prompt=token_ids(LONG_PROMPT), max_tokens=1)
        time.sleep(_PAUSE)
        while not long.done():
            beside.append(small())
            time.sleep(_PAUSE)
        long.result()
    return f"{alone:.2f} | {statistics.median(beside):.2f} | {max(beside):.2f}"


def report() -> None:
    print("| Model | Alone (s) | Beside it, median | Longest |\n|---|--:|--:|--:|")
    for name, (model, encoding) in _MODELS.items():
        print(f"| {name} | {_row(model, encoding)} |", flush=True)

"""How evenly each op's jobs would keep many threads busy. It counts, and needs neither the cores nor the models."""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from architectures.backends.threads import GRAIN
from architectures.graphs import KERNELS

THREADS = (8, 16, 64)
MATTERS = 0.05
"""The share of a step's work from which an op matters."""


@dataclass(frozen=True)
class Model:
    hidden: int
    inner: int
    heads: tuple[int, int, int]
    """Query heads, KV heads, and their size."""
    layers: int
    vocabulary: int
    experts: tuple[int, int] | None = None
    """How many there are, and how many are chosen."""
    delta_heads: int = 0
    """Of size 128, in three layers of every four."""


MODELS = {
    "SmolLM2-135M": Model(576, 1536, (9, 3, 64), 30, 49152),
    "SmolLM2-360M": Model(960, 2560, (15, 5, 64), 32, 49152),
    "SmolLM2-1.7B": Model(2048, 8192, (32, 32, 64), 24, 49152),
    "SmolLM3-3B": Model(2048, 11008, (16, 4, 128), 36, 128256),
    "Qwen3-4B": Model(2560, 9728, (32, 8, 128), 36, 151936),
    "Llama-3.1-8B": Model(4096, 14336, (32, 8, 128), 32, 128256),
    "Qwen3.5-4B": Model(2560, 9216, (16, 4, 256), 32, 248320, delta_heads=32),
    "Qwen3-30B-A3B": Model(2048, 768, (32, 4, 128), 48, 151936, experts=(128, 8)),
    "gpt-oss-20b": Model(2880, 2880, (64, 8, 64), 24, 201088, experts=(32, 4)),
}
STEPS = {
    "decoding at 100": (1, 1, 100),
    "decoding at 1,000": (1, 1, 1000),
    "decoding at 8,000": (1, 1, 8000),
    "16 sequences at 500": (16, 1, 500),
    "a prompt of 64": (1, 64, 64),
    "a prompt of 512": (1, 512, 512),
}
"""Sequences, new tokens of each, and their length then."""


@dataclass(frozen=True)
class Op:
    name: str
    count: int
    """In one step."""
    kind: str
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Balance:
    op: Op
    share: float
    """Of the step's work."""
    jobs: int
    threads: int
    idle: float
    """Of all the threads' time, with those that the op does not take."""
    duration: float


def _ops(model: Model, sequences: int, new: int, length: int) -> Iterator[Op]:
    heads, kv_heads, dim = model.heads
    hidden, rows, layers = model.hidden, sequences * new, model.layers
    recurrent = layers * 3 // 4 if model.delta_heads else 0
    yield Op("qkv", layers - recurrent, "matmul", ((heads + 2 * kv_heads) * dim, hidden, rows))
    yield Op("attention", layers - recurrent, "attention", (*model.heads, sequences, new, length))
    yield Op("out", layers, "matmul", (hidden, heads * dim, rows))
    if recurrent:
        yield Op("in", recurrent, "matmul", (model.delta_heads * (3 * 128 + 2), hidden, rows))
        yield Op("scan", recurrent, "scan", (4 * model.delta_heads, 128, sequences, new))
    if model.experts:
        yield Op("router", layers, "matmul", (model.experts[0], hidden, rows))
        for half in ("up", "down"):
            yield Op(f"experts' {half}", layers, half, (hidden, model.inner, *model.experts, rows))
    else:
        yield Op("up", layers, "matmul", (2 * model.inner, hidden, rows))
        yield Op("down", layers, "matmul", (hidden, model.inner, rows))
    yield Op("head", 1, "matmul", (model.vocabulary, hidden, sequences))


def count() -> dict[tuple[str, str, int], list[Balance]]:
    """By model, step and threads."""
    cases = {
        (name, step, threads): list(_ops(model, *sizes))
        for name, model in MODELS.items()
        for step, sizes in STEPS.items()
        for threads in THREADS
    }
    arguments = [
        ",".join(map(str, (op.kind, threads, GRAIN, *op.sizes))) for (*_, threads), ops in cases.items() for op in ops
    ]
    mojo = Path(sys.executable).with_name("mojo")
    command = [str(mojo), "run", "-I", str(KERNELS.parent), str(Path(__file__).with_suffix(".mojo")), *arguments]
    lines = iter(subprocess.check_output(command, text=True).splitlines())
    found = {}
    for case, ops in cases.items():
        counted = [(op, [int(word) for word in next(lines).split()]) for op in ops]
        whole = sum(op.count * numbers[0] for op, numbers in counted)
        found[case] = [
            Balance(op, op.count * work / whole, jobs, threads, 1 - busy / (case[2] * longest), op.count * longest)
            for op, (work, jobs, threads, busy, longest) in counted
        ]
    return found


def report() -> None:
    """For each step: the idle share of all its ops together, and the op that matters with the highest."""
    found = count()
    print("| Model | Step | " + " | ".join(f"{threads} threads" for threads in THREADS) + " |")
    print("|---" * (2 + len(THREADS)) + "|")
    for name in MODELS:
        for step in STEPS:
            print(f"| {name} | {step} | " + " | ".join(_cell(found[name, step, each]) for each in THREADS) + " |")


def _cell(ops: list[Balance]) -> str:
    idle = sum(each.idle * each.duration for each in ops) / sum(each.duration for each in ops)
    worst = max((each for each in ops if each.share >= MATTERS), key=lambda each: each.idle)
    return f"{idle:.0%}; {worst.op.name} {worst.idle:.0%} ({worst.jobs} jobs on {worst.threads})"

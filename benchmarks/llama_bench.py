"""Times a GGUF file with a `llama-bench` program: llama.cpp's own, or a fork's."""

import functools
import itertools
import json
from pathlib import Path

from benchmarks import llama_cpp
from benchmarks.workloads import THREADS, Measure, fastest

_SWITCHES = ("--flash-attn", "--run-time-repack")
"""Each that a program has is tried on and off."""


def _speed(program: Path, arguments: list[object]) -> float:
    output = llama_cpp.run(program, *arguments, "-r", 1, "-o", "json", with_errors=False)
    (result,) = json.loads(output[output.index("[\n") :])
    return result["avg_ts"]


def at_best_settings(
    program: Path | None, size: str, kind: str, *, prompt: int = 0, new: int = 0, depth: int = 0
) -> Measure:
    """Tokens a second. Without a program, llama.cpp is built."""
    program = program or llama_cpp.tool("llama-bench")
    usage = llama_cpp.run(program, "--help")
    work: list[object] = ["-m", llama_cpp.model_file(size, kind), "-t", THREADS, "-p", prompt]
    if not depth:
        work += ["-n", new]
    elif "--n-depth" in usage:
        work += ["-n", new, "-d", depth]
    else:  # The fork's spelling
        work += ["-n", 0, "-gp", f"{depth},{new}"]
    choices = [[(switch, 0), (switch, 1)] for switch in _SWITCHES if switch in usage]
    settings = [[*work, *itertools.chain(*chosen)] for chosen in itertools.product(*choices)]
    return fastest([functools.partial(_speed, program, each) for each in settings])

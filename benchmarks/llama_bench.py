"""Times a GGUF file with a `llama-bench` program: llama.cpp's own, or a fork's."""

import functools
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import STORE, errors, llama_cpp
from benchmarks.workloads import PROSE, THREADS, Checked, Measure, fastest

_SWITCHES = ("--flash-attn", "--run-time-repack")
"""Each that a program has is tried on and off."""
_HEADER_BYTES = 20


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
    settings: dict[Measure, tuple[tuple[str, int], ...]] = {
        functools.partial(_speed, program, [*work, *itertools.chain(*chosen)]): chosen
        for chosen in itertools.product(*choices)
    }
    best, scorer = fastest(list(settings)), program.with_name("llama-perplexity")
    if not prompt or size not in errors.SIZES or not scorer.exists():
        return best
    return Checked(best, functools.partial(_error, scorer, size, kind, dict(settings[best])))


def _error(scorer: Path, size: str, kind: str, switches: dict[str, int]) -> float:
    """The program saves each row of log-probabilities as a float32 step and minimum, and a uint16 for each token."""
    with tempfile.TemporaryDirectory(dir=STORE) as scratch:
        text, saved = Path(scratch, "prose.txt"), Path(scratch, "logits")
        text.write_text(PROSE)
        flags = ["-m", llama_cpp.model_file(size, kind), "-f", text, "-c", errors.WINDOW, "--chunks", 1, "--no-escape"]
        flags += ["-fa", "on" if switches["--flash-attn"] else "off", *["-rtr"] * switches.get("--run-time-repack", 0)]
        llama_cpp.run(scorer, *flags, "--kl-divergence-base", saved, folder=scratch)
        ids = np.fromfile(saved, np.int32, errors.WINDOW, offset=_HEADER_BYTES)
        rows = np.fromfile(saved, np.uint16, offset=_HEADER_BYTES + ids.nbytes).reshape(len(ids[errors.SCORED]), -1)
    assert ids.tolist() == errors.prose_ids(size)
    steps, minimums = rows[:, :4].copy().view(np.float32).T
    codes = rows[range(len(rows)), 4 + ids[errors.SCORED]]
    return errors.of_logprobs(size, steps * codes + minimums)

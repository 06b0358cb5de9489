"""Time and peak memory as the work grows. Each case runs in a new process."""

import multiprocessing
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import STORE
from benchmarks.ours import COMMAND, SMALL
from benchmarks.workloads import PROSE, timed, token_ids


def _generate(prompt: int, sequences: int, new: int) -> tuple[float, int]:
    import pipelines

    model = pipelines.load(SMALL)
    model.generate(token_ids(1), max_new_tokens=1)
    prompts = [token_ids(prompt, seed + 1) for seed in range(sequences)]
    seconds = timed(lambda: model.generate(prompts, max_new_tokens=new, ignore_eos=True))()
    return seconds, int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _embed(lines: int) -> tuple[float, int]:
    import resource

    words = PROSE.split()
    with tempfile.TemporaryDirectory(dir=STORE) as folder:
        Path(folder, "in.txt").write_text("".join(" ".join(words[i % 5000 :][:8]) + "\n" for i in range(lines)))
        command = [*COMMAND, "embed", "--input-file", "in.txt", "--output-file", "out.npy"]
        seconds = timed(lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True))()
    return seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss


def report() -> None:
    cases = {
        "A prompt of 30 tokens, 32 new": (_generate, 30, 1, 32),
        "A prompt of 800 tokens": (_generate, 800, 1, 1),
        "A prompt of 8,000 tokens": (_generate, 8000, 1, 1),
        "4 sequences, 32 tokens in and 64 out": (_generate, 32, 4, 64),
        "40 sequences, 32 tokens in and 64 out": (_generate, 32, 40, 64),
        "`embed` on 5,000 lines": (_embed, 5000),
        "`embed` on 50,000 lines": (_embed, 50000),
    }
    print("| Work | Seconds | Peak memory, MiB |\n|---|--:|--:|")
    for name, case in cases.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, kibibytes = process.submit(*case).result()  # type: ignore[arg-type]
        print(f"| {name} | {seconds:.2f} | {kibibytes / 1024:.0f} |", flush=True)

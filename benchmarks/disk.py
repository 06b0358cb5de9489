"""What the disk cache saves, and what it costs."""

import atexit
import itertools
import os
import shutil
import tempfile
import time
from pathlib import Path

import pipelines
from benchmarks import STORE
from benchmarks.ours import SMALL, decoding_speed
from benchmarks.workloads import DECODE, DEPTH, LONG_DEPTH, PREFILL, Measure, rate, timed, token_ids


def _folder() -> Path:
    folder = tempfile.mkdtemp(dir=STORE)
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


def _forget_files(folder: Path) -> None:
    """As after a reboot, the system has no copy of them in memory."""
    os.sync()
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def long_prompt(*, on_disk: bool) -> Measure:
    """Seconds to the first token, with nothing in memory. The warm-up writes the prompt to the disk."""
    folder, prompt = _folder(), token_ids(LONG_DEPTH)
    model = pipelines.load(SMALL, disk_cache=folder if on_disk else None)

    def measure() -> float:
        time.sleep(1)  # The last step's pages are still being written.
        model.reset_cache()
        _forget_files(folder)
        return timed(lambda: model.generate(prompt, max_new_tokens=1))()

    return measure


def writing(*, on_disk: bool, decodes: bool) -> Measure:
    """Tokens a second, in or after a prompt that is new each time. A step's pages are written during the next steps."""
    length = PREFILL if decodes else DEPTH
    model, seeds = pipelines.load(SMALL, disk_cache=_folder() if on_disk else None), itertools.count()

    def answer(tokens: int) -> pipelines.Completion:
        return model.generate(token_ids(length, next(seeds)), max_new_tokens=tokens, ignore_eos=True)

    return (lambda: decoding_speed(answer(DECODE + 1))) if decodes else rate(length, lambda: answer(1))

"""Holds a random model against NumPy on each device, and times it. Needs neither a network nor torch."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from max import driver

from pipelines.bundle import cache
from pipelines.doctor.random_llama import RandomLlama, Sizes
from pipelines.library.language_model import LanguageModel
from pipelines.library.text_encoder import TextEncoder
from pipelines.options import LoadOptions
from pipelines.runtime.generator import HostedGenerator
from pipelines.runtime.host import HOST, find
from pipelines.system import cores

_PROMPT = 300
"""Tokens: more than one segment of keys."""
_NEW = 32
_ROUNDS = 3
_TOLERANCES = {"bfloat16": 1e-4, "q8_0": 0.1}
"""Of the errors' root mean square, as a share of the values'. Rounding to eight bits costs about half of the second."""


@dataclass(frozen=True)
class Finding:
    name: str
    passed: bool
    text: str


class Mismatch(Exception):
    pass


def run_checks(sizes: Sizes) -> Iterator[Finding]:
    with saved(RandomLlama(sizes)) as trial:
        checks: dict[str, Callable[[], str]] = {}
        for encoding in _TOLERANCES:
            checks[f"CPU, {encoding}"] = functools.partial(trial.against_numpy, encoding)
        for threads in thread_counts():
            checks[f"{threads} thread{'s' * (threads > 1)}"] = functools.partial(trial.on_threads, threads)
        for number in range(driver.accelerator_count()):
            if driver.Accelerator(number).api != "metal":  # Graphs are compiled only for NVIDIA's and AMD's.
                checks[f"GPU {number}"] = functools.partial(trial.on_device, devices=f"gpu:{number}")
        for name, check in checks.items():
            try:
                yield Finding(name, True, check())
            except Mismatch as error:
                yield Finding(name, False, str(error))
            except Exception as error:  # Whatever a new machine provokes belongs in the report.
                yield Finding(name, False, f"{type(error).__name__}: {error}")


def thread_counts() -> list[int]:
    most = cores.most_threads()
    return sorted({*(2**power for power in range(most.bit_length())), cores.usual_threads(), most})


@contextlib.contextmanager
def saved(llama: RandomLlama) -> Iterator["Trial"]:
    """Afterwards its packed weights leave the cache. Its graphs stay, for the next time."""
    with tempfile.TemporaryDirectory() as folder:
        llama.save(Path(folder))
        try:
            yield Trial(llama, folder)
        finally:
            for entry in cache.entries_of(folder):
                if entry.manifest and entry.manifest.contents:
                    cache.remove(entry)


class Trial:
    """Each check says what it found, or raises `Mismatch`."""

    def __init__(self, llama: RandomLlama, folder: str) -> None:
        self._folder = folder
        self._ids = np.random.default_rng(0).integers(llama.sizes.vocabulary, size=_PROMPT).tolist()
        self._states, self._expected = llama.forward(self._ids)
        self._on_one_thread: np.ndarray | None = None

    def against_numpy(self, encoding: str) -> str:
        return _compare("logits", self._logits(self._load(encoding)), self._expected, encoding)

    def on_threads(self, threads: int) -> str:
        """The first call sets the bits that the others must give."""
        model = self._load("q8_0", threads=threads)
        logits = self._logits(model)
        if self._on_one_thread is None:
            self._on_one_thread = logits
        if not np.array_equal(logits, self._on_one_thread):
            raise Mismatch("its logits are not those of one thread")
        return f"q8_0 {self._speeds(model)}"

    def on_device(self, **options: Any) -> str:
        """Also what only a GPU does: feeding tokens back, copying pages for beams, and replaying a graph."""
        hosted = self._host("bfloat16", **options)
        model = LanguageModel(hosted, None)
        found = _compare("logits", self._logits(model), self._expected, "bfloat16")
        prompt, on_cpu = self._ids[:40], self._load("bfloat16")
        for beams in (1, 3):
            ours, theirs = (
                each.generate(prompt, max_new_tokens=_NEW, ignore_eos=True, num_beams=beams).token_ids
                for each in (model, on_cpu)
            )
            if ours != theirs:
                raise Mismatch(f"with num_beams={beams}, its tokens are not the CPU's")
        encoder = TextEncoder(hosted, None, _PROMPT, granularity=32)
        for length in (64, 40):
            (states,) = encoder.encode([self._ids[:length]])
            _compare("encoded states", states, self._states[:length], "bfloat16")
        return f"{found}; bfloat16 {self._speeds(model)}"

    def _host(self, encoding: str, **options: Any) -> HostedGenerator:
        settings = LoadOptions.from_keywords({"quantization_encoding": encoding, "prefix_cache": False, **options})
        hosted = HOST.load(find(self._folder, settings), settings)
        assert isinstance(hosted, HostedGenerator)
        return hosted

    def _load(self, encoding: str, **options: Any) -> LanguageModel:
        return LanguageModel(self._host(encoding, **options), None)

    def _logits(self, model: LanguageModel) -> np.ndarray:
        """From a prompt, a few tokens and a single one, which each have kernels of their own."""
        with model.sequence() as sequence:
            chunks = self._ids[:-25], self._ids[-25:-5], self._ids[-5:-1], self._ids[-1:]
            return np.concatenate([sequence.forward(chunk, all_logits=True).logits for chunk in chunks])

    def _speeds(self, model: LanguageModel) -> str:
        def seconds(prompt: list[int], new: int) -> float:
            began = time.perf_counter()
            model.generate(prompt, max_new_tokens=new, ignore_eos=True)
            return time.perf_counter() - began

        prefill = _PROMPT / min(seconds(self._ids, 1) for _ in range(_ROUNDS))
        decode = _NEW / min(seconds(self._ids[:1], _NEW) for _ in range(_ROUNDS))
        return f"prefill {prefill:.0f} tokens/s, decode {decode:.0f} tokens/s"


def _compare(what: str, found: np.ndarray, expected: np.ndarray, encoding: str) -> str:
    """By the row that differs most."""
    error = (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
    text = f"{what} differ from NumPy's by {error:.1e} of their size (at most {_TOLERANCES[encoding]:.0e})"
    if not error <= _TOLERANCES[encoding]:
        raise Mismatch(text)
    return text

"""Guessing ahead: ours and llama.cpp's. Each call of a measure answers the next question."""

import functools
import itertools
import re
from collections.abc import Iterator
from unittest import mock

from benchmarks import SMOL, llama_cpp
from benchmarks.ours import decoding_speed, load
from benchmarks.workloads import QUESTIONS, STEPS, THREADS, Measure, fastest, token_ids
from pipelines.engine.speculative import estimates, proposer

_NEW_TOKENS = {"135M": 128, "360M": 128, "1.7B": 64}
_CHAT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
"""What SmolLM2's template writes. Both engines get this text."""


def _prompts() -> Iterator[str]:
    return itertools.cycle(map(_CHAT.format, QUESTIONS))


def answers(size: str, draft: str, temperature: float, kind: str | None = None) -> Measure:
    """`draft` may be another size of SmolLM2."""
    model, prompts = load(size, kind, draft=SMOL.format(draft) if draft in _NEW_TOKENS else draft), _prompts()
    generate = functools.partial(model.generate, raw=True, max_new_tokens=_NEW_TOKENS[size], temperature=temperature)
    seeds = itertools.count()
    return lambda: decoding_speed(generate(next(prompts), seed=next(seeds)))


def round_of_guesses(size: str, kind: str, guesses: int) -> Measure:
    """Seconds to make and check so many. With random weights none holds, so the proposer is told that all pay."""
    mock.patch.multiple(proposer, _LONGEST_GUESS=guesses, _PLAIN_EVERY=10**9).start()
    mock.patch.object(proposer, "PromptLookup").start().return_value.guess.return_value = []
    mock.patch.object(estimates.Odds, "note").start()
    mock.patch.object(estimates.PassCosts, "note_model").start()
    mock.patch.object(estimates, "_USUAL_CHANCES", [1.0] * 6).start()
    model = load(size, kind, draft="built-in")
    counts = model._hosted.statistics  # noqa: SLF001

    def reply(length: int) -> tuple[float, int]:
        before = counts().guessed_tokens
        seconds = model.generate(token_ids(1), max_new_tokens=length, ignore_eos=True).timing.total_s
        return seconds, counts().guessed_tokens - before

    def measure() -> float:
        """A reply's last rounds have fewer guesses, so those of a short reply are taken off."""
        (short, few), (long, many) = reply(guesses + 2), reply(guesses + 2 + STEPS)
        assert many - few >= guesses * STEPS and not counts().accepted_tokens
        return (long - short) / STEPS

    return measure


def random_tokens(draft: str) -> Measure:
    """Sampled so hot that hardly any guess can hold."""
    model, seeds = load("360M", draft=draft), itertools.count()
    generate = functools.partial(model.generate, token_ids(32), max_new_tokens=128, temperature=3, ignore_eos=True)
    return lambda: decoding_speed(generate(seed=next(seeds)))


def llama_cpp_answers(size: str, draft: str, kind: str | None) -> Measure:
    """With the draft as Q8_0, as we have it, and at the best of three lengths of guess."""
    files = "-m", llama_cpp.model_file(size, kind or "F16"), "-md", llama_cpp.model_file(draft, "Q8_0")
    work = "--spec-type", "draft-simple", "-t", THREADS, "-c", 512, "-n", _NEW_TOKENS[size], "--temp", 0

    def speed(setting: tuple[int, float], prompt: str) -> float:
        longest, least_chance = setting
        guessing = "--spec-draft-n-max", longest, "--spec-draft-p-min", least_chance
        output = llama_cpp.run(llama_cpp.tool("llama-speculative-simple"), *files, *work, *guessing, "-p", prompt)
        return float(re.findall(r"decoded .* speed: *([\d.]+)", output)[0])

    settings = (3, 0), (5, 0.4), (7, 0.6)
    trials: list[Measure] = [functools.partial(speed, each, _CHAT.format(QUESTIONS[2])) for each in settings]
    best, prompts = settings[trials.index(fastest(trials))], _prompts()
    return lambda: speed(best, next(prompts))

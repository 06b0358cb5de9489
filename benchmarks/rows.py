"""What is compared with what, and the ratio that each row aims at."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from benchmarks import limits, ours, peers
from benchmarks.workloads import CLIENTS, DECODE, DEPTH, PREFILL, Measure

Contender = Callable[[], Measure]


@dataclass(frozen=True)
class Goal:
    target: float
    peers: Mapping[str, Contender]
    """The best of them counts."""


@dataclass(frozen=True)
class Row:
    work: str
    ours: Contender
    goals: list[Goal]
    unit: str = "tokens/s"
    """In seconds, a target is the most that the ratio may be; otherwise the least."""
    cold: bool = False
    """Takes a minute each time, so it runs once, without a warm-up."""


def _llama(target: float, kind: str, size: str = "135M", **lengths: int) -> Goal:
    return Goal(target, {f"llama.cpp {kind}": partial(peers.llama, kind, size, **lengths)})


def _ctranslate2(precision: str, **lengths: int) -> dict[str, Contender]:
    return {f"CTranslate2 {precision}": partial(peers.ctranslate2_generate, precision, **lengths)}


def _flan(work: str, requests: int, beams: int) -> Row:
    goal = Goal(1.2, {"CTranslate2 float32": partial(peers.ctranslate2_translate, requests, beams)})
    return Row(f"flan-t5-small, {work}", partial(ours.translate, requests, beams), [goal])


_BATCHED = {"llama.cpp F16": peers.llama_batched, **_ctranslate2("float32", new=DECODE, sequences=CLIENTS)}
_SCORERS = {"CTranslate2 float32": peers.ctranslate2_score, "transformers": peers.transformers_score}
_EMBEDDERS = {"ONNX Runtime": peers.onnx_runtime, "sentence-transformers": peers.sentence_transformers}
_SAMPLED = partial(ours.decode, temperature=1.0, top_p=0.9, seed=0)

ROWS = {
    "decode": Row("Decode, 16-bit", ours.decode, [_llama(1.25, "F16", new=DECODE)]),
    "decode-360m": Row("Decode, 16-bit, 360M", partial(ours.decode, "360M"), [_llama(1.25, "F16", "360M", new=DECODE)]),
    "decode-1.7b": Row(
        "Decode, 16-bit, 1.7B", partial(ours.weights_read, "1.7B"), [Goal(0.8, {"Memory": limits.bandwidth})], "GB/s"
    ),
    "decode-q8": Row("Decode, q8_0", partial(ours.decode, kind="Q8_0"), [_llama(1.5, "Q8_0", new=DECODE)]),
    "decode-q4": Row("Decode, q4_0", partial(ours.decode, kind="Q4_0"), [_llama(1.25, "Q4_0", new=DECODE)]),
    "depth": Row(
        "Decode at depth 2,048", partial(ours.decode, depth=DEPTH), [_llama(1.5, "F16", new=DECODE, depth=DEPTH)]
    ),
    "prefill": Row(
        "Prefill of 512, 16-bit",
        ours.prefill,
        [_llama(1.4, "F16", prompt=PREFILL), Goal(1.0, _ctranslate2("float32", prompt=PREFILL))],
    ),
    "prefill-q8": Row(
        "Prefill of 512, q8_0",
        partial(ours.prefill, "Q8_0"),
        [_llama(1.8, "Q8_0", prompt=PREFILL), Goal(1.0, _ctranslate2("int8", prompt=PREFILL))],
    ),
    "prefill-q4": Row("Prefill of 512, q4_0", partial(ours.prefill, "Q4_0"), [_llama(1.5, "Q4_0", prompt=PREFILL)]),
    "clients": Row("16 clients decoding over HTTP", ours.clients, [Goal(1.8, _BATCHED)]),
    "score": Row("Scoring 512 tokens with echo", ours.score, [Goal(1.3, _SCORERS)]),
    "sampling": Row(
        "Sampling with top-p and logprobs", partial(_SAMPLED, logprobs=5), [Goal(0.9, {"Greedy": ours.decode})]
    ),
    "speculation": Row(
        "Rewriting a file, speculation on",
        partial(ours.rewrite, speculate=True),
        [Goal(2.0, {"Speculation off": partial(ours.rewrite, speculate=False)})],
    ),
    "failed-guesses": Row(
        "Sampled text, speculation on", partial(_SAMPLED, speculate=True), [Goal(0.97, {"Speculation off": _SAMPLED})]
    ),
    "embed": Row("MiniLM, texts of mixed length", ours.embed, [Goal(1.2, _EMBEDDERS)], "texts/s"),
    "t5": _flan("one greedy request", 1, 1),
    "t5-beams": _flan("16 requests with 4 beams", 16, 4),
    "start": Row(
        "Process start to first token",
        ours.first_token,
        [Goal(2.5, {"import max.engine": partial(ours.first_output, sys.executable, "-c", "import max.engine")})],
        "s",
    ),
    "first-answer": Row(
        "First answer, empty caches",
        partial(ours.first_token, empty_caches=True),
        [Goal(4.0, {"Compiling one op": ours.compile_one_op})],
        "s",
        cold=True,
    ),
    "choices": Row(
        "Four choices after 400 tokens",
        ours.four_choices,
        [Goal(0.4, {"No prefix cache": partial(ours.four_choices, "--no-prefix-cache")})],
        "s",
    ),
    "snapshot": Row(
        "2,000 tokens from a snapshot",
        partial(ours.long_prompt, restores=True),
        [Goal(0.1, {"Computing them": partial(ours.long_prompt, restores=False)})],
        "s",
    ),
}

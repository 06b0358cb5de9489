"""What is compared with what, and the ratio that each row aims at."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import adapters, disk, drafts, encoders, limits, ours, peers
from benchmarks.avx2 import has_bfloat16
from benchmarks.llama_bench import at_best_settings
from benchmarks.workloads import (
    CLIENTS,
    DECODE,
    DEPTH,
    LENGTHS,
    LONG_DEPTH,
    LONG_PROMPT,
    MINILM,
    MODERNBERT,
    QUESTIONS,
    RERANKER,
    Measure,
)

Contender = Callable[[], Measure]
Programs = Mapping[str, Path | None]

LLAMA_CPP = "llama.cpp"
_FILES = {
    "135M": ("F16", "Q8_0", "Q4_0", "Q4_K_M"),
    "1.7B": ("F16", "Q4_K_M", "Q5_K_M", "IQ4_XS"),
    "Granite": ("F16", "Q4_K_M"),
    "Experts": ("Q8_0", "Q4_K_M"),
    "Mamba2": ("Q8_0", "Q4_K_M"),
    "DeltaNet": ("Q8_0", "Q4_K_M"),
}
_PREFILL_TARGETS = {
    ("135M", "Q8_0"): (1.4, 1.6),
    ("135M", "Q4_0"): (1.4, 1.6),
    ("135M", "Q4_K_M"): (1.8, 1.6),
    ("1.7B", "Q4_K_M"): (1.7, 1.7),
    ("1.7B", "Q5_K_M"): (1.8, 1.6),
    ("1.7B", "IQ4_XS"): (1.8, 1.6),
}
_OVER_LLAMA_CPP = {"prefill-135m-f16": 1.4, "prefill-135m-q8_0": 1.8, "prefill-135m-q4_0": 1.5, "decode-135m-q8_0": 1.5}
"""Higher targets, beside llama.cpp alone."""
_CTRANSLATE2_PRECISIONS = {"prefill-135m-f16": "float32", "prefill-135m-q8_0": "int8"}
_OPENVINO_FILES = {("135M", "F16"), ("135M", "Q8_0"), ("135M", "Q4_0"), ("1.7B", "F16"), ("1.7B", "Q4_K_M")}
"""It reads neither the other files' types nor their architectures."""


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
    cycle: int = 1
    """Its measures go through so many inputs, one in each round."""

    def rounds(self, wanted: int) -> int:
        return 1 if self.cold else math.ceil(wanted / self.cycle) * self.cycle


def _llama_benches(programs: Programs, size: str, kind: str, **lengths: int) -> dict[str, Contender]:
    return {name: partial(at_best_settings, path, size, kind, **lengths) for name, path in programs.items()}


def _target(with_bfloat16: float, without: float) -> float:
    """Peers gain most from those instructions."""
    return with_bfloat16 if has_bfloat16() else without


def _prefillers(programs: Programs, size: str, kind: str, prompt: int) -> dict[str, Contender]:
    found = _llama_benches(programs, size, kind, prompt=prompt)
    if (size, kind) in _OPENVINO_FILES:
        found["OpenVINO GenAI"] = partial(peers.openvino_prefill, size, kind, prompt)
    return found


def _file_rows(programs: Programs, size: str, kind: str) -> dict[str, Row]:
    """Prefill and decoding, with the same GGUF file for every engine."""
    prompt, new = LENGTHS[size]
    if size == "Mamba2":  # ik_llama.cpp does not have its architecture.
        programs = {LLAMA_CPP: programs[LLAMA_CPP]}
    prefillers, decoders = _prefillers(programs, size, kind, prompt), _llama_benches(programs, size, kind, new=new)
    prefill = partial(ours.prefill, size, kind, prompt)
    found = {}
    for work, measure, target, benches in (
        ("prefill", prefill, _target(*_PREFILL_TARGETS.get((size, kind), (1.2, 1.2))), prefillers),
        (
            "decode",
            partial(ours.decode, size, kind),
            1.25 if size == "135M" or (size == "1.7B" and kind != "F16") else 1.05,
            decoders,
        ),
    ):
        name = f"{work}-{size}-{kind}".lower()
        goals = [Goal(target, benches)]
        if name in _OVER_LLAMA_CPP:
            goals.append(Goal(_OVER_LLAMA_CPP[name], {LLAMA_CPP: benches[LLAMA_CPP]}))
        if name in _CTRANSLATE2_PRECISIONS:
            goals.append(Goal(1.0, _ctranslate2(_CTRANSLATE2_PRECISIONS[name], prompt=prompt)))
        found[name] = Row(f"{work.title()}, {size} {kind}", measure, goals)
    if kind == "F16":
        in_int16, goal = partial(prefill, quantization_encoding="int16"), Goal(_target(0.9, 1.4), prefillers)
        found[f"prefill-{size}-int16".lower()] = Row(f"Prefill, {size} F16 as int16", in_int16, [goal])
    return found


def _ctranslate2(precision: str, **lengths: int) -> dict[str, Contender]:
    return {f"CTranslate2 {precision}": partial(peers.ctranslate2_generate, precision, **lengths)}


def _flan(work: str, requests: int, beams: int) -> Row:
    goal = Goal(_target(1.8, 1.6), {"CTranslate2 float32": partial(peers.ctranslate2_translate, requests, beams)})
    return Row(f"flan-t5-small as int16, {work}", partial(ours.translate, requests, beams), [goal])


def _encoder_row(work: str, name: str, encoding: str) -> Row:
    engines = {
        "sentence-transformers": encoders.sentence_transformers,
        "ONNX Runtime": encoders.onnx_runtime,
        "OpenVINO": encoders.openvino,
    }
    goal = Goal(_target(1.0, 1.4), {label: partial(engine, name) for label, engine in engines.items()})
    if encoding == "q8_0":
        goal = Goal(1.3, {"ONNX Runtime int8": partial(encoders.onnx_runtime, name, int8=True)})
    return Row(work, partial(ours.encode, name, encoding), [goal], "texts/s")


def _encoder_rows(row: str, work: str, name: str) -> dict[str, Row]:
    return {row: _encoder_row(work, name, "auto"), f"{row}-q8_0": _encoder_row(f"{work} as q8_0", name, "q8_0")}


_BATCHED = {"llama.cpp F16": peers.llama_batched, **_ctranslate2("float32", new=DECODE, sequences=CLIENTS)}
_SCORERS = {"CTranslate2 float32": peers.ctranslate2_score, "transformers": peers.transformers_score}
_SAMPLED = partial(ours.decode, temperature=1.0, top_p=0.9, seed=0)
_IMPORT = Goal(2.5, {"import max.engine": partial(ours.first_output, sys.executable, "-c", "import max.engine")})

_OTHER_ROWS = {
    "decode-1.7b": Row(
        "Decode, 1.7B bfloat16", partial(ours.weights_read, "1.7B"), [Goal(0.8, {"Memory": limits.bandwidth})], "GB/s"
    ),
    "clients": Row("16 clients decoding over HTTP", ours.clients, [Goal(1.8, _BATCHED)]),
    "clients-q8_0": Row(
        "16 clients decoding over HTTP, Q8_0",
        partial(ours.clients, kind="Q8_0"),
        [Goal(2.5, {"llama.cpp's server": partial(peers.llama_server, "135M", "Q8_0")})],
    ),
    "score": Row("Scoring 512 tokens with echo, as int16", ours.score, [Goal(_target(1.8, 1.6), _SCORERS)]),
    "sampling": Row(
        "Sampling with top-p and logprobs", partial(_SAMPLED, logprobs=5), [Goal(0.9, {"Greedy": ours.decode})]
    ),
    "schema": Row("JSON under a schema", ours.constrained, [Goal(0.9, {"Free text": ours.decode})]),
    "tool-call": Row(
        "A tool call, Granite",
        partial(ours.call_tool, constrained=True),
        [Goal(0.9, {"Free text": partial(ours.call_tool, constrained=False)})],
    ),
    "speculation": Row(
        "Rewriting a file, speculation on",
        partial(ours.rewrite, speculate=True),
        [Goal(2.0, {"Speculation off": partial(ours.rewrite, speculate=False)})],
    ),
    "failed-guesses": Row(
        "Sampled text, speculation on", partial(_SAMPLED, speculate=True), [Goal(0.97, {"Speculation off": _SAMPLED})]
    ),
    **_encoder_rows("embed", "MiniLM", MINILM),
    **_encoder_rows("rerank", "MiniLM reranker", RERANKER),
    **_encoder_rows("modernbert", "ModernBERT", MODERNBERT),
    "rerank-int16": _encoder_row("MiniLM reranker as int16", RERANKER, "int16"),
    "modernbert-int16": _encoder_row("ModernBERT as int16", MODERNBERT, "int16"),
    "t5": _flan("one greedy request", 1, 1),
    "t5-beams": _flan("16 requests with 4 beams", 16, 4),
    "start": Row("Process start to first token", ours.first_token, [_IMPORT], "s"),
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


def _drafted(
    work: str, size: str, target: float, draft: str = "auto", temperature: float = 0, kind: str | None = None
) -> Row:
    answers = partial(drafts.answers, size, temperature=temperature, kind=kind)
    goals = [Goal(target, {"No draft": partial(answers, "none")})]
    if draft != "auto":
        goals.append(Goal(1.2, {"llama.cpp, same draft": partial(drafts.llama_cpp_answers, size, draft, kind)}))
    name = f"{size} {kind}" if kind else size
    return Row(f"{name}, {work}", partial(answers, draft), goals, cycle=len(QUESTIONS))


def _undisturbed(work: str, measure: Callable[..., Measure]) -> Row:
    """Where the default draft has little to gain, and must cost nothing."""
    return Row(work, partial(measure, draft="auto"), [Goal(0.97, {"No draft": partial(measure, draft="none")})])


_DRAFT_ROWS = {
    "draft-360m": _drafted("default draft", "360M", 1.6),
    "draft-1.7b": _drafted("default draft", "1.7B", 1.9),
    "draft-360m-sampled": _drafted("default draft, temperature 0.8", "360M", 1.35, temperature=0.8),
    "draft-1.7b-sampled": _drafted("default draft, temperature 0.8", "1.7B", 1.35, temperature=0.8),
    "draft-model": _drafted("with 135M as its draft", "1.7B", 2.4, draft="135M"),
    "draft-model-q4_k_m": _drafted("with 135M as its draft", "1.7B", 1.9, draft="135M", kind="Q4_K_M"),
    "four-rows": Row(
        "1.7B Q4_K_M, a pass over four rows",
        partial(ours.step, "1.7B", "Q4_K_M", rows=4),
        [Goal(1.2, {"One row": partial(ours.step, "1.7B", "Q4_K_M")})],
        "s",
    ),
    "draft-built-in": Row(
        "DeltaNet-4B Q4_K_M, three built-in guesses and their check",
        partial(drafts.round_of_guesses, "DeltaNet-4B", "Q4_K_M", 3),
        [Goal(1.5, {"A plain step": partial(ours.step, "DeltaNet-4B", "Q4_K_M")})],
        "s",
    ),
    "draft-135m": _drafted("by default", "135M", 0.97),
    "draft-random": _undisturbed("360M, random tokens", drafts.random_tokens),
    "draft-clients": _undisturbed("360M, 16 clients", partial(ours.clients, "360M", new=32)),
    "draft-first-answer": Row(
        "360M, first answer with its draft",
        partial(ours.first_token, "360M", empty_caches=True),
        [Goal(1.3, {"No draft": partial(ours.first_token, "360M", draft="none", empty_caches=True)})],
        "s",
        cold=True,
    ),
    "draft-start": Row("360M, start with its draft", partial(ours.first_token, "360M"), [_IMPORT], "s"),
}


def _adapted(work: str, size: str, sequences: int, prompt: int = 1, new: int = DECODE) -> Row:
    batch = partial(adapters.batch, size, sequences, prompt, new)
    goal = Goal(0.8, {"The base": partial(batch, adapted=False)})
    return Row(f"Four adapters, {size}, {work}", partial(batch, adapted=True), [goal])


_ADAPTER_ROWS = {
    "adapters": _adapted("16 sequences decoding", "135M", 16),
    "adapters-few": _adapted("4 sequences decoding", "135M", 4),
    "adapters-360m": _adapted("4 sequences decoding", "360M", 4),
    "adapters-prefill": _adapted("4 prompts of 128", "135M", 4, prompt=128, new=1),
}


def _while_writing(work: str, *, decodes: bool) -> Row:
    measure = partial(disk.writing, decodes=decodes)
    goal = Goal(0.95, {"No disk cache": partial(measure, on_disk=False)})
    return Row(f"{work}, writing to the disk cache", partial(measure, on_disk=True), [goal])


_DISK_ROWS = {
    "disk": Row(
        "8,000 tokens from the disk cache",
        partial(disk.long_prompt, on_disk=True),
        [Goal(0.1, {"Computing them": partial(disk.long_prompt, on_disk=False)})],
        "s",
    ),
    "disk-decode": _while_writing("Decode", decodes=True),
    "disk-prefill": _while_writing("Prefill", decodes=False),
}


def _long_rows(programs: Programs) -> dict[str, Row]:
    prefill = Goal(1.2, _llama_benches(programs, "135M", "F16", prompt=LONG_DEPTH))
    decode = Goal(1.3, _llama_benches(programs, "135M", "F16", new=DECODE, depth=LONG_DEPTH))
    work, prefillers = "A prompt of 6,000, 135M Q8_0", _prefillers(programs, "135M", "Q8_0", LONG_PROMPT)
    by_default = partial(ours.prefill, "135M", "Q8_0", LONG_PROMPT)
    in_bytes = partial(by_default, kv_cache_dtype="q8_0")
    return {
        "long-prompt": Row(work, by_default, [Goal(_target(1.1, 1.4), prefillers)]),
        "long-prompt-q8_0": Row(f"{work}, q8_0 cache", in_bytes, [Goal(_target(1.5, 1.6), prefillers)]),
        "long-prefill": Row("Prefill to 8,000, float16 cache", ours.long_prefill, [prefill]),
        "long-decode": Row("Decode at depth 8,000, float16 cache", ours.long_decode, [decode]),
    }


def all_rows(forks: Mapping[str, Path]) -> dict[str, Row]:
    """`forks` are further llama-bench programs, by name."""
    programs = {LLAMA_CPP: None, **forks}
    rows: dict[str, Row] = {}
    for size, kinds in _FILES.items():
        for kind in kinds:
            rows |= _file_rows(programs, size, kind)
    medium = Goal(1.25, _llama_benches(programs, "360M", "F16", new=DECODE))
    rows["decode-360m"] = Row("Decode, 360M F16", partial(ours.decode, "360M", "F16"), [medium])
    deep = Goal(1.5, _llama_benches(programs, "135M", "F16", new=DECODE, depth=DEPTH))
    rows["depth"] = Row("Decode at depth 2,048", partial(ours.decode, kind="F16", depth=DEPTH), [deep])
    return rows | _OTHER_ROWS | _DRAFT_ROWS | _ADAPTER_ROWS | _DISK_ROWS | _long_rows(programs)

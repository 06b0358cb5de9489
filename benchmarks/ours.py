"""max-pipelines, through its public interface. Each function sets a piece of work up and returns its measure."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pipelines
from benchmarks import GRANITE, SMOL, STORE, errors, llama_cpp
from benchmarks import workloads as work
from benchmarks.clients import Post, start_server, streaming_clients
from benchmarks.workloads import Checked, Measure, rate, timed, token_ids

SMALL = SMOL.format("135M")
COMMAND = (sys.executable, "-m", "pipelines")
_ONE_OP = """
from max import driver, engine
from max.dtype import DType
from max.graph import DeviceRef, Graph, TensorType
graph = Graph("one", lambda x: x + x, [TensorType(DType.float32, ["n"], DeviceRef.CPU())])
engine.InferenceSession(devices=[driver.CPU()]).compile(graph)
"""


def _model(size: str, kind: str | None) -> Path | str:
    """With a `kind`, the very file that llama.cpp reads."""
    return llama_cpp.model_file(size, kind) if kind else SMOL.format(size)


def load(size: str = "135M", kind: str | None = None, draft: str = "none", **options: Any) -> pipelines.LanguageModel:
    return pipelines.load(_model(size, kind), prefix_cache=False, draft=draft, **options)


def decoding_speed(completion: pipelines.Completion) -> float:
    return (len(completion.token_ids) - 1) / (completion.timing.total_s - completion.timing.first_token_s)


def decode(
    size: str = "135M", kind: str | None = None, *, depth: int = 1, speculate: bool = False, **options: Any
) -> Measure:
    model, new = load(size, kind, speculate=speculate), work.LENGTHS[size][1]
    return lambda: decoding_speed(model.generate(token_ids(depth), max_new_tokens=new + 1, ignore_eos=True, **options))


def step(size: str, kind: str, rows: int = 1) -> Measure:
    """Seconds for a pass of decoding, with one row for each sequence."""
    model, prompts = load(size, kind), [token_ids(1, seed) for seed in range(rows)]
    return lambda: 1 / decoding_speed(model.generate(prompts, max_new_tokens=work.STEPS, ignore_eos=True)[0])


def call_tool(*, constrained: bool) -> Measure:
    """Tokens a second within a call's arguments, or in free text."""
    model, new = pipelines.load(GRANITE, prefix_cache=False, draft="none"), work.LENGTHS["Granite"][1]
    city = {"type": "object", "properties": {"name": {"type": "string"}, "people": {"type": "integer"}}}
    cities = {"type": "array", "items": city | {"required": ["name", "people"]}, "minItems": new}
    tool = {"name": "save", "parameters": {"type": "object", "properties": {"cities": cities}, "required": ["cities"]}}
    options = {"tools": [tool], "tool_choice": "required"} if constrained else {"ignore_eos": True}
    return lambda: decoding_speed(model.generate("Save the largest cities.", max_new_tokens=new + 1, **options))


def constrained() -> Measure:
    """Tokens a second within a JSON schema, on the model where a mask weighs most."""
    model, schema = load(), {"type": "array", "items": {"type": "string"}, "minItems": work.DECODE}
    return lambda: decoding_speed(model.generate(token_ids(1), max_new_tokens=work.DECODE + 1, json_schema=schema))


def weights_read(size: str) -> Measure:
    """GB/s while decoding: each token reads all the weights once."""
    from huggingface_hub import hf_hub_download

    speed = decode(size)
    weights = Path(hf_hub_download(SMOL.format(size), "model.safetensors")).stat().st_size
    return lambda: speed() * weights / 1e9


def _checked(measure: Measure, model: pipelines.LanguageModel, size: str) -> Measure:
    def error() -> float:
        scored = model.generate(errors.prose_ids(size), max_new_tokens=0, echo=True, logprobs=0)
        return errors.of_logprobs(size, scored.logprobs.token_logprobs[errors.SCORED])

    return Checked(measure, error) if size in errors.SIZES else measure


def prefill(size: str, kind: str, length: int, **options: str) -> Measure:
    model, prompt = load(size, kind, **options), token_ids(length)
    return _checked(rate(length, lambda: model.generate(prompt, max_new_tokens=1)), model, size)


def long_prefill() -> Measure:
    model = load(kind="F16", kv_cache_dtype="float16")
    return rate(work.LONG_DEPTH, lambda: model.generate(token_ids(work.LONG_DEPTH), max_new_tokens=1))


def long_decode() -> Measure:
    """After the warm-up, the prompt comes from the prefix cache."""
    model, prompt = pipelines.load(llama_cpp.model_file("135M", "F16"), kv_cache_dtype="float16"), work.LONG_DEPTH
    return lambda: decoding_speed(model.generate(token_ids(prompt), max_new_tokens=work.DECODE + 1, ignore_eos=True))


def score() -> Measure:
    model, prompt = load(quantization_encoding="int16"), token_ids(work.PREFILL)
    measure = rate(work.PREFILL, lambda: model.generate(prompt, max_new_tokens=0, echo=True, logprobs=1))
    return _checked(measure, model, "135M")


def rewrite(*, speculate: bool) -> Measure:
    """Tokens a second while it writes a file again with one name changed."""
    lines = [f"    total += price_{name} * count_{name}\n" for name in work.mixed_texts(20)[3].lower().split()]
    model = load(speculate=speculate)
    file = model.detokenize(model.tokenize("def bill():\n    total = 0\n" + "".join(dict.fromkeys(lines)))[:300])
    file = file.rpartition("\n")[0]
    prompt = f"# Before\n{file}\n    return total\n\n# After renaming bill to invoice\ndef invoice():\n"
    options: dict[str, Any] = {"raw": True, "max_new_tokens": 280, "ignore_eos": True}
    expected = load().generate(prompt, **options).token_ids

    def measure() -> float:
        completion = model.generate(prompt, **options)
        assert completion.token_ids == expected
        return decoding_speed(completion)

    return measure


def _server(*flags: str, size: str = "135M", kind: str | None = None) -> Post:
    return start_server(*COMMAND, "serve", "--model", _model(size, kind), "--port", 0, *flags)


def clients(size: str = "135M", kind: str | None = None, *, new: int = work.DECODE, draft: str = "none") -> Measure:
    return streaming_clients(_server("--no-prefix-cache", "--draft", draft, size=size, kind=kind), new)


def four_choices(*flags: str) -> Measure:
    """Seconds to score them after a context that the server has never seen."""
    post, seeds = _server(*flags), iter(range(10**6))

    def ask() -> None:
        context = token_ids(400, next(seeds))
        post(prompt=[context + token_ids(5, choice) for choice in range(4)], max_tokens=1, echo=True, logprobs=1)

    return timed(ask)


def long_prompt(*, restores: bool) -> Measure:
    """Seconds from an empty cache to the first token of 2,000, reading a snapshot or not."""
    model, prompt, path = pipelines.load(SMALL), token_ids(2000), STORE / "prompt.safetensors"
    model.generate(prompt, max_new_tokens=1)
    model.cache_dump(path)

    def measure() -> float:
        model.reset_cache()
        return timed(lambda: (restores and model.cache_load(path), model.generate(prompt, max_new_tokens=1)))()

    return measure


def first_output(*command: str, empty_caches: bool = False) -> Measure:
    """Seconds from a process's start to its first byte of output."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode, as MAX's has.

    def measure() -> float:
        with tempfile.TemporaryDirectory(dir=STORE) as empty:
            caches = dict.fromkeys(("PIPELINES_CACHE_DIR", "MODULAR_CACHE_DIR"), empty) if empty_caches else {}
            began = time.perf_counter()
            pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            with subprocess.Popen(command, env=os.environ | caches, **pipes) as process:
                assert process.stdout
                process.stdout.read(1)
                seconds = time.perf_counter() - began
                process.stdout.read()
        assert process.returncode == 0
        return seconds

    return measure


def first_token(size: str = "135M", *, draft: str = "auto", empty_caches: bool = False) -> Measure:
    flags = ("--model", SMOL.format(size), "--draft", draft, "--prompt", "Hello", "--max-new-tokens", "1")
    return first_output(*COMMAND, "generate", *flags, empty_caches=empty_caches)


def compile_one_op() -> Measure:
    return first_output(sys.executable, "-c", _ONE_OP, empty_caches=True)


def encode(name: str, encoding: str, cache_type: str = "auto") -> Checked:
    """Embeds, or reranks."""
    model = pipelines.load(name, quantization_encoding=encoding, kv_cache_dtype=cache_type)
    texts = work.mixed_texts(work.TEXT_COUNTS[name])

    def run() -> Any:
        if name == work.RERANKER:
            return [
                each.relevance_score for each in sorted(model.rerank(work.QUERY, texts), key=lambda each: each.index)
            ]
        return model.embed(texts, pooling="mean")

    return Checked(rate(len(texts), run), lambda: errors.of_encoder(name, run()))


def translate(requests: int, beams: int) -> Measure:
    model = pipelines.load(work.FLAN, quantization_encoding="int16", prefix_cache=False)
    sources = [token_ids(work.FLAN_IN, seed) for seed in range(requests)]
    lengths = {"max_new_tokens": work.FLAN_OUT, "min_new_tokens": work.FLAN_OUT}
    return rate(requests * work.FLAN_OUT, lambda: model.generate(sources, num_beams=beams, **lengths))

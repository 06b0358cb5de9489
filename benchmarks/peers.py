"""The other engines that generate, each at its best setting. A function sets work up and returns its measure."""

import itertools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import SMOL, STORE, errors, llama_cpp
from benchmarks import workloads as work
from benchmarks.clients import start_server, streaming_clients
from benchmarks.openvino_setup import openvino_settings
from benchmarks.workloads import THREADS, Checked, Measure, rate, token_ids

_SMALL = SMOL.format("135M")


def llama_batched() -> Measure:
    return lambda: llama_cpp.batched_speed("135M", "F16", THREADS, sequences=work.CLIENTS, prompt=1, new=work.DECODE)


def llama_server(size: str, kind: str) -> Measure:
    """With flash attention or without, and with one cache for all clients or one for each."""
    command = [
        llama_cpp.tool("llama-server"),
        "-m",
        llama_cpp.model_file(size, kind),
        "--host",
        "127.0.0.1",
        "--port",
        0,
    ]
    command += ["-t", THREADS, "-np", work.CLIENTS, "-c", 4096, "--cache-ram", 0]
    settings = itertools.product(("on", "off"), ("--kv-unified", "--no-kv-unified"))
    return work.fastest([streaming_clients(start_server(*command, "-fa", *each), work.DECODE) for each in settings])


def _ctranslate2(kind: str, model: str, precision: str) -> tuple[Any, Callable[[list[int]], list[str]]]:
    """The engine, and a function that gives token ids as its pieces."""
    import ctranslate2

    folder = STORE / f"ctranslate2-{model.replace('/', '-')}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=STORE) as scratch:
            ctranslate2.converters.TransformersConverter(model).convert(f"{scratch}/made", quantization="float32")
            Path(scratch, "made").rename(folder)
    pieces = json.loads(next(folder.glob("*vocabulary.json")).read_text())
    engine = getattr(ctranslate2, kind)(str(folder), compute_type=precision, intra_threads=THREADS)
    return engine, lambda ids: [pieces[token] for token in ids]


def ctranslate2_generate(precision: str, *, prompt: int = 1, new: int = 1, sequences: int = 1) -> Measure:
    engine, pieces = _ctranslate2("Generator", _SMALL, precision)
    prompts = [pieces(token_ids(prompt, seed)) for seed in range(sequences)]
    options = {"max_length": new, "end_token": [], "include_prompt_in_result": False}
    return rate(sequences * max(prompt, new), lambda: engine.generate_batch(prompts, **options))


def ctranslate2_score() -> Measure:
    engine, pieces = _ctranslate2("Generator", _SMALL, "float32")
    measure = rate(work.PREFILL, lambda: engine.score_batch([pieces(token_ids(work.PREFILL))]))

    def error() -> float:
        (scored,) = engine.score_batch([pieces(errors.prose_ids("135M"))])
        return errors.of_logprobs("135M", [0.0, *scored.log_probs][errors.SCORED])

    return Checked(measure, error)


def ctranslate2_translate(requests: int, beams: int) -> Measure:
    engine, pieces = _ctranslate2("Translator", work.FLAN, "float32")
    sources = [pieces(token_ids(work.FLAN_IN, seed)) for seed in range(requests)]
    lengths = {"max_decoding_length": work.FLAN_OUT, "min_decoding_length": work.FLAN_OUT}
    return rate(requests * work.FLAN_OUT, lambda: engine.translate_batch(sources, beam_size=beams, **lengths))


def transformers_score() -> Measure:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(_SMALL, dtype=torch.float32)
    ids = torch.tensor([token_ids(work.PREFILL)])
    return rate(work.PREFILL, lambda: model(ids, use_cache=False).logits.log_softmax(-1).max(-1))


def openvino_prefill(size: str, kind: str, prompt: int) -> Measure:
    """OpenVINO GenAI on the GGUF file, with paged attention or without. Each prompt is new to its prefix cache."""
    settings = openvino_settings()
    import openvino_genai
    from openvino import Tensor

    file, seeds = str(llama_cpp.model_file(size, kind)), itertools.count()

    def with_attention(backend: str) -> Measure:
        model = openvino_genai.LLMPipeline(file, "CPU", ATTENTION_BACKEND=backend, **settings)
        model.generate(Tensor(np.array([token_ids(64)])), max_new_tokens=1)
        return rate(
            prompt, lambda: model.generate(Tensor(np.array([token_ids(prompt, next(seeds))])), max_new_tokens=1)
        )

    def error() -> float:
        scheduling, options = openvino_genai.SchedulerConfig(), openvino_genai.GenerationConfig()
        scheduling.max_num_batched_tokens = errors.WINDOW
        options.echo, options.max_new_tokens, options.logprobs = True, 0, 1
        model = openvino_genai.ContinuousBatchingPipeline(file, scheduling, "CPU", settings)
        request = model.add_request(0, Tensor(np.array([errors.prose_ids(size)])), options)
        while model.has_non_finished_requests():
            model.step()
        return errors.of_logprobs(size, request.read_all()[0].generated_log_probs[errors.SCORED])

    def speed_with(backend: str) -> float:
        measure = with_attention(backend)
        return max(measure(), measure())

    # One model at a time: two of 1.7B in float32 would not fit in 24 GiB.
    measured_error = error()
    return Checked(with_attention(max(("PA", "SDPA"), key=speed_with)), lambda: measured_error)

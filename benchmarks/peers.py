"""The other engines, each at its best setting. Each function sets a piece of work up and returns its measure."""

import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import SMOL, STORE, llama_cpp
from benchmarks import workloads as work
from benchmarks.workloads import THREADS, Measure, fastest, rate, token_ids

_SMALL = SMOL.format("135M")
_BATCH_SIZES = (1, 4, 16, 32)


def llama_batched() -> Measure:
    return lambda: llama_cpp.batched_speed("135M", "F16", THREADS, sequences=work.CLIENTS, prompt=1, new=work.DECODE)


def _ctranslate2(kind: str, model: str, precision: str) -> tuple[Any, Callable[[int, int], list[str]]]:
    """The engine, and a function that gives the usual token ids as its pieces."""
    import ctranslate2

    folder = STORE / f"ctranslate2-{model.replace('/', '-')}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=STORE) as scratch:
            ctranslate2.converters.TransformersConverter(model).convert(f"{scratch}/made", quantization="float32")
            Path(scratch, "made").rename(folder)
    pieces = json.loads(next(folder.glob("*vocabulary.json")).read_text())
    engine = getattr(ctranslate2, kind)(str(folder), compute_type=precision, intra_threads=THREADS)
    return engine, lambda count, seed: [pieces[token] for token in token_ids(count, seed)]


def ctranslate2_generate(precision: str, *, prompt: int = 1, new: int = 1, sequences: int = 1) -> Measure:
    engine, pieces = _ctranslate2("Generator", _SMALL, precision)
    prompts = [pieces(prompt, seed) for seed in range(sequences)]
    options = {"max_length": new, "end_token": [], "include_prompt_in_result": False}
    return rate(sequences * max(prompt, new), lambda: engine.generate_batch(prompts, **options))


def ctranslate2_score() -> Measure:
    engine, pieces = _ctranslate2("Generator", _SMALL, "float32")
    return rate(work.PREFILL, lambda: engine.score_batch([pieces(work.PREFILL, 0)]))


def ctranslate2_translate(requests: int, beams: int) -> Measure:
    engine, pieces = _ctranslate2("Translator", work.FLAN, "float32")
    sources = [pieces(work.FLAN_IN, seed) for seed in range(requests)]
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


def _at_best_batch_size(embed: Callable[[list[str], int], object], name: str = work.MINILM) -> Measure:
    texts = work.mixed_texts(work.TEXT_COUNTS[name])
    embed(texts[:16], 4)
    return fastest([rate(len(texts), functools.partial(embed, texts, size)) for size in _BATCH_SIZES])


def sentence_transformers(name: str = work.MINILM) -> Measure:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(THREADS)
    model = SentenceTransformer(name, device="cpu")
    return _at_best_batch_size(lambda texts, size: model.encode(texts, batch_size=size), name)


def onnx_runtime() -> Measure:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(work.MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def embed(texts: list[str], size: int) -> list[np.ndarray]:
        rows, vectors = sorted((each.ids for each in tokenizer.encode_batch_fast(texts)), key=len), []
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            ids = np.array([row + [0] * (len(batch[-1]) - len(row)) for row in batch])
            inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}
            sums = (session.run(None, inputs)[0] * (ids > 0)[..., None]).sum(axis=1)
            vectors.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return vectors

    return _at_best_batch_size(embed)

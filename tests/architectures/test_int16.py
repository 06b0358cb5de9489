"""Whole models in int16, against transformers in float32."""

import json
import shutil

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

import pipelines
from architectures.weights.quantize import dequantize, quantize
from benchmarks.workloads import long_texts, mixed_texts
from pipelines.bundle.resolve import resolve
from pipelines.engine.speculative.estimates import PassCosts
from pipelines.options import LoadOptions
from pipelines.system.processor import has_int16_dots
from tests.support import FIXTURES, FLAN, GPT2, GRANITE, GRANITE_MOE, MINILM, RERANKER, SMOL, reference
from tests.support.adapters import adapted_logprobs, adapter
from tests.support.blocks import normal
from tests.support.checkpoints import random_ids, tiny
from tests.support.reference import assert_close, echoed

slow, extra_compile = pytest.mark.slow, pytest.mark.extra_compile
IDS = random_ids(600)
SCORED = {"max_new_tokens": 30, "ignore_eos": True, "echo": True, "logprobs": 2}


def load(model, draft="none", **options):
    return pipelines.load(model, quantization_encoding="int16", draft=draft, **options)


def assert_within_bounds(found, expected):
    errors = np.abs(found - expected)
    assert 0 < errors.mean() < 2e-3
    assert errors.max() < 5e-2


@pytest.mark.parametrize("source", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("size", [1e-30, 1e-3, 1e30])
def test_weights_keep_their_digits_and_their_norms_budget(source, size):
    weights = dequantize(quantize(normal(np.random.default_rng(0), 50, 320), source), source)
    weights[0], weights[1, ::64], weights[2] = 0, 500, 1
    weights *= np.float32(2.0 ** round(np.log2(size)))
    stored = quantize(weights, "int16")
    codes = stored.reshape(50, 5, 132)[..., 4:].copy().view(np.int16).reshape(50, -1, 16).astype(np.int64)
    assert np.square(codes).sum(axis=2).max() < 2**31
    found = dequantize(stored, "int16")
    assert (np.abs(found - weights) <= 1e-4 * np.abs(weights).max(axis=1, keepdims=True)).all()
    assert source != "bfloat16" or np.mean(found[3:] == weights[3:]) > 0.97


@pytest.mark.parametrize(
    ("name", "length"),
    [
        pytest.param(SMOL, 500, marks=extra_compile),
        *(pytest.param(*each, marks=slow) for each in ((SMOL, 4000), (GRANITE, 4000), (GPT2, 1000))),
    ],
)
def test_a_real_decoder_is_within_its_bounds(name, length):
    loaded = load(name)
    for text in long_texts().values():
        ids = loaded.tokenize(text)[:length]
        assert len(ids) == length
        assert_within_bounds(echoed(loaded, ids), reference.logprobs(name, ids))


@slow
def test_real_experts_are_close_for_most_tokens():
    """Where two experts score alike, any rounding may choose the other. That moves the tokens after it too."""
    ids = reference.prose_ids(GRANITE_MOE, 500)
    assert 0 < np.median(np.abs(echoed(load(GRANITE_MOE), ids) - reference.logprobs(GRANITE_MOE, ids))) < 1e-3


@slow
def test_a_real_encoder_decoder_is_within_its_bounds():
    loaded = load(FLAN)
    source = loaded.tokenize("summarize: " + long_texts()["prose"][:1500])
    reply = loaded.generate(source, max_new_tokens=60, min_new_tokens=60, logprobs=0)
    assert_within_bounds(reply.logprobs.token_logprobs, reference.target_logprobs(FLAN, source, reply.token_ids))


@pytest.mark.parametrize("draft", ["none", pytest.param("q4_0", marks=extra_compile)])
def test_same_bits_under_any_load_and_from_a_bundle(tiny_llama, tmp_path, draft, monkeypatch):
    monkeypatch.setattr(PassCosts, "note_model", lambda *_: None)  # By the clock, no draft would pay.
    prompts, alone = [IDS, IDS[:77], IDS[:3] * 9], load(tiny_llama, threads=1, prefix_cache=False, max_num_steps=1)
    expected = [alone.generate(prompt, **SCORED).logprobs for prompt in prompts]
    pipelines.export(tiny_llama, tmp_path / "bundle", quantization_encoding="int16", draft=draft)
    crowded = pipelines.load(tmp_path / "bundle", kv_cache_tokens=700, speculate=True)
    for _ in range(2):
        assert [each.logprobs for each in crowded.generate(prompts, **SCORED)] == expected
    assert crowded.generate(prompts[1], **SCORED).logprobs == expected[1]
    assert draft == "none" or crowded._hosted.statistics().accepted_tokens > 5


def test_with_an_adapter(tiny_llama, tmp_path):
    folder = adapter(tiny_llama, tmp_path)
    assert_within_bounds(echoed(load(tiny_llama, adapter=folder), IDS), adapted_logprobs(tiny_llama, folder, IDS))


@extra_compile
def test_with_experts(tmp_path):
    errors = np.abs(echoed(load(tiny(tmp_path, "qwen3_moe")), IDS) - reference.logprobs(tmp_path, IDS))
    assert 0 < np.quantile(errors, 0.9) < 5e-3


def matrix_types(model, **options):
    tensors = resolve(str(model), LoadOptions(**options)).plan.tensors
    return {info.dtype for name, info in tensors.items() if name.startswith("0.") and info.layout != "plain"}


@pytest.mark.skipif(not has_int16_dots(), reason="int16 is no faster on this processor")
def test_only_unit_vectors_get_int16_by_default(tiny_llama, tmp_path):
    assert matrix_types(MINILM) == {"int16"}
    assert matrix_types(MINILM, quantization_encoding="float32") == {"float32"}
    halved, whole = (resolve(MINILM, LoadOptions(quantization_encoding=each)) for each in ("auto", "float32"))
    assert halved.weight_bytes < 0.54 * whole.weight_bytes

    unnormalized = SentenceTransformer(modules=list(SentenceTransformer(MINILM))[:2])
    unnormalized.save(str(tmp_path / "unnormalized"), create_model_card=False)
    shutil.copytree(tmp_path / "unnormalized", tmp_path / "bare", ignore=shutil.ignore_patterns("modules.json"))
    for model in (RERANKER, tiny_llama, tmp_path / "unnormalized", tmp_path / "bare"):
        assert matrix_types(model) == {"float32"}


def test_the_default_embedder_keeps_its_bound_on_any_text(minilm):
    texts = [text[start : start + 200] for text in long_texts().values() for start in range(0, 4000, 200)]
    texts += mixed_texts(20)
    assert_close(minilm.embed(texts, truncate=True), SentenceTransformer(MINILM).encode(texts), 1e-4)


def test_version_7_files_still_open():
    """Never regenerate these: a Llama in int16, and its snapshot of version 6. The values are transformers'."""
    expected = json.loads((FIXTURES / "expected-v7.json").read_text())
    loaded = pipelines.load(FIXTURES / "bundle-v7", verify=True, kv_cache_dtype="int16")
    assert loaded.cache_load(FIXTURES / "snapshot-v6.safetensors") == len(expected["prompt"])
    warm = loaded.generate(expected["prompt"], max_new_tokens=8, echo=True, logprobs=0)
    assert (warm.usage.cached_tokens, warm.token_ids) == (len(expected["prompt"]) - 1, expected["continuation"])
    assert_within_bounds(np.array(warm.logprobs.token_logprobs[1:]), expected["logprobs"])

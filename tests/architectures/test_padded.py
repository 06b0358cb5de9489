"""The naive strategy, on stock ops, against our kernels."""

import json

import numpy as np
import pytest
from max import driver

import pipelines
from architectures.strategies.padded.batcher import batch_padded_tokens_and_mask
from tests.support import FLAN, GPT2, MINILM, SMOL
from tests.support.checkpoints import random_ids, tiny
from tests.support.reference import assert_close

slow = pytest.mark.slow
PROMPTS = [random_ids(length, length) for length in (1, 70, 9, 600)]


def assert_strategies_agree(name, prompts=PROMPTS, **options):
    naive = pipelines.load(name, cache_strategy="naive", pad_to_multiple_of=8, max_batch_size=3)
    options = {"max_new_tokens": 12, "logprobs": 2, **options}
    for ours, theirs in zip(
        *(each.generate(prompts, **options) for each in (naive, pipelines.load(name))), strict=True
    ):
        assert ours.token_ids == theirs.token_ids
        assert_close(ours.logprobs.token_logprobs[1:], theirs.logprobs.token_logprobs[1:])


@pytest.mark.extra_compile
@pytest.mark.parametrize("options", [{"echo": True}, {"num_beams": 3}])
def test_llama(tiny_llama, options):
    assert_strategies_agree(tiny_llama, **options)


@slow
@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_real_decoders(name):
    assert_strategies_agree(name, ["The capital of France is", "One, two, three, " * 20, "Hi"], echo=True, raw=True)


@slow
def test_windows_and_head_norms(tmp_path):
    assert_strategies_agree(tiny(tmp_path, "qwen3", use_sliding_window=True, sliding_window=24, max_window_layers=1))


@slow
@pytest.mark.parametrize("beams", [1, 3])
def test_t5(beams):
    assert_strategies_agree(FLAN, ["Translate to German: I am here.", "Is the sky blue? " * 30, "Hi"], num_beams=beams)


@slow
def test_bart(tmp_path):
    assert_strategies_agree(tiny(tmp_path, "bart", auto="AutoModelForSeq2SeqLM"))


@slow
def test_encoder(minilm):
    naive, texts = pipelines.load(MINILM, cache_strategy="naive"), ["Hi", "A much longer text. " * 20, "Between"]
    assert_close(naive.embed(texts), minilm.embed(texts), 1e-4)
    states = (np.concatenate(each.text_encoder().encode(PROMPTS[:3])) for each in (naive, minilm))
    assert_close(*states)


@pytest.mark.extra_compile
def test_a_naive_bundle_runs_as_it_was_exported(tiny_llama, tmp_path):
    pipelines.export(tiny_llama, tmp_path / "bundle", cache_strategy="naive")
    loaded = pipelines.load(tmp_path / "bundle", pad_to_multiple_of=4), pipelines.load(tiny_llama)
    assert len({tuple(each.generate(PROMPTS[1], max_new_tokens=8).token_ids) for each in loaded}) == 1


@pytest.mark.parametrize(
    "option", [{"quantization_encoding": "q8_0"}, {"threads": 1}, {"speculate": True}, {"kv_cache_dtype": "q8_0"}]
)
def test_what_it_cannot_honour_is_refused(tiny_llama, option):
    with pytest.raises(pipelines.PipelinesError, match=next(iter(option))):
        pipelines.load(tiny_llama, cache_strategy="naive", **option)


@pytest.mark.skipif(driver.accelerator_count() > 0, reason="this machine has a GPU")
def test_a_missing_gpu_is_reported(tiny_llama):
    with pytest.raises(pipelines.PipelinesError, match="no GPUs"):
        pipelines.load(tiny_llama, devices="gpu")


@slow
def test_compiling_for_a_gpu_that_is_not_here(tmp_path):
    pipelines.export(SMOL, tmp_path / "bundle", devices="gpu", target="sm_90a", weights=False)
    assert json.loads((tmp_path / "bundle" / "manifest.json").read_text())["graphs"]["gpu_target"] == "sm_90a"
    assert b"sm_90a" in (tmp_path / "bundle" / "model.mef").read_bytes()


def test_padding_is_masked():
    batch = batch_padded_tokens_and_mask([[5, 6, 7], [8]], pad_to_multiple_of=4)
    assert batch.tokens.tolist() == [[5, 6, 7, 0], [8, 0, 0, 0]]
    assert (batch.mask[:, 0] == 0).tolist() == [[True, True, True, False], [True, False, False, False]]

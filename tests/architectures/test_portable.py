"""The portable kernels (the naive strategy, which is the GPU's) against the CPU kernels and transformers."""

import gc
import json

import numpy as np
import pytest
import torch
from max import driver

import pipelines
from pipelines.bundle.resolve import resolve
from pipelines.options import LoadOptions
from tests.support import FLAN, GPT2, MINILM, SMOL, reference
from tests.support.checkpoints import copy_of, edit_json, random_ids, tiny
from tests.support.gguf_files import mixed_gguf
from tests.support.reference import assert_close, echoed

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
@pytest.mark.parametrize("options", [{"echo": True}, {"num_beams": 3}, {"temperature": 1, "seed": 0}])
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


@pytest.mark.parametrize("option", [{"threads": 1}, {"speculate": True}, {"kv_cache_dtype": "q8_0"}])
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


@pytest.fixture
def naive(tiny_llama):
    return pipelines.load(tiny_llama, cache_strategy="naive")


@pytest.mark.parametrize(
    "dtype", [pytest.param("bfloat16", marks=pytest.mark.extra_compile), pytest.param("float16", marks=slow)]
)
def test_16_bit_weights_stay_at_their_size(tmp_path, dtype):
    folder = tiny(tmp_path, "llama", hidden_size=72, intermediate_size=50, num_attention_heads=6)
    reference.model(folder).to(getattr(torch, dtype)).save_pretrained(folder)
    reference.model.cache_clear()
    loaded = pipelines.load(folder, cache_strategy="naive")
    reference.assert_decoder_matches(loaded, folder, PROMPTS[1])
    assert loaded._model.graphs._registry["0.up"].nbytes == 2 * 128 * 96  # Padded to whole panels and blocks


@pytest.mark.extra_compile
def test_greedy_tokens_go_back_without_the_host(naive, tiny_llama, monkeypatch):
    graphs, passes = naive._model.graphs, []
    run = graphs._run
    monkeypatch.setattr(graphs, "_run", lambda graph, inputs: passes.append(inputs) or run(graph, inputs))
    expected = [reference.generate(tiny_llama, prompt, max_new_tokens=40) for prompt in PROMPTS[:3]]
    assert [each.token_ids for each in naive.generate(PROMPTS[:3], max_new_tokens=40)] == expected
    decodes = [inputs for inputs in passes if "tokens" in inputs]
    assert sum(isinstance(inputs["tokens"], driver.Buffer) for inputs in decodes) > len(decodes) / 2
    assert len({id(inputs["pool.0"]) for inputs in decodes}) == 1


@pytest.mark.extra_compile
def test_passes_after_a_sequences_end_leave_no_trace(tiny_llama, tmp_path):
    end = reference.generate(tiny_llama, PROMPTS[1], max_new_tokens=12)[-1]
    folder = copy_of(tiny_llama, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=end)
    found = pipelines.load(folder, cache_strategy="naive").generate(PROMPTS[:3], max_new_tokens=40)
    expected = [reference.generate(folder, prompt, max_new_tokens=40) for prompt in PROMPTS[:3]]
    assert [each.token_ids for each in found] == expected
    assert len(expected[1]) <= 12 < max(map(len, expected))


class Recorder:
    """Stands in for a GPU's capture: a replay reads the buffers of the capture, and overwrites its results."""

    def __init__(self, graph):
        self.execute, self.captured, self.replays = graph.execute, {}, 0

    def capture(self, key, *inputs):
        results = [driver.Buffer.zeros(each.shape, each.dtype) for each in self.execute(*inputs)]
        self.captured[key] = inputs, results
        return results

    def replay(self, key, *_):
        inputs, results = self.captured[key]
        for target, result in zip(results, self.execute(*inputs), strict=True):
            target.inplace_copy_from(result)
            target.device.synchronize()
        self.replays += 1

    def release_captured_graph(self, key):
        del self.captured[key]


@pytest.mark.extra_compile
def test_a_bucket_captures_its_graph_once():
    naive = pipelines.load(MINILM, cache_strategy="naive")
    naive._hosted.model.graphs.captures = True
    models = naive._hosted.model.graphs._models
    recorder = models["encode"] = Recorder(models["encode"])
    encoder = naive.text_encoder()
    batches = [[random_ids(length, length) for length in lengths] for lengths in ([33, 5, 1], [64], [1, 2], [70])]
    for batch, found in zip(batches, [encoder.encode(batch) for batch in batches], strict=True):
        for ids, states in zip(batch, found, strict=True):
            assert_close(states, reference.hidden_states(MINILM, ids))
    assert (encoder.buckets, len(recorder.captured), recorder.replays) == ([(1, 96), (3, 64)], 2, 4)
    del encoder
    gc.collect()
    assert not recorder.captured


@pytest.mark.extra_compile
@pytest.mark.parametrize("on_device", [False, True])
def test_prefixes_are_cached_and_copied_on_write(naive, tiny_llama, on_device):
    if on_device:  # As on a GPU, the pages lie in a buffer that NumPy never sees.
        naive._model.batcher._device = driver.CPU()
    first, branch = PROMPTS[1], PROMPTS[1][:64] + PROMPTS[2]
    for prompt, cached in ((first, 0), (branch, 64), (first, 69)):
        reply = naive.generate(prompt, max_new_tokens=12)
        assert reply.usage.cached_tokens == cached
        assert reply.token_ids == reference.generate(tiny_llama, prompt, max_new_tokens=12)
    beams = naive.generate(first, max_new_tokens=12, num_beams=3)
    assert beams.token_ids == reference.generate(tiny_llama, first, max_new_tokens=12, num_beams=3)
    assert naive._model.cache.primary.storage.any() != on_device


@pytest.mark.extra_compile
def test_a_snapshot_stays_with_its_kernels(naive, model, tmp_path):
    expected = echoed(naive, PROMPTS[1])
    naive.cache_dump(tmp_path / "snapshot")
    naive.reset_cache()
    assert naive.cache_load(tmp_path / "snapshot") == len(PROMPTS[1])
    assert echoed(naive, PROMPTS[1]) == expected
    with pytest.raises(pipelines.PipelinesError, match="was saved under other"):
        model.cache_load(tmp_path / "snapshot")


@pytest.mark.extra_compile
def test_every_quantized_type_runs_at_its_size(tmp_path):
    """The arithmetic is float32, so the reference has the same values in float32."""
    path, widened = mixed_gguf(tmp_path)
    loaded = pipelines.load(path, cache_strategy="naive")
    assert_close(echoed(loaded, PROMPTS[1]), reference.logprobs(widened, PROMPTS[1]))
    assert loaded.generate(PROMPTS[2], max_new_tokens=8).token_ids == reference.generate(
        widened, PROMPTS[2], max_new_tokens=8
    )
    held = sum(array.nbytes for array in loaded._model.graphs._registry.values())
    assert held == resolve(str(path), LoadOptions()).plan.weight_bytes < 1.2 * path.stat().st_size


@slow
def test_compiling_every_quantized_type_for_a_gpu(tmp_path):
    pipelines.export(mixed_gguf(tmp_path)[0], tmp_path / "bundle", devices="gpu", target="sm_90a")
    assert b"sm_90a" in (tmp_path / "bundle" / "model.mef").read_bytes()

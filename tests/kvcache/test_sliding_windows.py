"""Layers with a window, on the real kernels: all of a Mistral's, and one of a Qwen2's two."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import pipelines
from kvcache.params import KVCacheParams, PageSpec
from pipelines.models.capacity import usual_capacity
from tests.support import reference
from tests.support.checkpoints import WINDOWED, random_ids, tiny

IDS = random_ids(700)
OPTIONS = {"max_new_tokens": 70, "ignore_eos": True, "echo": True, "logprobs": 2}


@pytest.fixture(scope="module", params=["qwen2", pytest.param("mistral", marks=pytest.mark.extra_compile)])
def folder(request, tmp_path_factory):
    return tiny(tmp_path_factory.mktemp(request.param), request.param, **WINDOWED[request.param])


@pytest.fixture(scope="module")
def cold(folder):
    return pipelines.load(folder, prefix_cache=False).generate(IDS, **OPTIONS)


def test_pages_behind_the_window_are_freed_and_never_read(folder):
    model = pipelines.load(folder, prefix_cache=False)
    primary, windowed = model._model.cache.groups
    sequence = model.sequence()
    sequence.forward(IDS[:-2])
    sequence.forward(IDS[-2:-1])
    assert (primary.pool.in_use, windowed.pool.in_use <= 2) == (22, True)
    windowed.storage[[page for page in range(windowed.pool.size) if not windowed.pool.users(page)]] = 255  # NaN
    reference.assert_close(sequence.forward(IDS[-1:]).logits, reference.logits(folder, IDS)[-1:])


def test_a_cache_hit_gives_the_same_bits(folder, cold):
    model = pipelines.load(folder)
    model.generate(IDS[:500], max_new_tokens=0)
    answers = [model.generate(IDS, **OPTIONS) for _ in range(2)]
    assert [each.usage.cached_tokens for each in answers] == [500, 699]
    assert [each.logprobs for each in answers] == [cold.logprobs] * 2


def test_a_prefix_whose_window_is_gone_is_computed_again(folder, cold):
    model = pipelines.load(folder, kv_cache_tokens=1024)
    model.generate(IDS, max_new_tokens=0)
    model.generate(random_ids(700, 1), max_new_tokens=0)  # It pushes out the start of the first prompt's window.
    assert model._model.cache.primary.index.find(model._model.cache.claim().keys[0], tuple(IDS[:32]))[1] == 32
    again = model.generate(IDS, **OPTIONS)
    assert again.usage.cached_tokens < 320
    assert again.logprobs == cold.logprobs


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_a_rewind_behind_the_window(folder, prefix_cache):
    model = pipelines.load(folder, prefix_cache=prefix_cache)
    sequence = model.sequence()
    whole = sequence.forward(IDS, all_logits=True).logits
    assert np.array_equal(sequence.forward(IDS[100:110], start=100, all_logits=True).logits, whole[100:110])
    assert sequence.token_ids == IDS[:110]


def test_beams_and_drafts_past_the_window(folder, cold):
    model = pipelines.load(folder, speculate=True, prefix_cache=False)
    assert model.generate(IDS, **OPTIONS).logprobs == cold.logprobs
    best = model.generate(IDS[:50], num_beams=3, **OPTIONS)
    reference.assert_close(best.logprobs.token_logprobs[1:], reference.logprobs(folder, IDS[:50] + best.token_ids))


def test_a_snapshot_has_every_layers_keys(folder, cold, tmp_path):
    first, second = pipelines.load(folder), pipelines.load(folder)
    first.generate(IDS, max_new_tokens=0)
    assert first.cache_dump(tmp_path / "cache") == second.cache_load(tmp_path / "cache") == 700
    warm = second.generate(IDS, **OPTIONS)
    assert (warm.usage.cached_tokens, warm.logprobs) == (699, cold.logprobs)


def test_a_snapshot_keeps_a_prefix_whose_start_has_left_the_window(folder, tmp_path):
    first, second = (pipelines.load(folder, kv_cache_tokens=2048) for _ in range(2))
    for seed in range(1, 17):
        prompt = IDS[:300] + random_ids(100, seed)
        before = first.generate(prompt, **OPTIONS | {"max_new_tokens": 3})
    assert first.cache_dump(tmp_path / "cache") > 1500
    assert "kept" in load_file(tmp_path / "cache")
    second.cache_load(tmp_path / "cache")
    after = second.generate(prompt, **OPTIONS | {"max_new_tokens": 3})
    assert (after.usage.cached_tokens, after.logprobs) == (399, before.logprobs)
    assert second.generate([*IDS[:300], 0, 0], max_new_tokens=0).usage.cached_tokens == 300 - 300 % 32


def test_a_short_rewind_computes_nothing_again(folder, monkeypatch):
    model, counts = pipelines.load(folder, prefix_cache=False), []
    sequence, execute = model.sequence(), model._model.execute
    sequence.forward(IDS[:100])
    monkeypatch.setattr(model._model, "execute", lambda inputs: counts.append(len(inputs.chunks[0])) or execute(inputs))
    for end in range(100, 140):
        sequence.forward([5] * 4)
        sequence.forward([IDS[end]], start=end)
    assert counts == [4, 1] * 40


def test_windows_let_a_long_context_fit_in_little_memory():
    params = KVCacheParams(64, PageSpec((5,), 4, 256), (PageSpec((0, 1, 2, 3, 4), 4, 256, window=1024),))
    room = {"sequence_pages": 4096, "max_batch_size": 64, "spare": 2**31, "promised": 0}
    capacity = usual_capacity(params, **room)
    assert capacity.pages == 4096
    assert params.windowed[0].most_pages <= capacity.window_pages < 500
    assert params.size_in_bytes(capacity) <= 2**31 * 3 // 4

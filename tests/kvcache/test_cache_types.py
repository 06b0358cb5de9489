"""Keys and values as float16 and q8_0, on the real kernels."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import pipelines
from tests.support import SMOL, reference
from tests.support.checkpoints import WINDOWED, random_ids, tiny

IDS = random_ids(700)
OPTIONS = {"max_new_tokens": 40, "ignore_eos": True, "echo": True, "logprobs": 2}
each_type = pytest.mark.parametrize("cache_type", ["float16", "q8_0"])


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("qwen2"), "qwen2", **WINDOWED["qwen2"])


@each_type
def test_the_bits_are_the_same_under_any_load(windowed, cache_type):
    prompts = [IDS, IDS[:77], IDS[:45] + random_ids(9, 1)]
    alone = pipelines.load(windowed, kv_cache_dtype=cache_type, prefix_cache=False, threads=1)
    crowded = pipelines.load(windowed, kv_cache_dtype=cache_type, kv_cache_tokens=800, speculate=True)
    expected = [alone.generate(prompt, **OPTIONS).logprobs for prompt in prompts]
    for _ in range(2):
        assert [each.logprobs for each in crowded.generate(prompts, **OPTIONS)] == expected


@pytest.mark.parametrize(("cache_type", "error", "share"), [("float16", 3e-3, 0.53), ("q8_0", 0.05, 0.31)])
def test_a_real_model_loses_little(cache_type, error, share):
    ids, loaded = reference.prose_ids(SMOL, 300), pipelines.load(SMOL, kv_cache_dtype=cache_type, kv_cache_tokens=512)
    assert 0 < np.abs(reference.echoed(loaded, ids) - reference.logprobs(SMOL, ids)).mean() < error
    assert loaded._model.cache_bytes < share * pipelines.load(SMOL, kv_cache_tokens=512)._model.cache_bytes


@each_type
@pytest.mark.parametrize("tokens", [2048, 768])
def test_a_snapshot_resumes_with_the_same_bits(windowed, tmp_path, cache_type, tokens):
    first, second = (pipelines.load(windowed, kv_cache_dtype=cache_type, kv_cache_tokens=tokens) for _ in range(2))
    cold = first.generate(IDS, **OPTIONS)
    assert first.cache_dump(tmp_path / "cache") == second.cache_load(tmp_path / "cache")
    warm = second.generate(IDS, **OPTIONS)
    assert (warm.usage.cached_tokens, warm.logprobs) == (699, cold.logprobs)


def test_a_snapshot_holds_the_rounded_keys(tmp_path):
    """The first layer's do not depend on the cache's type."""
    saved = {}
    for cache_type in ("float32", "float16", "q8_0"):
        model = pipelines.load(SMOL, kv_cache_dtype=cache_type, kv_cache_tokens=64)
        model.generate(IDS[:40], max_new_tokens=0)
        model.cache_dump(tmp_path / cache_type)
        saved[cache_type] = load_file(tmp_path / cache_type)
    for name, scales in (("keys", "key_scales"), ("values", "value_scales")):
        exact = saved["float32"][name][:, 0]
        assert np.array_equal(saved["float16"][name][:, 0], exact.astype(np.float16))
        theirs = gguf.quantize(exact, gguf.GGMLQuantizationType.Q8_0).reshape(40, 3, 2, 34)
        assert np.array_equal(saved["q8_0"][scales][:, 0], theirs[..., :2].view(np.float16)[..., 0])
        assert np.mean(saved["q8_0"][name][:, 0] == theirs[..., 2:].view(np.int8).reshape(exact.shape)) > 0.999
    with pytest.raises(
        pipelines.PipelinesError, match="holds a float32 cache, not q8_0; give --kv-cache-dtype float32"
    ):
        model.cache_load(tmp_path / "float32")

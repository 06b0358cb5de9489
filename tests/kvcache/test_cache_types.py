"""Keys and values as float16, int16 and q8_0, on the real kernels."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import pipelines
from pipelines.system.processor import has_int16_dots
from tests.support import FIXTURES, SMOL, reference
from tests.support.checkpoints import WINDOWED, random_ids, tiny

IDS = random_ids(700)
OPTIONS = {"max_new_tokens": 40, "ignore_eos": True, "echo": True, "logprobs": 2}
each_type = pytest.mark.parametrize("cache_type", ["float16", "int16", "q8_0"])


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


@pytest.mark.parametrize(
    ("cache_type", "error", "share"), [("float16", 3e-3, 0.53), ("int16", 4e-4, 0.55), ("q8_0", 0.05, 0.31)]
)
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
    for cache_type in ("float32", "float16", "int16", "q8_0"):
        model = pipelines.load(SMOL, kv_cache_dtype=cache_type, kv_cache_tokens=64)
        model.generate(IDS[:40], max_new_tokens=0)
        model.cache_dump(tmp_path / cache_type)
        saved[cache_type] = load_file(tmp_path / cache_type)
    for name, scales in (("keys", "key_scales"), ("values", "value_scales")):
        exact = saved["float32"][name][:, 0]
        assert np.array_equal(saved["float16"][name][:, 0], exact.astype(np.float16))
        assert (np.abs(saved["int16"][name][:, 0] - exact / saved["int16"][scales][:, 0]) < 0.51).all()
        assert np.linalg.norm(saved["int16"][name].astype(float), axis=-1).max() < 2**15.5
        theirs = gguf.quantize(exact, gguf.GGMLQuantizationType.Q8_0).reshape(40, 3, 2, 34)
        assert np.array_equal(saved["q8_0"][scales][:, 0], theirs[..., :2].view(np.float16)[..., 0])
        assert np.mean(saved["q8_0"][name][:, 0] == theirs[..., 2:].view(np.int8).reshape(exact.shape)) > 0.999
    with pytest.raises(
        pipelines.PipelinesError, match="holds a float32 cache, not q8_0; give --kv-cache-dtype float32"
    ):
        model.cache_load(tmp_path / "float32")


@pytest.mark.parametrize("encoding", ["auto", "int16", "q8_0"])
def test_only_quantized_weights_get_an_int16_cache_by_default(tiny_llama, encoding):
    def scores(**options):
        return reference.echoed(pipelines.load(tiny_llama, quantization_encoding=encoding, **options), IDS[:99])

    in_int16 = encoding != "auto" and has_int16_dots()
    assert scores() == scores(kv_cache_dtype="int16" if in_int16 else "float32")
    assert scores() != scores(kv_cache_dtype="float32" if in_int16 else "int16")


@pytest.mark.extra_compile
def test_a_quantized_models_snapshot_from_release_0_1_loads_by_default(tmp_path):
    """Never regenerate it. It holds float32, which was the default."""
    loaded, ids = pipelines.load(FIXTURES / "bundle-v3"), list(range(100, 143))
    cold = loaded.generate(ids, **OPTIONS | {"max_new_tokens": 0})
    loaded.reset_cache()
    assert loaded.cache_load(FIXTURES / "snapshot-v4-quantized.safetensors") == 40
    loaded.cache_dump(tmp_path / "again")
    stored, again = load_file(FIXTURES / "snapshot-v4-quantized.safetensors"), load_file(tmp_path / "again")
    for name in ("key", "value"):
        found = again[f"{name}s"] * again.get(f"{name}_scales", 1)
        assert np.abs(found - stored[f"{name}s"]).max() < 1e-4 * np.abs(found).max()
    warm = loaded.generate(ids, **OPTIONS | {"max_new_tokens": 0})
    assert warm.usage.cached_tokens == 40
    reference.assert_close(warm.logprobs.token_logprobs[1:], cold.logprobs.token_logprobs[1:], 0.3)

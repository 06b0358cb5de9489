import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import pipelines
from tests.support import FIXTURES, SMOL, reference
from tests.support.checkpoints import random_ids, tiny

TRUNK = random_ids(100)
PROMPTS = [TRUNK + random_ids(50, 1), TRUNK[:45] + random_ids(9, 2), random_ids(3, 3)]
OPTIONS = {"max_new_tokens": 4, "echo": True, "logprobs": 3}


@pytest.fixture
def snapshot(model, tmp_path):
    model.generate(PROMPTS, **OPTIONS)
    model.cache_dump(tmp_path / "cache.safetensors")
    return tmp_path / "cache.safetensors"


def test_a_real_model_resumes_with_the_same_bits(tmp_path):
    first, second, ids = pipelines.load(SMOL), pipelines.load(SMOL, kv_cache_tokens=512), reference.prose_ids(SMOL, 300)
    cold = first.generate(ids, **OPTIONS)
    assert first.cache_dump(tmp_path / "cache") == second.cache_load(tmp_path / "cache") == 303
    warm = second.generate(ids, **OPTIONS)
    assert (warm.usage.cached_tokens, warm.logprobs) == (299, cold.logprobs)


def test_branches_come_back(model, snapshot):
    model.reset_cache()
    cold = [model.generate(prompt, **OPTIONS) for prompt in PROMPTS]
    assert cold[0].usage.cached_tokens == 0
    model.reset_cache()
    model.cache_load(snapshot)
    warm = model.generate(PROMPTS, **OPTIONS)
    assert [each.logprobs for each in warm] == [each.logprobs for each in cold]
    assert [each.usage.cached_tokens for each in warm] == [149, 53, 2]


def test_keys_and_values_are_the_references(tiny_llama, model, tmp_path):
    model.generate(TRUNK, max_new_tokens=0)
    model.cache_dump(tmp_path / "cache", max_position=70)
    tensors = load_file(tmp_path / "cache")
    theirs = reference.model(tiny_llama)(reference.torch.tensor([TRUNK[:70]])).past_key_values.layers
    assert tensors["tokens"].tolist() == TRUNK[:70]
    for name in ("keys", "values"):
        reference.assert_close(
            tensors[name], np.stack([getattr(each, name)[0] for each in theirs]).transpose(2, 0, 1, 3)
        )


def test_it_can_be_cut_when_loading(model, snapshot):
    model.reset_cache()
    model.cache_load(snapshot, max_position=40)
    assert model.generate(PROMPTS[0], max_new_tokens=1).usage.cached_tokens == 40


def test_a_small_pool_takes_what_fits(tiny_llama, snapshot, caplog):
    assert pipelines.load(tiny_llama, kv_cache_tokens=64).cache_load(snapshot) <= 64
    assert "found no room" in caplog.text


def test_other_weights_of_the_same_shape_are_refused(tiny_llama, model, snapshot, tmp_path):
    model.set_input_embeddings(model.get_input_embeddings() * 2)
    others = pipelines.load(tiny(tmp_path / "other", seed=1)), pipelines.load(tiny_llama, quantization_encoding="q8_0")
    for other in (model, *others):
        with pytest.raises(pipelines.PipelinesError, match="other weights"):
            other.cache_load(snapshot)


def test_damage_and_later_versions_are_refused(model, snapshot):
    whole = snapshot.read_bytes()
    with safe_open(snapshot, "numpy") as file:
        save_file(load_file(snapshot), snapshot.with_name("later"), file.metadata() | {"version": "7"})
    flipped = whole[:-5000] + bytes([whole[-5000] ^ 1]) + whole[-4999:]
    for content, message in ((whole[:-1], "truncated"), (flipped, "checksum"), (b"", "not a cache snapshot")):
        snapshot.write_bytes(content)
        with pytest.raises(pipelines.PipelinesError, match=message):
            model.cache_load(snapshot)
    with pytest.raises(pipelines.PipelinesError, match="version 7"):
        model.cache_load(snapshot.with_name("later"))


def test_another_file_is_never_overwritten(model, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(pipelines.PipelinesError, match="not a cache snapshot"):
        model.cache_dump(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_stored_snapshot_of_format_5():
    """Never regenerate it. It has the first 40 of these tokens for everyone, and the first 75 under a salt."""
    loaded, ids = pipelines.load(FIXTURES / "bundle-v1"), list(range(100, 190))
    assert loaded.cache_load(FIXTURES / "snapshot-v5.safetensors") == 115
    warm = [loaded.generate(ids, cache_salt=salt, **OPTIONS) for salt in (None, "Zoë", "other")]
    assert [each.usage.cached_tokens for each in warm] == [40, 75, 0]
    for each in warm:
        reference.assert_close(each.logprobs.token_logprobs[1:], warm[2].logprobs.token_logprobs[1:])

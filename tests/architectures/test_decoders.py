"""Decoders against transformers."""

import numpy as np
import pytest
import torch

import pipelines
from tests.support import GPT2, SMOL, reference
from tests.support.checkpoints import WINDOWED, copy_of, random_ids, tiny
from tests.support.reference import assert_close, assert_decoder_matches, echoed

slow = pytest.mark.slow
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
IDS = random_ids(300)


@pytest.mark.parametrize("name", [SMOL, pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", marks=slow)])
def test_smollm2(name):
    loaded = pipelines.load(name)
    for text in ("The capital of France is", "東京は日本の首都です。Москва — столица России. 😀"):
        assert loaded.tokenize(text) == reference.tokenizer(name).encode(text)
        assert_decoder_matches(loaded, name, loaded.tokenize(text), new=16)
    assert_decoder_matches(loaded, name, reference.prose_ids(name, 600))


@slow
@pytest.mark.parametrize("name", [SMOL, "HuggingFaceTB/SmolLM2-360M-Instruct"])
def test_smollm2_on_a_long_prompt(name):
    assert_decoder_matches(pipelines.load(name), name, reference.prose_ids(name, 2000))


@slow
def test_the_largest_smollm2():
    name = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    assert_decoder_matches(pipelines.load(name), name, reference.prose_ids(name, 40))


@pytest.mark.parametrize("name", [GPT2, pytest.param("distilbert/distilgpt2", marks=slow)])
def test_gpt2_to_the_end_of_its_context(name):
    assert_decoder_matches(pipelines.load(name), name, reference.prose_ids(name, 1016))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param(
            "llama",
            {"attention_bias": True, "mlp_bias": True, "head_dim": 22, "tie_word_embeddings": False},
            marks=pytest.mark.extra_compile,
        ),
        ("qwen2", WINDOWED["qwen2"]),
        pytest.param("mistral", WINDOWED["mistral"], marks=pytest.mark.extra_compile),
        pytest.param("qwen3", {}, marks=pytest.mark.extra_compile),
    ],
)
def test_family(tmp_path, family, settings):
    folder = tiny(tmp_path, family, **settings)
    assert_decoder_matches(pipelines.load(folder), folder, IDS)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 1e5},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"rope_scaling": LLAMA3, "rope_theta": 5e5},
        {"rope_parameters": {**YARN, "rope_theta": 1e4}},
        {"rope_scaling": {**YARN, "beta_fast": 8, "attention_factor": 0.9, "truncate": False}},
    ],
)
def test_rope_types_and_spellings(tiny_llama, tmp_path, spelling):
    folder = copy_of(tiny_llama, tmp_path / "copy", **{"rope_parameters": None, **spelling})
    assert_decoder_matches(pipelines.load(folder), folder, IDS)
    assert np.abs(reference.logprobs(folder, IDS) - reference.logprobs(tiny_llama, IDS)).max() > 0.1


def test_yarn_lengthens_the_context(tiny_llama, tmp_path):
    folder = copy_of(
        tiny_llama, tmp_path / "copy", rope_parameters=None, rope_scaling=YARN, max_position_embeddings=256
    )
    assert_decoder_matches(pipelines.load(folder, max_length=1024), folder, IDS)


def test_a_spare_head_changes_nothing_when_tied(tiny_llama, model, tmp_path):
    def add_head(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()

    assert echoed(pipelines.load(copy_of(tiny_llama, tmp_path / "copy", tensors=add_head)), IDS) == echoed(model, IDS)


@pytest.mark.extra_compile
def test_sharded_float16(tiny_llama, tmp_path):
    folder = copy_of(tiny_llama, tmp_path / "copy")
    (folder / "model.safetensors").unlink()
    halved = reference.model.__wrapped__(tiny_llama).to(torch.float16)
    halved.save_pretrained(folder, max_shard_size="50KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_close(echoed(pipelines.load(folder), IDS), reference.logprobs(folder, IDS))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"tie_word_embeddings": False}, r"no tensor lm_head\.weight"),
        ({"model_type": "invented", "architectures": ["InventedForCausalLM"]}, "InventedForCausalLM.*llama, mistral"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "mish"}, "mish"),
        ({"intermediate_size": 97}, r"gate_proj.weight has shape \[96, 64\].*\[97, 64\]"),
        ({"num_hidden_layers": 3}, r"no tensor model\.layers\.2"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
    ],
)
def test_a_checkpoint_that_cannot_run_is_refused_by_name(tiny_llama, tmp_path, changes, message):
    with pytest.raises(pipelines.PipelinesError, match=message):
        pipelines.load(copy_of(tiny_llama, tmp_path / "copy", **changes))


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("fault", ["missing", "truncated"])
def test_a_broken_file_is_named(tiny_llama, tmp_path, name, fault):
    path = copy_of(tiny_llama, tmp_path / "copy") / name
    path.unlink() if fault == "missing" else path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(pipelines.PipelinesError, match=name.removesuffix(".json")):
        pipelines.load(path.parent)

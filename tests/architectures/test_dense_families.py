"""Gemma, Phi, Granite, SmolLM3 and GPT-NeoX against transformers."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import pipelines
from pipelines.models.logprobs import HeadOutputs
from tests.support import GRANITE, PYTHIA, our_warnings, reference
from tests.support.adapters import adapter
from tests.support.checkpoints import copy_of, random_ids, tiny, tiny_settings, with_random_weights
from tests.support.reference import assert_close, assert_decoder_matches, echoed
from tests.support.rounding import assert_close_in_q8_0

slow = pytest.mark.slow
IDS = random_ids(600)
"""Past every window, and more than one chunk of a prefill."""
FAMILIES = ["gemma2", "gemma3_text", "gemma4_text", "phi3", "smollm3", "granite", "granitemoehybrid", "gpt_neox"]
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 1e4}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda family: tiny(tmp_path_factory.mktemp(family), family))


def load(folder, **options):
    return pipelines.load(folder, max_length=1024, **options)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.extra_compile
def test_family(checkpoint, family, caplog):
    assert_decoder_matches(load(checkpoint(family)), checkpoint(family), IDS)
    assert len(our_warnings(caplog)) == (family == "phi3")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.extra_compile
def test_same_bits_under_load_and_from_a_bundle(checkpoint, family, tmp_path):
    options = {"max_new_tokens": 50, "logprobs": 2, "ignore_eos": True}
    alone = load(checkpoint(family), threads=1, prefix_cache=False).generate(IDS[:70], **options)
    pipelines.export(checkpoint(family), tmp_path / "bundle")
    busy = load(tmp_path / "bundle")
    assert busy.generate([IDS, IDS[:70], IDS[5:9]], **options)[1].logprobs == alone.logprobs
    if family == "gemma4_text":
        with pytest.raises(pipelines.PipelinesError, match="of one shape"):
            busy.cache_dump(tmp_path / "snapshot")
    else:
        busy.cache_dump(tmp_path / "snapshot")
        busy.reset_cache()
        busy.cache_load(tmp_path / "snapshot")
    assert echoed(busy, IDS[:70] + alone.token_ids)[-50:] == alone.logprobs.token_logprobs


@pytest.mark.parametrize(
    ("family", "without"),
    [
        ("gemma2", {"attn_logit_softcapping": 1e6}),
        ("gemma2", {"final_logit_softcapping": 1e6}),
        ("gemma2", {"sliding_window": 38}),
        ("gemma2", {"layer_types": ["sliding_attention"] * 4}),
        ("gemma3_text", {"sliding_window": 38}),
        ("gemma3_text", {"rope_parameters": {"full_attention": PLAIN_ROPE, "sliding_attention": PLAIN_ROPE}}),
        ("gemma4_text", {"sliding_window": 38}),
        ("gemma4_text", {"final_logit_softcapping": 1e6}),
        ("gemma4_text", {"hidden_size_per_layer_input": 0}),
        ("gemma4_text", {"rope_parameters": {"full_attention": PLAIN_ROPE, "sliding_attention": PLAIN_ROPE}}),
        ("phi3", {"sliding_window": 46}),
        ("phi3", {"rope_parameters": {**PLAIN_ROPE, "partial_rotary_factor": 0.5}}),
        ("smollm3", {"no_rope_layers": [1] * 4}),
        ("granite", {"embedding_multiplier": 1.0}),
        ("granite", {"attention_multiplier": 12**-0.5}),
        ("granite", {"residual_multiplier": 1.0}),
        ("granite", {"logits_scaling": 1.0}),
        ("granitemoehybrid", {"position_embedding_type": "nope"}),
        ("gpt_neox", {"use_parallel_residual": False}),
        ("gpt_neox", {"rope_parameters": {**PLAIN_ROPE, "partial_rotary_factor": 1.0}}),
    ],
)
def test_each_feature_shows_in_the_scores(checkpoint, tmp_path, family, without):
    """Far beyond the tolerance, so `test_family` fails without it."""
    plain = copy_of(checkpoint(family), tmp_path / "copy", **without)
    assert np.abs(reference.logprobs(plain, IDS) - reference.logprobs(checkpoint(family), IDS)).max() > 0.02


@slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"query_pre_attn_scalar": 50, "attention_bias": True, "tie_word_embeddings": False}),
        ("gemma4_text", {"global_head_dim": 512, "attention_k_eq_v": False, "hidden_size_per_layer_input": 0}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 33, "no_rope_layer_interval": 2, "mlp_bias": True}),
        ("granitemoehybrid", {"position_embedding_type": "nope"}),
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True}),
    ],
)
def test_other_settings(tmp_path, family, settings):
    assert_decoder_matches(load(tiny(tmp_path, family, **settings)), tmp_path, IDS)


@pytest.mark.extra_compile
@pytest.mark.parametrize("options", [{}, {"speculate": True, "kv_cache_tokens": 800}])
def test_layers_that_share_keys_take_only_the_rows_that_are_read(checkpoint, tmp_path, monkeypatch, options):
    folder, prompts = checkpoint("gemma4_text"), [IDS, IDS[:70], IDS[:3] * 9]
    base, plain = load(folder, **options), load(folder, prefix_cache=False)
    lora, scored = adapter(folder, tmp_path), {"max_new_tokens": 20, "ignore_eos": True, "logprobs": 2}
    expected = plain.generate(prompts, echo=True, **scored)
    expected_adapted = plain.with_adapter(lora).generate(IDS[:99], echo=True, **scored)
    rows, graphs = [], base._model.graphs
    forward = graphs.forward
    monkeypatch.setattr(graphs, "forward", lambda *given: rows.append(len((found := forward(*given)).hidden)) or found)

    beside = base.with_adapter(lora).stream(IDS[:99], **scored)
    with ThreadPoolExecutor(1) as pool:
        streamed = pool.submit(list, beside)
        found = base.generate(prompts, **scored)
        streamed.result()
    for ours, theirs in zip([*found, beside.completion], [*expected, expected_adapted], strict=True):
        assert ours.logprobs.token_logprobs == theirs.logprobs.token_logprobs[-20:]
    assert sum(rows) < len(IDS) // 2

    # The cached prompts have no hidden states, so an echo computes them again. Another request need not.
    assert base.generate(prompts[2], max_new_tokens=1).usage.cached_tokens == len(prompts[2]) - 1
    for cached in (0, len(prompts[1]) - 1):
        echo = base.generate(prompts[1], echo=True, **scored)
        assert (echo.usage.cached_tokens, echo.logprobs) == (cached, expected[1].logprobs)
    assert [each.logprobs for each in base.generate(prompts, echo=True, **scored)] == [e.logprobs for e in expected]


@pytest.mark.extra_compile
def test_greedy_decoding_reads_no_logits_in_python(checkpoint, monkeypatch):
    """So a vocabulary's size costs only the kernels' time, even where its logits are capped."""
    loaded, options = load(checkpoint("gemma4_text")), {"max_new_tokens": 20}
    expected = loaded.generate(IDS[:9], **options).token_ids
    fill = HeadOutputs.__init__
    monkeypatch.setattr(HeadOutputs, "__init__", lambda self, logits, *rest: fill(self, [None] * len(logits), *rest))
    assert loaded.generate(IDS[:9], **options).token_ids == expected


@pytest.mark.extra_compile
def test_long_rope_is_chosen_by_the_length_that_is_asked_for(checkpoint, tmp_path, caplog):
    folder = checkpoint("phi3")
    short, long = pipelines.load(folder), load(folder)
    assert "takes 128 tokens, or up to 1024" in caplog.text
    assert_decoder_matches(short, folder, IDS[:120])
    assert_close(echoed(long, IDS[:120]), reference.logprobs(folder, IDS)[:119])
    with pytest.raises(pipelines.PipelinesError, match="128"):
        short.generate(IDS[:129])
    with pytest.raises(pipelines.PipelinesError, match="when the model is loaded"):
        short.configure(max_length=129)
    short.cache_dump(tmp_path / "snapshot")
    with pytest.raises(pipelines.PipelinesError):
        long.cache_load(tmp_path / "snapshot")


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gemma3_text", "model.layers.1.self_attn.q_norm.weight"),
        ("gemma4_text", "model.layers.1.self_attn.q_norm.weight"),
        ("gpt_neox", "gpt_neox.layers.1.attention.query_key_value.weight"),
    ],
)
@pytest.mark.extra_compile
def test_one_new_weight(checkpoint, tmp_path, family, name):
    loaded = load(checkpoint(family))

    def double(weights):
        weights[name] = 2 * weights[name]
        loaded.set_weights({name: weights[name]})

    changed = copy_of(checkpoint(family), tmp_path / "copy", tensors=double)
    assert_close(echoed(loaded, IDS[:50]), reference.logprobs(changed, IDS[:50]))


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
@pytest.mark.extra_compile
def test_a_multimodal_checkpoint_runs_its_text_half(tmp_path, family, caplog):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 32, "patch_size": 16} if family == "gemma3" else {"num_key_value_heads": 2, "head_dim": 8}
    config = transformers.AutoConfig.for_model(
        family, text_config=tiny_settings(f"{family}_text"), vision_config=vision
    )
    with_random_weights(transformers.AutoModelForCausalLM.from_config(config), tmp_path)
    loaded = load(tmp_path)
    assert our_warnings(caplog) == [
        f"{tmp_path} is multimodal; only its text half runs, and images and audio are refused."
    ]
    assert_close(echoed(loaded, IDS[:100]), reference.logprobs(tmp_path, IDS[:100]))
    with pytest.raises(pipelines.PipelinesError, match="expected text"):
        loaded.generate([{"role": "user", "content": [{"type": "image", "url": "cat.png"}]}])


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "is_causal|use_bidirectional_attention"),
        ("gemma4_text", {"vocab_size_per_layer_input": 200}, "vocab_size_per_layer_input"),
        ("gemma4_text", {"num_kv_shared_layers": 6}, "no earlier layer"),
        ("gemma2", {"head_dim": 514}, "the most is 512"),
        ("gpt_neox", {"rope_parameters": {**PLAIN_ROPE, "partial_rotary_factor": 0.25}}, "cannot turn 5"),
    ],
)
def test_what_cannot_run_is_refused_by_name(checkpoint, tmp_path, family, changes, message):
    with pytest.raises(pipelines.PipelinesError, match=message):
        pipelines.load(copy_of(checkpoint(family), tmp_path / "copy", **changes))


@slow
@pytest.mark.parametrize("family", ["gemma4_text", "phi3", "granite", "gpt_neox"])
def test_quantized(checkpoint, family):
    assert_close_in_q8_0(checkpoint(family))


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_naive_strategy(checkpoint, family):
    assert_decoder_matches(load(checkpoint(family), cache_strategy="naive"), checkpoint(family), IDS)


@slow
@pytest.mark.parametrize(("name", "length"), [(GRANITE, 600), ("HuggingFaceTB/SmolLM3-3B", 40)])
def test_real_weights(name, length, caplog):
    assert_decoder_matches(pipelines.load(name), name, reference.prose_ids(name, length))
    reference.model.cache_clear()
    assert our_warnings(caplog) == []


@slow
def test_pythia(caplog):
    """Its logits are near 800, so transformers in float32 is itself up to 3.4e-3 from the exact scores."""
    loaded, ids = pipelines.load(PYTHIA), reference.prose_ids(PYTHIA, 600)
    exact = transformers.AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float64)
    errors = np.subtract(echoed(loaded, ids), reference.picked(exact(torch.tensor([ids])).logits[0, :-1], ids[1:]))
    assert np.sqrt(np.mean(errors**2)) < 5e-4
    assert np.abs(errors).max() < 5e-3  # The worst token differs from one processor to the next.
    assert loaded.generate(ids, max_new_tokens=8).token_ids == reference.generate(PYTHIA, ids, max_new_tokens=8)
    assert our_warnings(caplog) == []

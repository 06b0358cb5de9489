"""Mixtures of experts and models with recurrent layers, against transformers."""

import functools
import json
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import pipelines
from pipelines.bundle.resolve import resolve
from pipelines.engine.speculative.prompt_lookup import PromptLookup
from pipelines.options import LoadOptions
from tests.support import FIXTURES, GRANITE_MOE, agents, our_warnings, reference
from tests.support.checkpoints import copy_of, in_mxfp4, random_ids, tiny, tiny_settings, with_random_weights
from tests.support.reference import assert_close, assert_decoder_matches, echoed
from tests.support.rounding import assert_close_in_q8_0

slow, extra_compile = pytest.mark.slow, pytest.mark.extra_compile
IDS = random_ids(600)
"""Past every window, a chunk of a prefill and a checkpoint."""
OTHERS = ["qwen3_moe", "gpt_oss", "granitemoe", "gemma4-experts", "lfm2", "qwen3_5_text", "qwen3_5_moe_text"]
FAMILIES = ["granite-mamba", *(pytest.param(each, marks=extra_compile) for each in OTHERS)]
SCORED = {"max_new_tokens": 50, "logprobs": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda family: tiny(tmp_path_factory.mktemp(family), family))


def scores(replies):
    return [(reply.token_ids, reply.logprobs) for reply in replies]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.extra_compile
def test_family(checkpoint, family, caplog):
    assert_decoder_matches(pipelines.load(checkpoint(family)), checkpoint(family), IDS)
    assert our_warnings(caplog) == []


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.extra_compile
def test_same_bits_batched_cached_preempted_and_guessed(checkpoint, family, tmp_path, monkeypatch):
    prompts = [IDS, IDS[:70], IDS[5:6], IDS[:490] + IDS[:9], IDS[:3] * 9]
    plain = pipelines.load(checkpoint(family), threads=1, prefix_cache=False, max_num_steps=1)
    alone = scores(plain.generate(prompt, **SCORED) for prompt in prompts)
    pipelines.export(checkpoint(family), tmp_path / "bundle")
    busy = pipelines.load(tmp_path / "bundle")
    assert scores(busy.generate(prompts, **SCORED)) == alone
    again = busy.generate(prompts, **SCORED)
    assert scores(again) == alone
    assert [reply.usage.cached_tokens for reply in again] == [len(prompt) - 1 for prompt in prompts]
    greedy = busy.generate(prompts, max_new_tokens=50, ignore_eos=True)
    assert [reply.token_ids for reply in greedy] == [tokens for tokens, _ in alone]

    texts = [prompt + tokens for prompt, (tokens, _) in zip(prompts, alone, strict=True)]

    def guess(_, tokens, limit):
        """Wrong at every seventh position."""
        text = next(text for text in texts if text[: len(tokens)] == tokens)
        return [text[i] ^ (i % 7 == 0) for i in range(len(tokens), len(tokens) + min(limit, 4))]

    monkeypatch.setattr(PromptLookup, "guess", guess)
    short = pipelines.load(checkpoint(family), kv_cache_tokens=736, speculate=True)
    assert scores(short.generate(prompts, **SCORED)) == alone
    statistics = short._hosted.statistics()
    assert statistics.preemptions and statistics.guessed_tokens > statistics.accepted_tokens > 100


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.extra_compile
def test_same_bits_in_any_chunks_and_after_a_rewind(checkpoint, family):
    whole = pipelines.load(checkpoint(family), prefix_cache=False).sequence().forward(IDS, all_logits=True).logits
    sequence, start = pipelines.load(checkpoint(family)).sequence(), 0
    for size in (1, 1, 2, 3, 1, 17, 200, 1, 374):
        found = sequence.forward(IDS[start : start + size], all_logits=True).logits
        assert np.array_equal(found, whole[start : start + size])
        start += size
    for start in (599, 520, 300, 225, 2, 0):
        assert np.array_equal(sequence.forward(IDS[start : start + 1], start=start).logits[0], whole[start])


@extra_compile
@pytest.mark.parametrize("family", ["granite-mamba", "qwen3_moe"])
def test_same_bits_with_a_quantized_draft(checkpoint, family, usual_costs):
    prompts, plain = [IDS[:490], IDS[:9]], pipelines.load(checkpoint(family))
    drafted = pipelines.load(checkpoint(family), draft="q8_0")
    for prompt in prompts:
        assert scores([drafted.generate(prompt, **SCORED)]) == scores([plain.generate(prompt, **SCORED)])
    statistics = drafted._hosted.statistics()
    assert statistics.guessed_tokens > statistics.accepted_tokens > 10


@slow
@pytest.mark.parametrize("family", ["granite-mamba", "qwen3_5_text", "lfm2", "qwen3_moe", "gemma4-experts"])
def test_quantized(checkpoint, family):
    assert_close_in_q8_0(checkpoint(family))


def filled(ending, value):
    def change(weights):
        names = [name for name in weights if name.endswith(ending)]
        assert names
        for name in names:
            weights[name] = np.full_like(weights[name], value)

    return {"tensors": change}


@pytest.mark.parametrize(
    ("family", "without"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_moe", {"num_experts_per_tok": 2}),
        ("gpt_oss", filled("sinks", -1e4)),
        ("gpt_oss", filled("router.bias", 0)),
        ("gpt_oss", filled("gate_up_proj_bias", 0)),
        ("gpt_oss", filled("down_proj_bias", 0)),
        ("gpt_oss", {"swiglu_limit": 1e6}),
        ("gpt_oss", {"sliding_window": 38}),
        ("granitemoe", {"residual_multiplier": 1.0}),
        ("gemma4-experts", filled("per_expert_scale", 1)),
        ("gemma4-experts", filled("router.scale", 1)),
        ("lfm2", filled("conv.conv.weight", 0.2)),
        ("qwen3_5_text", filled("A_log", -100)),
        ("qwen3_5_text", filled("A_log", 3)),
        ("qwen3_5_text", filled("dt_bias", 0)),
        ("qwen3_5_text", filled("in_proj_b.weight", 0)),
        ("qwen3_5_text", filled("linear_attn.norm.weight", 1)),
        ("qwen3_5_moe_text", filled("shared_expert_gate.weight", 0)),
        ("granite-mamba", filled("A_log", 3)),
        ("granite-mamba", filled("dt_bias", 0)),
        ("granite-mamba", filled("mamba.D", 0)),
        ("granite-mamba", filled("conv1d.bias", 0)),
        ("granite-mamba", filled("shared_mlp.output_linear.weight", 0)),
        ("granite-mamba", filled("block_sparse_moe.output_linear.weight", 0)),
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
        (
            "qwen3_moe",
            {"norm_topk_prob": False, "decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 9},
        ),
        ("lfm2", {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False, "full_attn_idxs": [0]}),
        ("qwen3_5_text", {"linear_num_value_heads": 2, "linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("granite-mamba-dense", {"mamba_d_conv": 2}),
    ],
)
def test_other_settings(tmp_path, family, settings):
    assert_decoder_matches(pipelines.load(tiny(tmp_path, family, **settings)), tmp_path, IDS)


@extra_compile
def test_mxfp4_experts_stay_at_their_size_and_have_the_values_that_transformers_gives_them(checkpoint, tmp_path):
    published = in_mxfp4(checkpoint("gpt_oss"), tmp_path / "published")

    def widen(weights):
        for name in [name.removesuffix("_blocks") for name in weights if name.endswith("_blocks")]:
            packed = (torch.from_numpy(weights.pop(f"{name}_{part}")) for part in ("blocks", "scales"))
            weights[name] = convert_moe_packed_tensors(*packed, dtype=torch.float32).numpy()

    widened = copy_of(published, tmp_path / "widened", tensors=widen, quantization_config=None)
    assert_decoder_matches(pipelines.load(published, quantization_encoding="float32"), widened, IDS)
    stored = load_file(published / "model.safetensors")
    packed = sum(info.size for info in resolve(str(published), LoadOptions()).plan.tensors.values() if info.experts)
    assert packed == sum(tensor.nbytes for name, tensor in stored.items() if name.endswith(("_blocks", "_scales")))


@extra_compile
def test_fused_experts_in_a_multimodal_checkpoint(tmp_path, caplog):
    """As Qwen3.5 is published; `save_pretrained` would write each expert apart."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 72}
    text = tiny_settings("qwen3_5_moe_text")
    config = transformers.AutoConfig.for_model(
        "qwen3_5_moe", text_config=text, vision_config=vision, tie_word_embeddings=True
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    with_random_weights(model, tmp_path)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    expected = reference.picked(model.eval()(torch.tensor([IDS[:100]])).logits[0, :-1], IDS[1:100])
    assert_close(echoed(pipelines.load(tmp_path), IDS[:100]), expected)
    assert ["multimodal" in message for message in our_warnings(caplog)] == [True]


def test_packing_holds_one_expert_at_a_time(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PIPELINES_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))  # Its entries would be read too.
    tiny(tmp_path, "granitemoe", num_hidden_layers=1, num_local_experts=128, intermediate_size=512)
    resolve(str(tmp_path), LoadOptions(quantization_encoding="float16"))  # Imports all that is needed.
    tracemalloc.start()
    bundle = resolve(str(tmp_path), LoadOptions())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < bundle.weight_bytes / 10


@pytest.mark.parametrize(
    ("family", "ending"),
    [
        pytest.param("gpt_oss", "experts.gate_up_proj_bias", marks=extra_compile),
        ("granite-mamba", "moe.input_linear.weight"),
        ("granite-mamba", "dt_bias"),
    ],
)
@pytest.mark.extra_compile
def test_one_new_weight(checkpoint, tmp_path, family, ending):
    loaded = pipelines.load(checkpoint(family))

    def double(weights):
        name = next(name for name in weights if name.endswith(ending))
        weights[name] = 2 * weights[name]
        loaded.set_weights({name: weights[name]})

    changed = copy_of(checkpoint(family), tmp_path / "copy", tensors=double)
    assert_close(echoed(loaded, IDS[:50]), reference.logprobs(changed, IDS[:50]))


@pytest.mark.extra_compile
def test_beams_of_a_hybrid(checkpoint):
    folder, options = checkpoint("granite-mamba"), {"max_new_tokens": 12, "num_beams": 3}
    assert pipelines.load(folder).generate(IDS[:40], **options).token_ids == reference.generate(
        folder, IDS[:40], **options
    )


@pytest.mark.extra_compile
def test_a_hybrids_chat_keeps_its_prefix(checkpoint):
    loaded = pipelines.load(checkpoint("granite-mamba"))
    messages = [{"role": "user", "content": "Tell me about the weather. " * 30}]
    first = loaded.generate(messages, max_new_tokens=20)
    messages += [{"role": "assistant", "content": "Rain."}, {"role": "user", "content": "And tomorrow?"}]
    assert loaded.generate(messages, max_new_tokens=1).usage.cached_tokens >= first.usage.prompt_tokens - 1 > 600


@pytest.mark.extra_compile
def test_an_interrupted_pass_leaves_no_trace_in_the_state(checkpoint, monkeypatch):
    loaded = pipelines.load(checkpoint("granite-mamba"))
    sequence = loaded.sequence()
    expected = loaded.sequence().forward(IDS[:61]).logits
    sequence.forward(IDS[:59])
    sequence.forward(IDS[59:60])

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loaded._model.cache, "commit", interrupt)
        sequence.forward([7, 8])
    assert np.array_equal(sequence.forward(IDS[60:61]).logits, expected)


def without_an_expert(weights):
    del weights["model.layers.0.mlp.experts.2.up_proj.weight"]


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 8}, "cannot have 8 of 7 experts"),
        ("qwen3_moe", {"tensors": without_an_expert}, "up_proj.weight is missing for expert 2"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("granite-mamba", {"time_step_limit": [0.0, 1.0]}, "time_step_limit"),
        ("granite-mamba", {"mamba_n_groups": 3}, "4 recurrent heads do not divide among 3"),
        ("qwen3_5_text", {"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_what_cannot_run_is_refused_by_name(checkpoint, tmp_path, family, changes, message):
    with pytest.raises(pipelines.PipelinesError, match=message):
        pipelines.load(copy_of(checkpoint(family), tmp_path / "copy", **changes))


@pytest.mark.parametrize(("family", "reason"), [("gpt_oss", "a mixture of experts"), ("lfm2", "recurrent layers")])
def test_the_naive_strategy_refuses_them_by_name(checkpoint, family, reason):
    with pytest.raises(pipelines.PipelinesError, match=f"naive cannot run .* which has {reason}"):
        pipelines.load(checkpoint(family), cache_strategy="naive")


@extra_compile
def test_version_6_files_still_open():
    """Never regenerate these: a Granite with experts and Mamba2, and its snapshot. The values are transformers'."""
    expected = json.loads((FIXTURES / "expected-v6.json").read_text())
    loaded = pipelines.load(FIXTURES / "bundle-v6", verify=True)
    assert loaded.cache_load(FIXTURES / "snapshot-v4.safetensors") == len(expected["prompt"])
    warm = loaded.generate(expected["prompt"], max_new_tokens=8, echo=True, logprobs=0)
    assert (warm.usage.cached_tokens, warm.token_ids) == (len(expected["prompt"]) - 1, expected["continuation"])
    assert_close(warm.logprobs.token_logprobs[1:], expected["logprobs"])


@slow
def test_real_experts(caplog):
    assert_decoder_matches(
        pipelines.load(GRANITE_MOE, draft="none"), GRANITE_MOE, reference.prose_ids(GRANITE_MOE, 600)
    )
    reference.model.cache_clear()
    assert our_warnings(caplog) == []


@slow
def test_real_experts_call_a_tool():
    """This model opens its calls with another marker than its template names."""
    reply = pipelines.load(GRANITE_MOE, draft="none").generate(agents.TASK, tools=agents.TOOLS, max_new_tokens=80)
    assert (reply.tool_calls[0].name, reply.tool_calls[0].arguments, reply.text) == (*agents.STEPS[0], "")

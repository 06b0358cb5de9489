"""LoRA adapters, against peft."""

import gc
import json
import shutil
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import pipelines
from pipelines import PipelinesError
from tests.support import GPT2, MINILM, SMOL, T5, reference
from tests.support.adapters import adapted, adapted_logprobs, adapter
from tests.support.checkpoints import copy_of, edit_json, random_ids, tiny
from tests.support.gguf_files import mixed_gguf
from tests.support.reference import assert_close, echoed

IDS = random_ids(600)
SCORED = {"max_new_tokens": 30, "logprobs": 2, "ignore_eos": True}
SETTINGS = {
    "all": {"r": 16, "lora_alpha": 32},
    "usual": {"target_modules": ["q_proj", "v_proj"]},
    "rank one": {"r": 1, "target_modules": ["k_proj", "up_proj"], "lora_alpha": 4},
    "stabilized": {"r": 70, "use_rslora": True, "lora_alpha": 2, "target_modules": r".*\.(gate|down)_proj"},
    "patterns": {"r": 3, "rank_pattern": {"1.self_attn.v_proj": 9}, "alpha_pattern": {"o_proj": 1, "gate.*": 20}},
    "one layer": {"target_modules": ["o_proj", "down_proj"], "layers_to_transform": [1], "exclude_modules": ["o_proj"]},
    "bfloat16": {"r": 6, "dtype": torch.bfloat16},
    "float16": {"r": 5, "dtype": torch.float16, "init_lora_weights": "gaussian"},
}


@pytest.fixture(scope="module")
def adapters(tiny_llama, tmp_path_factory):
    return {
        name: adapter(tiny_llama, tmp_path_factory.mktemp("adapter"), seed=seed, **settings)
        for seed, (name, settings) in enumerate(SETTINGS.items())
    }


def assert_matches_peft(loaded, base, folder, ids):
    expected = adapted_logprobs(base, folder, ids)
    assert np.abs(expected - reference.logprobs(base, ids)).max() > 0.1
    assert_close(echoed(loaded, ids), expected)


def scores(reply):
    return reply.token_ids, reply.logprobs


@pytest.mark.parametrize("name", SETTINGS)
def test_any_rank_and_targets_without_compiling(model, tiny_llama, adapters, name, monkeypatch):
    monkeypatch.setattr("pipelines.bundle.compiler.compile_plan", None)
    assert_matches_peft(pipelines.load(tiny_llama, adapter=adapters[name]), tiny_llama, adapters[name], IDS)


@pytest.mark.parametrize(("base", "settings"), [(SMOL, {"r": 16}), (GPT2, {"r": 4, "fan_in_fan_out": True})])
def test_real_weights(tmp_path, base, settings):
    folder = adapter(base, tmp_path, size=0.02, **settings)
    loaded, ids = pipelines.load(folder), reference.prose_ids(base, 100)
    assert_matches_peft(loaded, base, folder, ids)
    expected = adapted(base, folder).generate(torch.tensor([ids]), do_sample=False, max_new_tokens=12)[0, 100:]
    assert loaded.generate(ids, max_new_tokens=12).token_ids == expected.tolist()


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        *((family, "all-linear") for family in ("gpt_neox", "phi3", "gemma4_text", "granite")),
        ("granite-mamba", ["in_proj", "k_proj", "v_proj"]),
        *(pytest.param(family, "all-linear", marks=pytest.mark.extra_compile) for family in ("lfm2", "qwen3_5_text")),
    ],
)
@pytest.mark.extra_compile
def test_families_that_join_or_reorder_their_matrices(tmp_path, family, targets):
    base = tiny(tmp_path / "base", family)
    folder = adapter(base, tmp_path / "adapter", r=5, target_modules=targets)
    assert_matches_peft(pipelines.load(base, adapter=folder), base, folder, IDS[:120])


def test_an_encoder_decoder(tmp_path):
    auto = "AutoModelForSeq2SeqLM"
    folder = adapter(T5, tmp_path, auto=auto, size=0.05)
    base, source, target = pipelines.load(T5), "translate English to German: Good morning.", "Guten Morgen."
    ids, labels = (torch.tensor([base.tokenize(text)]) for text in (source, target))
    expected = reference.picked(adapted(T5, folder, auto)(input_ids=ids, labels=labels).logits[0], labels[0]).sum()
    assert abs(base.score(target, source=source).logprob - expected) > 0.01
    assert_close(base.with_adapter(folder).score(target, source=source).logprob, expected)


def test_an_embedder(minilm, tmp_path):
    folder = adapter(MINILM, tmp_path, auto="AutoModel", size=0.05)
    ids, ours = minilm.tokenize("A cat sits on the mat."), minilm.with_adapter(folder)
    states = adapted(MINILM, folder, "AutoModel")(torch.tensor([ids])).last_hidden_state[0].numpy()
    assert_close(ours.text_encoder().encode([ids])[0], states)
    assert_close(ours.embed("A cat sits on the mat.", normalize=False), states.mean(axis=0))
    assert np.abs(minilm.embed("A cat sits on the mat.", normalize=False) - states.mean(axis=0)).max() > 0.01


@pytest.mark.extra_compile
def test_on_quantized_weights_in_pieces(tmp_path):
    """What is left is the rounding of the activations, which the base has too."""
    file, dequantized = mixed_gguf(tmp_path)
    folder, ids = adapter(dequantized, tmp_path / "adapter", size=0.05), IDS[:100]
    base, plain = pipelines.load(file), reference.logprobs(dequantized, ids)
    expected = adapted_logprobs(dequantized, folder, ids)
    rounding = np.abs(echoed(base, ids) - plain).mean()
    ours = base.with_adapter(folder)
    assert np.abs(echoed(ours, ids) - expected).mean() < 2 * rounding < np.abs(expected - plain).mean() / 3
    assert echoed(pipelines.load(folder, weight_path=file), ids) == echoed(ours, ids)
    with pytest.raises(PipelinesError, match="only if it is loaded as float32"):
        base.set_weights({"model.embed_tokens.weight": np.ones((300, 256), np.float32)})


@pytest.mark.parametrize(
    "options",
    [{}, {"kv_cache_tokens": 700, "speculate": True}, pytest.param({"draft": "q8_0"}, marks=pytest.mark.extra_compile)],
)
def test_same_bits_beside_other_adapters_and_the_base(tiny_llama, adapters, options):
    folders = [None, *(adapters[name] for name in ("all", "usual", "bfloat16", "stabilized"))]
    prompts = [IDS, IDS[:70], IDS[:3] * 9]
    plain = pipelines.load(tiny_llama, threads=1, prefix_cache=False, max_num_steps=1)
    alone = [[scores(plain.with_adapter(each).generate(prompt, **SCORED)) for prompt in prompts] for each in folders]
    busy = pipelines.load(tiny_llama, **options)
    models = [busy.with_adapter(each) for each in folders]
    with ThreadPoolExecutor(len(models)) as pool:
        assert list(pool.map(lambda each: [*map(scores, each.generate(prompts, **SCORED))], models)) == alone
    streams = [each.stream(prompts[1], max_new_tokens=30, ignore_eos=True) for each in models]
    while any([next(stream, None) is not None for stream in streams]):  # noqa: C419  # One step of each
        pass
    assert [stream.completion.token_ids for stream in streams] == [replies[1][0] for replies in alone]


def test_pages_are_shared_only_under_one_adapter(model, adapters, tmp_path):
    first, second = (model.with_adapter(adapters[name]) for name in ("all", "usual"))
    again = model.with_adapter(shutil.copytree(adapters["all"], tmp_path / "copy"))
    order = (model, first, second, again, first.with_adapter(None))
    assert [each.generate(IDS, max_new_tokens=1).usage.cached_tokens for each in order] == [0, 0, 0, 599, 599]


def test_sequences_beams_and_snapshots(model, tiny_llama, adapters, tmp_path):
    ours, theirs = model.with_adapter(adapters["all"]), adapted(tiny_llama, adapters["all"])
    ids = torch.tensor([IDS[:40]])
    assert_close(ours.sequence().forward(IDS[:40], all_logits=True).logits, theirs(ids).logits[0])
    expected = theirs.generate(ids, num_beams=3, max_new_tokens=6)[0, 40:].tolist()
    assert ours.generate(IDS[:40], num_beams=3, max_new_tokens=6).token_ids == expected

    assert model.cache_dump(tmp_path / "base") == 0
    before = ours.generate(IDS, **SCORED)
    ours.cache_dump(tmp_path / "snapshot")
    model.reset_cache()
    with pytest.raises(PipelinesError, match="other weights"):
        model.cache_load(tmp_path / "snapshot")
    ours.cache_load(tmp_path / "snapshot")
    after = ours.generate(IDS, **SCORED)
    assert (scores(after), after.usage.cached_tokens) == (scores(before), 599)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_takes_its_own_size_until_it_is_dropped(smol, tmp_path, dtype):
    folder = adapter(SMOL, tmp_path, r=16, size=0.02, dtype=dtype)
    smol.with_adapter(folder)  # Imports what it needs.
    tracemalloc.start()
    ours = smol.with_adapter(folder)
    taken = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0.95 < taken / (folder / "adapter_model.safetensors").stat().st_size < 1.1
    ours.generate("Hi", max_new_tokens=3)
    held = weakref.ref(ours._adapter)
    del ours
    gc.collect()
    assert held() is None


def test_an_adapter_as_the_model(model, tiny_llama, adapters, tmp_path):
    expected = echoed(model.with_adapter(adapters["usual"]), IDS[:50])
    beside = copy_of(tiny_llama, tmp_path / "beside")
    pipelines.load(beside)  # What was cached before the adapter came must not answer.
    shutil.copytree(adapters["usual"], beside, dirs_exist_ok=True)
    edit_json(beside / "adapter_config.json", base_model_name_or_path="/nowhere")
    for folder in (adapters["usual"], beside):
        assert echoed(pipelines.load(folder), IDS[:50]) == expected
        for mistake, message in (
            (lambda name: pipelines.export(name, tmp_path / "bundle"), "a bundle holds no adapter"),
            (lambda name: pipelines.load(name, adapter=name), "is an adapter itself"),
            (lambda name: pipelines.load(tiny_llama, draft=name), "which is an adapter"),
            (model.set_weights, "with_adapter"),
        ):
            with pytest.raises(PipelinesError, match=message):
                mistake(folder)
    (beside / "model.safetensors").unlink()  # Some trainers save the base's config alone.
    with pytest.raises(PipelinesError, match=r"is an adapter for /nowhere, but .* give the base as --model"):
        pipelines.load(beside)


def test_the_template_that_it_was_trained_on(model, tiny_llama, adapters, tmp_path):
    folder = shutil.copytree(adapters["usual"], tmp_path / "adapter")
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    (tmp_path / "own.jinja").write_text("[{{ messages[0].content }}]")
    echo = {"max_new_tokens": 0, "echo": True}
    assert model.with_adapter(folder).generate("Hi", **echo).text == "Q: Hi A:"
    assert model.generate("Hi", **echo).text.startswith("<|im_start|>")
    assert pipelines.load(folder, chat_template=tmp_path / "own.jinja").generate("Hi", **echo).text == "[Hi]"

    first = model.with_adapter(folder).generate("Hi", max_new_tokens=5).token_ids[0]
    piece = reference.tokenizer(tiny_llama).convert_ids_to_tokens(first)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": piece}))
    assert model.with_adapter(folder).generate("Hi", max_new_tokens=5).token_ids == [first]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "bias = 'all'"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ({"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
    ],
)
def test_what_peft_would_act_on_is_refused_by_name(model, tiny_llama, tmp_path, settings, named):
    with pytest.raises(PipelinesError, match=f"{named}.*merge_and_unload"):
        model.with_adapter(adapter(tiny_llama, tmp_path, **settings))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"use_something_new": True}, "use_something_new"),
        ({"r": 4}, "rank 8 for .* does not call for"),
        ({"target_modules": ["q_proj"]}, "v_proj, which its adapter_config.json does not call for"),
        ({"layers_to_transform": [1]}, r"layers\.0.* does not call for"),
        ({"lora_alpha": "high"}, "is not valid"),
    ],
)
def test_an_edited_config(model, adapters, tmp_path, changes, message):
    edit_json(shutil.copytree(adapters["usual"], tmp_path / "adapter") / "adapter_config.json", **changes)
    with pytest.raises(PipelinesError, match=message):
        model.with_adapter(tmp_path / "adapter")


def test_files_that_are_wrong(model, smol, tiny_llama, adapters, tmp_path):
    folder = shutil.copytree(adapters["usual"], tmp_path / "adapter")
    weights = folder / "adapter_model.safetensors"
    tensors = load_file(weights)
    first = next(iter(tensors))

    def refused(message, path=folder, loaded=model):
        with pytest.raises(PipelinesError, match=message):
            loaded.with_adapter(path)

    refused("does not fit HuggingFaceTB.*to be", loaded=smol)
    refused("not a peft adapter", tiny_llama)
    refused("is a file; give the folder", weights)
    refused("cannot be had", tmp_path / "absent")
    save_file(tensors | {first: tensors[first] * np.nan}, weights)
    refused("not finite")
    save_file({name: tensor for name, tensor in tensors.items() if name != first}, weights)
    refused("needs an A and a B")
    weights.write_bytes(weights.read_bytes()[:-9])
    refused("truncated")
    weights.rename(folder / "adapter_model.bin")
    refused("takes torch to read")
    with pytest.raises(PipelinesError, match="needs the continuous cache strategy"):
        pipelines.load(tiny_llama, cache_strategy="naive", adapter=adapters["usual"])

"""Same bits, sampling, beams, speculation, stops and prompts, on real graphs."""

import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import pipelines
from pipelines.engine.sampling import Sampling, draw, weigh
from tests.support import GPT2, SMOL, reference
from tests.support.checkpoints import TEMPLATE, byte_tokenizer, copy_of, edit_json, random_ids, save_tokenizer


def test_same_bits_under_any_load(smol):
    ids, options = reference.prose_ids(SMOL, 300), {"max_new_tokens": 12, "echo": True, "logprobs": 5}
    alone = pipelines.load(SMOL, threads=1, max_num_steps=1, prefix_cache=False).generate(ids, **options)
    smol.reset_cache()
    # Behind the first two, the prompt is cut into chunks.
    assert smol.generate([random_ids(333), ids[:77], ids, [5]], **options)[2].logprobs == alone.logprobs
    cached = smol.generate(ids, **options)
    assert (cached.usage.cached_tokens, cached.logprobs) == (299, alone.logprobs)
    smol.reset_cache()
    assert smol.generate(ids + alone.token_ids, **options | {"max_new_tokens": 0}).logprobs == alone.logprobs


@pytest.mark.parametrize("seed", range(6))
def test_a_run_of_greedy_steps_equals_single_steps(tiny_llama, model, tmp_path, seed):
    """Both in what it gives and in what it leaves in the cache, wherever an end, a ban or a stop string falls."""
    prompts = [random_ids(length, seed) for length in (3, 29, 64)]
    free = model.generate(prompts[0], max_new_tokens=40, ignore_eos=True)
    folder = copy_of(tiny_llama, tmp_path / "copy")
    edit_json(folder / "generation_config.json", eos_token_id=free.token_ids[9 + seed])
    quick, single = (pipelines.load(folder, max_num_steps=steps) for steps in (8, 1))
    options = {"max_new_tokens": 37, "min_new_tokens": 4 * seed, "stop": free.text[4:6] if seed % 3 == 2 else ()}

    ours, theirs = (each.generate(prompts, **options) for each in (quick, single))
    for prompt, found, expected in zip(prompts, ours, theirs, strict=True):
        assert (found.token_ids, found.text) == (expected.token_ids, expected.text)
        assert found.finish_reason == expected.finish_reason
        whole = prompt + found.token_ids
        cached = quick.generate(whole, max_new_tokens=0, echo=True, logprobs=0)
        assert cached.usage.cached_tokens == len(whole) - 1
        assert cached.logprobs == single.generate(whole, max_new_tokens=0, echo=True, logprobs=0).logprobs


def test_threads_share_one_batch(model, monkeypatch):
    everyone, sizes = threading.Barrier(8), []

    def sample(seed, wait=everyone.wait):
        stream = model.stream(random_ids(seed + 1), max_new_tokens=200, temperature=1.0, seed=seed, ignore_eos=True)
        next(stream)
        wait()
        list(stream)
        return stream.completion.token_ids

    alone = [sample(seed, wait=lambda: None) for seed in range(8)]
    execute = model._model.execute
    monkeypatch.setattr(
        model._model, "execute", lambda inputs, *rows: sizes.append(len(inputs.sequences)) or execute(inputs, *rows)
    )
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(sample, range(8))) == alone
    assert max(sizes) == 8
    assert len(sizes) < 2 * 200


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "seed": 3}])
def test_speculation_is_exact_and_saves_passes(smol, options, monkeypatch):
    code = "def area(width, height):\n    return width * height\n\n"
    options = {"raw": True, "max_new_tokens": 40, "logprobs": 2, **options}
    loaded, passes = pipelines.load(SMOL, speculate=True), []
    execute = loaded._model.execute
    monkeypatch.setattr(loaded._model, "execute", lambda *inputs: passes.append(1) or execute(*inputs))
    assert loaded.generate(code * 4, **options).logprobs == smol.generate(code * 4, **options).logprobs
    assert len(passes) < options["max_new_tokens"]


@given(st.integers(0, 99), st.floats(0.2, 3), st.integers(0, 50), st.floats(0.05, 1), st.floats(0, 0.9))
def test_filters_keep_what_transformers_keeps(seed, temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).standard_normal(2000, np.float32) * 3
    scores = torch.tensor(logits, dtype=torch.float64)[None] / temperature
    warpers = transformers.TopKLogitsWarper(top_k or 2000), transformers.TopPLogitsWarper(top_p)
    for warper in (*warpers, transformers.MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    ids, weights = weigh(
        logits, Sampling(max_new_tokens=1, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    )
    found = np.zeros(2000)
    found[slice(None) if ids is None else ids] = weights / weights.sum()
    reference.assert_close(found, scores.softmax(-1)[0], 1e-5)


@given(st.integers(1, 3000), st.floats(0, 1, exclude_max=True))
def test_a_draw_falls_in_its_share(size, chance):
    weights = np.random.default_rng(size).random(size, np.float32) * (np.arange(size) % 3 != 1)
    index, ends = draw(weights, chance), np.cumsum(weights, dtype=np.float64) / weights.sum(dtype=np.float64)
    assert weights[index] > 0
    assert (ends[index - 1] if index else 0) - 1e-6 <= chance <= ends[index] + 1e-6


def test_samples_follow_the_references_distribution(model, tiny_llama):
    expected = torch.tensor(reference.logits(tiny_llama, [5, 6])[-1] / 0.7).softmax(-1).numpy()
    seen = Counter(model.generate([5, 6], max_new_tokens=1, temperature=0.7, seed=i).token_ids[0] for i in range(2000))
    reference.assert_close([seen[token] / 2000 for token in range(len(expected))], expected, 0.03)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.3},
        {"no_repeat_ngram_size": 2},
        {"num_beams": 4},
        {"num_beams": 3, "no_repeat_ngram_size": 2},
        {"num_beams": 8, "no_repeat_ngram_size": 1},  # The bans leave too few of the head's best tokens.
    ],
)
def test_options_as_in_transformers(gpt2, options):
    ids = gpt2.tokenize("The meaning of life is")
    found = gpt2.generate(ids, max_new_tokens=20, **options).token_ids
    assert found == reference.generate(GPT2, ids, max_new_tokens=20, **options)


def test_openais_penalties(model, tiny_llama):
    ids = [5]
    for _ in range(20):
        counts = np.bincount(ids[1:], minlength=300)
        ids.append(int(np.argmax(reference.logits(tiny_llama, ids)[-1] - 0.4 * counts - 0.3 * (counts > 0))))
    found = model.generate([5], max_new_tokens=20, frequency_penalty=0.4, presence_penalty=0.3, ignore_eos=True)
    assert found.token_ids == ids[1:]


def test_any_id_of_an_eos_list_ends_the_text(model, tiny_llama, tmp_path):
    free = model.generate([5], max_new_tokens=12, temperature=1.0, seed=0).token_ids
    edit_json(copy_of(tiny_llama, tmp_path / "copy") / "generation_config.json", eos_token_id=[2, free[3]])
    loaded = pipelines.load(tmp_path / "copy")
    ended = loaded.generate([5], temperature=1.0, seed=0)
    assert (ended.token_ids, ended.finish_reason) == (free[:4], "stop")
    assert loaded.generate([5], max_new_tokens=12, temperature=1.0, seed=0, ignore_eos=True).token_ids == free


def test_a_special_token_can_be_a_stop_string(model):
    ended = model.generate([5], logit_bias={0: 100}, stop="<s>", max_new_tokens=5)
    assert (ended.token_ids, ended.finish_reason) == ([0], "stop")


def test_a_stop_string_may_span_a_special_token_and_text(smol):
    options = {"raw": True, "ignore_eos": True, "max_new_tokens": 40}
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello!<|im_end|>\n" * 3 + "<|im_start|>user\nHi"
    free = smol.detokenize(smol.generate(prompt, **options).token_ids)
    before, stop, _ = free.partition("<|im_start|>user")
    assert stop
    ended = smol.generate(prompt, stop="<|im_start|>user", logprobs=0, **options)
    assert (ended.text, ended.finish_reason) == (re.sub(r"<\|\w+\|>", "", before), "stop")
    assert (
        "".join(ended.logprobs.tokens) == "".join(smol.stream(prompt, stop="<|im_start|>user", **options)) == ended.text
    )


def test_a_minimum_lifts_the_configs_maximum(tiny_llama, tmp_path):
    edit_json(copy_of(tiny_llama, tmp_path / "copy") / "generation_config.json", max_length=5)
    assert len(pipelines.load(tmp_path / "copy").generate([5], min_new_tokens=9).token_ids) == 9


def test_the_context_may_be_filled_but_not_exceeded(tiny_llama):
    loaded = pipelines.load(tiny_llama, max_length=50)
    assert len(loaded.generate(random_ids(40), ignore_eos=True).token_ids) == 10
    with pytest.raises(pipelines.PipelinesError, match=r"40 tokens and asks for 11 more.*holds 50"):
        loaded.generate(random_ids(40), max_new_tokens=11)


def test_a_template_and_a_tokenizer_give_one_bos(tiny_llama, tmp_path):
    folder = copy_of(tiny_llama, tmp_path / "copy")
    save_tokenizer(folder, byte_tokenizer(frame="<s> $A"), "{{ bos_token }}" + TEMPLATE)
    loaded, turns = pipelines.load(folder), [{"role": "user", "content": "Hi"}]
    ids = reference.tokenizer(folder).apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    assert ids.count(0) == 1
    assert reference.echoed(loaded, "Hi") == reference.echoed(loaded, turns) == reference.echoed(loaded, ids)
    assert reference.echoed(loaded, "<|im_end|>", raw=True) == reference.echoed(loaded, [0, 2])


@pytest.mark.parametrize(
    ("markers", "frame"),
    [
        (("<｜begin▁of▁sentence｜>", "<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"), None),
        (("<s>", "<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"), "<s> $A"),
        (("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"), None),
    ],
)
def test_filling_in_the_middle(tiny_llama, model, tmp_path, markers, frame):
    tokenizer = byte_tokenizer([marker for marker in markers if marker != "<s>"], frame=frame)
    save_tokenizer(copy_of(tiny_llama, tmp_path / "copy"), tokenizer)
    loaded = pipelines.load(tmp_path / "copy")
    *start, first, second, third = map(tokenizer.token_to_id, markers)
    by_hand = [*start, first, *model.tokenize("def f("), second, *model.tokenize("):\n"), third]
    options = {"max_new_tokens": 6, "logprobs": 1}
    assert loaded.generate("def f(", suffix="):\n", **options).logprobs == loaded.generate(by_hand, **options).logprobs
    with pytest.raises(pipelines.PipelinesError, match="no fill-in-the-middle markers"):
        model.generate("def f(", suffix="):\n")


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"logprobs": 21},
        {"max_new_tokens": 1.5},
        {"stop": ""},
        {"max_tokens": 5},
        {"logit_bias": [1]},
        {"logit_bias": {1: None}},
        {"ignore_eos": "false"},
        {"length_penalty": 2.0},
        {"truncate": True},
        {"num_beams": 2, "temperature": 1.0},
        {"system": "Be brief.", "raw": True},
    ],
)
def test_an_option_that_cannot_be_honoured_is_named(model, options):
    with pytest.raises(pipelines.PipelinesError, match=f"^{next(iter(options))} "):
        model.generate("Hi", **options)

"""Sequences, weights and scoring, against transformers."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file

import pipelines
from tests.support import GPT2, SMOL, reference
from tests.support.checkpoints import copy_of, random_ids, tiny
from tests.support.reference import assert_close, echoed

IDS = random_ids(90)
PINNED = """
import os, sys, pipelines
pipelines.load(sys.argv[1], threads=int(sys.argv[2]))
print(sum(len(os.sched_getaffinity(int(thread))) == 1 for thread in os.listdir("/proc/self/task")))
"""
IDLING = """
import os, re, sys, time, pipelines
from pathlib import Path

def wakeups():
    found = {thread: Path(f"/proc/{thread}/status").read_text() for thread in os.listdir("/proc/self/task")}
    return {thread: int(re.search(r"\\nvoluntary_ctxt_switches:(.*)", text)[1]) for thread, text in found.items()}

model = pipelines.load(sys.argv[1])
model.generate([5], max_new_tokens=1)
before = wakeups()
time.sleep(0.5)
restless = [thread for thread, count in wakeups().items() if count - before.get(thread, 0) > 200]
print(*(Path(f"/proc/{thread}/timerslack_ns").read_text() for thread in restless))
"""


@pytest.fixture
def no_compiling(model, monkeypatch):
    monkeypatch.setattr("pipelines.bundle.compiler.compile_plan", None)


def test_logits_and_hidden_states_after_a_rewind(smol):
    ids = reference.prose_ids(SMOL, 80)
    with smol.sequence() as sequence:
        assert_close(sequence.forward(ids, all_logits=True).logits, reference.logits(SMOL, ids))
        result = sequence.forward(ids[:9], start=41, hidden_states=True)
        assert sequence.token_ids == ids[:41] + ids[:9]
    assert_close(result.logits, reference.logits(SMOL, ids[:41] + ids[:9])[-1:])
    assert_close(result.hidden_states, reference.hidden_states(SMOL, ids[:41] + ids[:9])[41:])


@pytest.mark.skipif(sys.platform != "linux" or os.getuid(), reason="only Linux's root reads another thread's timers")
def test_an_idle_model_sleeps(tiny_llama):
    """Left alone, a thread of MAX's wakes thousands of times a second.

    One that may oversleep still wakes with any other timer on its core, so on a busy machine its count says nothing.
    """
    slacks = subprocess.check_output([sys.executable, "-c", IDLING, tiny_llama]).split()
    assert set(map(int, slacks)) <= {500_000_000}


@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) != 2, reason="counts on a pool of two threads"
)
@pytest.mark.parametrize(("threads", "pinned"), [("2", 2), ("1", 0)])
def test_threads_are_pinned_only_if_they_fill_the_cores(tiny_llama, threads, pinned):
    assert int(subprocess.check_output([sys.executable, "-c", PINNED, tiny_llama, threads])) == pinned


def test_a_real_model_after_a_weight_swap():
    loaded, theirs, ids = pipelines.load(GPT2), reference.model.__wrapped__(GPT2), reference.prose_ids(GPT2, 40)
    theirs.transformer.wte.weight.mul_(0.9)
    theirs.transformer.h[3].mlp.c_fc.weight.neg_()
    loaded.set_output_embeddings(theirs.lm_head.weight.numpy())
    loaded.set_weights({"transformer.h.3.mlp.c_fc.weight": theirs.transformer.h[3].mlp.c_fc.weight.numpy()})
    expected = theirs(reference.torch.tensor([ids]), output_hidden_states=True)
    result = loaded.sequence().forward(ids, all_logits=True, hidden_states=True)
    assert_close(result.logits, expected.logits[0])
    assert_close(result.hidden_states, expected.hidden_states[-1][0])


@pytest.mark.parametrize("as_arrays", [False, True])
def test_replacing_all_weights_resets_the_cache(model, no_compiling, tmp_path, as_arrays):
    other, sequence = tiny(tmp_path, seed=1), model.sequence()
    sequence.forward(IDS)
    model.set_weights(load_file(other / "model.safetensors") if as_arrays else other)
    assert sequence.token_ids == []
    assert_close(echoed(model, IDS), reference.logprobs(other, IDS))


def test_one_part_of_a_joined_matrix(model, no_compiling, tiny_llama, tmp_path):
    changed = {"model.layers.1.self_attn.k_proj.weight": np.full((32, 64), 0.1, np.float32)}
    model.set_weights(changed)
    copy = copy_of(tiny_llama, tmp_path / "copy", tensors=lambda weights: weights.update(changed))
    assert_close(echoed(model, IDS), reference.logprobs(copy, IDS))


def test_tied_embeddings_stay_tied(model, no_compiling, tiny_llama):
    stored = load_file(tiny_llama / "model.safetensors")["model.embed_tokens.weight"]
    assert np.array_equal(model.get_input_embeddings(), stored)
    model.set_input_embeddings(stored[::-1])
    assert np.array_equal(model.get_output_embeddings(), stored[::-1])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"model.norm.weight": np.ones(64, np.float32), "lm_head.weight": np.ones((299, 64), np.float32)}, "shape"),
        ({"model.nrom.weight": np.ones(64, np.float32)}, "no weight named model.nrom"),
        ({"model.norm.weight": np.ones(64, np.int32)}, "floating-point"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(model, weights, message):
    before = echoed(model, IDS)
    with pytest.raises(pipelines.PipelinesError, match=message):
        model.set_weights(weights)
    model.reset_cache()
    assert echoed(model, IDS) == before


def test_capacity_changes_without_compiling(model, no_compiling):
    before = echoed(model, IDS)
    model.configure(max_length=50, max_batch_size=2)
    with pytest.raises(pipelines.PipelinesError, match="holds 50"):
        echoed(model, IDS)
    model.configure(max_length=1024, max_batch_size=100)
    assert (model.max_length, model.max_batch_size, echoed(model, IDS)) == (1024, 100, before)
    with pytest.raises(pipelines.PipelinesError, match="at most 1024"):
        model.configure(max_length=1025)


@pytest.mark.parametrize(("ids", "start"), [([], None), ([300], None), ([-1], None), ([5], 4), ([5] * 1022, None)])
def test_a_bad_step_leaves_the_sequence_alone(model, ids, start):
    sequence = model.sequence()
    sequence.forward([5, 6, 7])
    with pytest.raises(pipelines.PipelinesError):
        sequence.forward(ids, start=start)
    assert sequence.token_ids == [5, 6, 7]


def test_own_loops_on_several_threads(model):
    def loop(seed):
        with model.sequence() as sequence:
            tokens = [int(sequence.forward(random_ids(20, seed)).logits.argmax())]
            for _ in range(15):
                tokens.append(int(sequence.forward(tokens[-1:]).logits.argmax()))
        return tokens == model.generate(random_ids(20, seed), max_new_tokens=16, ignore_eos=True).token_ids

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(loop, range(12)))


def test_dropped_streams_and_sequences_give_their_pages_back(tiny_llama):
    loaded = pipelines.load(tiny_llama, kv_cache_tokens=128)
    for _ in range(5):
        loaded.sequence().forward(IDS)
        next(loaded.stream(IDS[::-1], ignore_eos=True))
        gc.collect()
    assert len(loaded.generate(random_ids(100, 1), ignore_eos=True).token_ids) == 28


@pytest.mark.parametrize("stride", [None, 17])
def test_scoring_over_several_windows(stride):
    loaded = pipelines.load(SMOL, max_length=64)
    text = loaded.detokenize(reference.prose_ids(SMOL, 150))
    ids, expected = loaded.tokenize(text), []
    for start in range(0, len(ids), stride or 32):
        if len(expected) < len(ids) - 1:
            expected += reference.logprobs(SMOL, ids[start : start + 64])[len(expected) - start :].tolist()
    score = loaded.score(text, stride=stride)
    assert_close(score.logprobs.token_logprobs[1:], expected)
    assert (score.tokens, score.perplexity) == (len(ids) - 1, pytest.approx(np.exp(-np.mean(expected)), rel=1e-3))
    assert "".join(score.logprobs.tokens) == text


def test_a_reset_does_not_count_the_models_own_memory_against_it(model, monkeypatch):
    before = echoed(model, IDS)
    monkeypatch.setattr("pipelines.runtime.host.available_memory", lambda gpu: 1000)
    model.reset_cache()
    assert echoed(model, IDS) == before


def test_too_little_memory_is_reported_before_it_is_taken(tiny_llama, monkeypatch):
    with pytest.raises(pipelines.PipelinesError, match="set --kv-cache-tokens to at most"):
        pipelines.load(tiny_llama, kv_cache_tokens=10**11)
    monkeypatch.setattr("pipelines.runtime.host.available_memory", lambda gpu: 1000)
    with pytest.raises(pipelines.PipelinesError, match=r"weights .* need .* of memory"):
        pipelines.load(tiny_llama)

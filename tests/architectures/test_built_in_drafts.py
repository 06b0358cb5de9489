"""Qwen3.5's layer for multi-token prediction, and Gemma 4's assistant."""

import functools
import json

import numpy as np
import pytest
import torch
import transformers

import pipelines
from benchmarks.workloads import PROSE
from pipelines.bundle import cache, drafts
from pipelines.engine.speculative.estimates import PassCosts
from tests.support import FIXTURES, mtp, our_warnings, reference
from tests.support.checkpoints import copy_of, random_ids, tiny, tiny_assistant
from tests.support.drafts import PROMPTS, accepted, answers, draft_passes

pytestmark = [pytest.mark.extra_compile, pytest.mark.usefixtures("usual_costs")]
IDS, GUESSES = random_ids(600), [40, 7, 211]
QWENS = ["qwen3_5_text", "qwen3_5_moe_text"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family) / "model"
        if family in QWENS:
            return tiny(folder, family, mtp_num_hidden_layers=1)
        tiny_assistant(folder.with_name("model-assistant"))
        return tiny(folder, family)

    return make


@pytest.fixture
def unrounded(monkeypatch):
    monkeypatch.setattr(drafts, "_in_eight_bits", lambda draft: draft)


@pytest.fixture
def hopeful(monkeypatch):
    """A random draft's guesses fail, and a tiny one weighs nearly as much as its model, so few would be made."""
    monkeypatch.setattr("pipelines.engine.speculative.proposer.PassCosts", lambda _: PassCosts(draft_share=0.1))
    monkeypatch.setattr("pipelines.engine.speculative.estimates.Odds.note", lambda *_, held: None)


def logits_of(runs):
    return np.concatenate([run.head.logits for run in runs])


@pytest.mark.parametrize("family", QWENS)
def test_the_layer_gives_the_references_logits(checkpoint, family, unrounded, caplog):
    loaded, layer = pipelines.load(checkpoint(family)), mtp.Mtp(checkpoint(family))
    for length in (2, 9, 500):
        states = reference.hidden_states(checkpoint(family), IDS[: length - 1])
        for count, found in enumerate(logits_of(draft_passes(loaded, IDS[:length], GUESSES))):
            following, logits = layer.run(states, IDS[1:length] + GUESSES[:count])
            reference.assert_close(found, logits[-1])
            states = np.vstack([states, following[-1]])
    assert our_warnings(caplog) == []


def test_the_assistant_gives_transformers_logits(checkpoint, unrounded, caplog):
    folder = checkpoint("gemma4_text")
    loaded, model = pipelines.load(folder), reference.model(folder).model
    assistant = transformers.Gemma4AssistantForCausalLM.from_pretrained(f"{folder}-assistant")
    for length in (2, 9, 500):
        outputs = model(torch.tensor([IDS[: length - 1]]), return_shared_kv_states=True)
        states, shared = outputs.last_hidden_state[:, -1:], dict(outputs.shared_kv_states)
        # As much as a sliding layer's cache keeps
        shared["sliding_attention"] = [x[:, :, 1 - model.config.sliding_window :] for x in shared["sliding_attention"]]
        runs = draft_passes(loaded, IDS[:length], GUESSES)
        for token, found in zip([IDS[length - 1], *GUESSES], logits_of(runs), strict=True):
            joined = torch.cat([model.embed_tokens(torch.tensor([[token]])), states], -1)
            guess = assistant(inputs_embeds=joined, position_ids=torch.tensor([[length - 1]]), shared_kv_states=shared)
            reference.assert_close(found, guess.logits[0, 0])
            states = guess.last_hidden_state
    assert our_warnings(caplog) == []


@pytest.mark.parametrize("family", [QWENS[0], "gemma4_text"])
def test_the_graphs_loop_guesses_as_single_passes_do(checkpoint, family, unrounded):
    loaded = pipelines.load(checkpoint(family))
    first, second = draft_passes(loaded, IDS[:50], [7], passes=4)
    guesses = [*first.tokens[:, 0].tolist(), 7, *second.tokens[:, 0].tolist()]
    singles = draft_passes(loaded, IDS[:50], guesses)
    assert second.passes == 4
    assert np.array_equal(singles[-1].head.logits, second.head.logits)
    assert [run.head.top_ids[0, 0] for run in singles[-4:-1]] == guesses[-3:]


@pytest.mark.parametrize("family", [QWENS[0], "gemma4_text"])
def test_it_is_the_default_and_is_exported_and_changes_no_bit(checkpoint, family, hopeful, tmp_path, monkeypatch):
    expected = answers(pipelines.load(checkpoint(family), draft="none"))
    drafted = pipelines.load(checkpoint(family))
    assert drafted._hosted.draft.model.bundle.plan.family == family
    assert answers(drafted) == expected
    assert drafted._hosted.statistics().guessed_tokens > 300

    pipelines.export(checkpoint(family), tmp_path / "bundle")
    monkeypatch.setenv("PIPELINES_CACHE_DIR", str(tmp_path / "empty"))
    for choice in ("auto", "built-in"):
        exported = pipelines.load(tmp_path / "bundle", draft=choice, verify=True)
        assert answers(exported) == expected
        assert exported._hosted.statistics().guessed_tokens > 300
    assert not cache.entries()


@pytest.mark.slow
@pytest.mark.parametrize("family", [*QWENS, "gemma4_text"])
def test_on_a_quantized_model(checkpoint, family, hopeful):
    plain, drafted = (
        pipelines.load(checkpoint(family), quantization_encoding="q4_0", draft=each) for each in ("none", "auto")
    )
    assert answers(drafted, PROMPTS[1:]) == answers(plain, PROMPTS[1:])
    assert drafted._hosted.statistics().guessed_tokens > 300


@pytest.mark.slow
def test_most_guesses_of_a_trained_layer_hold(tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.engine.speculative.proposer.Proposer._look_up", lambda *_: [])
    mtp.trained(tmp_path, PROSE[:12000], steps=500)
    plain, drafted = (pipelines.load(tmp_path, draft=each) for each in ("none", "auto"))
    for start in range(13000, 21000, 1000):
        prompt, options = PROSE[start : start + 20], {"raw": True, "max_new_tokens": 40}
        assert drafted.generate(prompt, **options).token_ids == plain.generate(prompt, **options).token_ids
    guessed = drafted._hosted.statistics().guessed_tokens
    assert accepted(drafted) > max(guessed / 2, 8 * 40 / 2)


def test_one_of_another_model_is_refused(checkpoint, tiny_llama, tmp_path):
    gemma = checkpoint("gemma4_text")
    for model, draft, message in (
        (tiny_llama, "built-in", "has no such layers"),
        (tiny_llama, f"{gemma}-assistant", "of another family"),
        (gemma, tiny_assistant(tmp_path / "narrow", width=64), "of width 64 and not 72"),
        (gemma, tiny_assistant(tmp_path / "words", vocab_size=320), "with 320 tokens and not 300"),
        (gemma, tiny_assistant(tmp_path / "window", sliding_window=50), "no layer with the heads and the window"),
        (gemma, tiny_assistant(tmp_path / "heads", global_head_dim=48), "no layer with the heads and the window"),
    ):
        with pytest.raises(pipelines.PipelinesError, match=f"draft.*{message}"):
            pipelines.load(model, draft=draft)
    with pytest.raises(pipelines.PipelinesError, match="only guesses ahead for another model"):
        pipelines.load(f"{gemma}-assistant")


def test_a_faulty_one_never_keeps_its_model_from_running(checkpoint, tmp_path, caplog):
    gemma = copy_of(checkpoint("gemma4_text"), tmp_path / "gemma")
    tiny_assistant(tmp_path / "gemma-assistant", width=64)
    assert pipelines.load(gemma)._hosted.draft is None
    assert "runs without its built-in draft" in caplog.text
    for name, damage in (
        ("lacking", lambda weights: weights.pop("mtp.fc.weight")),
        ("misshapen", lambda weights: weights.update({"mtp.fc.weight": weights["mtp.fc.weight"][:9].copy()})),
    ):
        assert pipelines.load(copy_of(checkpoint(QWENS[0]), tmp_path / name, tensors=damage))._hosted.draft is None
        assert f"{name} has a layer for guessing ahead that is incomplete" in caplog.text


def test_version_8_files_still_open():
    """Never regenerate this: a trained Qwen3.5 with its built-in draft. The values are transformers'."""
    expected = json.loads((FIXTURES / "expected-v8.json").read_text())
    loaded = pipelines.load(FIXTURES / "bundle-v8", verify=True)
    reply = loaded.generate(expected["prompt"], max_new_tokens=len(expected["continuation"]), echo=True, logprobs=0)
    assert reply.token_ids == expected["continuation"]
    reference.assert_close(reply.logprobs.token_logprobs[1:], expected["logprobs"])
    assert accepted(loaded)

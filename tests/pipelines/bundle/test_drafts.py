"""Drafts on the real kernels: how they are chosen, made, exported and refused."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest

import pipelines
from architectures.weights.layouts import pack
from architectures.weights.quantize import dequantize, quantize, widen
from architectures.weights.requantize import requantize
from architectures.weights.specs import TensorInfo
from pipelines.bundle import cache, drafts
from pipelines.bundle.resolve import resolve
from pipelines.options import LoadOptions
from tests.support import FIXTURES, GRANITE, MINILM, SMOL, agents, reference
from tests.support.checkpoints import VOCABULARY, copy_of, tiny
from tests.support.drafts import PROMPTS, accepted, answers, draft_passes
from tests.support.processes import run, serving

pytestmark = pytest.mark.usefixtures("usual_costs")


@pytest.mark.parametrize("source", ["float32", "float16", "bfloat16", "int16", "q8_0"])
@pytest.mark.parametrize("layout", ["panels", "gated-panels"])
def test_a_copy_is_rounded_as_gguf_would(source, layout):
    values = np.random.default_rng(0).standard_normal((70, 96 * 50), np.float32)
    values[3] = 0
    info, rows = TensorInfo(source, layout, values.shape), quantize(values, source)
    exact, small = dequantize(rows, source), TensorInfo("q4_0", layout, values.shape)
    pieces = [piece.ravel() for piece in requantize(pack(rows, info), info, "q4_0")]
    found = widen(np.concatenate(pieces).reshape(small.stored_shape), small)
    wanted = dequantize(gguf.quantize(exact, gguf.GGMLQuantizationType.Q4_0), "q4_0")
    assert np.mean(found == wanted) > 0.97  # Where two weights are furthest from zero, either may set the scale.
    assert np.abs(found - exact).mean() < 1.002 * np.abs(wanted - exact).mean()


@pytest.mark.parametrize("cache_type", ["float32", "int16", "q8_0"])
@pytest.mark.parametrize("kind", ["copy", "smaller"])
def test_the_bits_are_those_of_a_run_without(tiny_llama, tmp_path, kind, cache_type):
    draft = "q4_0" if kind == "copy" else tiny(tmp_path / "other", rope_theta=9000.0)
    plain, drafted = (pipelines.load(tiny_llama, draft=each, kv_cache_dtype=cache_type) for each in ("none", draft))
    assert type(drafted._hosted.draft).__name__ == ("QuantizedDraft" if kind == "copy" else "SeparateDraft")
    for prompts in (PROMPTS[:1], PROMPTS):
        assert answers(drafted, prompts) == answers(plain, prompts)
    assert accepted(drafted) > 10


@pytest.mark.extra_compile
def test_a_real_models_tool_calls_have_the_bits_of_a_run_without():
    plain, drafted = (pipelines.load(GRANITE, draft=each) for each in ("none", "q4_0"))
    options = {"tools": agents.TOOLS, "max_new_tokens": 60, "logprobs": 3}
    for style in ({"temperature": 0}, {"temperature": 0.8, "seed": 1, "tool_choice": "required"}):
        wanted, found = (model.generate(agents.TASK, **options, **style) for model in (plain, drafted))
        assert found.tool_calls
        assert (found.token_ids, found.logprobs) == (wanted.token_ids, wanted.logprobs)
    assert accepted(drafted) > 10


def test_a_copys_best_logits_come_from_the_models_own_head(tiny_llama):
    (run,) = draft_passes(pipelines.load(tiny_llama, draft="q4_0"), [5, 6, 7], [])
    exact, best = reference.model(tiny_llama).lm_head.weight.numpy() @ run.hidden[0, 0], run.head.top_ids[0, :3]
    assert best.tolist() == np.argsort(-exact)[:3].tolist()
    reference.assert_close(run.head.logits[0, best], exact[best], 1e-4)
    assert np.array_equal(run.head.logits[0, run.head.top_ids[0]], run.head.top_logits[0])


def test_a_draft_scores_only_its_shortlist(tiny_llama, tmp_path, model, monkeypatch):
    other = tiny(tmp_path, rope_theta=9000.0)
    loaded, panels = pipelines.load(tiny_llama, draft=other), [0, 3, 9]
    (whole,), (part,) = (draft_passes(loaded, [5, 6, 7], [], each) for each in ([], panels))
    is_scored = np.isin(np.arange(VOCABULARY) // 32, panels)
    assert np.array_equal(part.head.logits[0], np.where(is_scored, whole.head.logits[0], -np.inf))

    monkeypatch.setattr("pipelines.engine.speculative.shortlist._FEWEST_PANELS", 6)
    for draft in (other, "q4_0"):
        loaded = pipelines.load(tiny_llama, draft=draft)
        assert (loaded._hosted.draft.scored_panels, loaded._hosted.draft.head_panels) == (6, 10)
        assert answers(loaded) == answers(model)
        assert accepted(loaded) > 10


def test_the_default_needs_a_large_model_of_floats_and_ample_memory(tiny_llama, monkeypatch):
    def default(memory=2**33, **options):
        return drafts.find_draft(resolve(str(tiny_llama), LoadOptions(**options)), LoadOptions(**options), memory)

    monkeypatch.setattr(drafts, "most_threads", lambda: 2)
    assert default() is None
    monkeypatch.setattr(drafts, "_SMALLEST_MODEL", 0)
    assert default().plan.tensors["embeddings"].dtype == "q4_0"
    assert default(memory=2**30) is default(quantization_encoding="q8_0") is default(cache_strategy="naive") is None
    real = resolve(SMOL, LoadOptions())
    assert drafts.QuantizedCopy(real, "q4_0").weight_bytes < 0.29 * real.weight_bytes


def test_without_room_for_the_default_the_model_runs_alone(tiny_llama, tmp_path, monkeypatch, caplog):
    def full(folder, size):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(
        drafts, "_default", lambda bundle, options, _, usual=drafts._default: usual(bundle, options, 2**33)
    )
    monkeypatch.setattr(drafts, "most_threads", lambda: 2)
    monkeypatch.setattr(drafts, "_SMALLEST_MODEL", 0)
    monkeypatch.setattr("pipelines.bundle.draft_copies.check_space", full)
    assert pipelines.load(copy_of(tiny_llama, tmp_path / "copy"))._hosted.draft is None
    assert "runs without a draft: [Errno 28]" in caplog.text


def test_a_draft_that_does_not_fit_is_refused_by_name(tiny_llama, tmp_path):
    for draft, options, message in (
        (SMOL, {}, f"{SMOL} has another vocabulary"),
        (MINILM, {}, f"cannot be {MINILM}, which does not generate"),
        (tiny(tmp_path / "deep", num_hidden_layers=12), {}, "deep is no smaller than"),
        (tmp_path / "absent", {}, "absent"),
        ("q8_0", {"quantization_encoding": "q4_0"}, "q8_0 is no smaller than the weights"),
        ("q4_0", {"cache_strategy": "naive"}, "continuous cache strategy"),
        (4, {}, "must be"),
    ):
        with pytest.raises(pipelines.PipelinesError, match=f"draft.*{message}"):
            pipelines.load(tiny_llama, draft=draft, **options)
    with pytest.raises(pipelines.PipelinesError, match="draft does not apply"):
        pipelines.load(MINILM, draft="q4_0")


def test_a_bundle_drafts_only_if_it_was_exported_so(tiny_llama, model, bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(drafts, "_SMALLEST_MODEL", 0)
    assert pipelines.load(bundle)._hosted.draft is None
    with pytest.raises(pipelines.PipelinesError, match="q4_0 was not exported"):
        pipelines.load(bundle, draft="q4_0")
    with pytest.raises(pipelines.PipelinesError, match="must be exported too"):
        pipelines.load(bundle, draft=SMOL)
    with pytest.raises(pipelines.PipelinesError, match="draft has weights"):
        pipelines.export(tiny_llama, bundle, draft="q4_0", weights=False)
    for _ in range(2):
        pipelines.export(tiny_llama, bundle, draft="q4_0")

    monkeypatch.setenv("PIPELINES_CACHE_DIR", str(tmp_path / "empty"))
    loaded = pipelines.load(bundle, verify=True)
    assert answers(loaded, PROMPTS[:1]) == answers(model, PROMPTS[:1])
    assert accepted(loaded)
    assert not cache.entries()

    (bundle / "draft" / "notes.txt").write_text("mine")
    with pytest.raises(pipelines.PipelinesError, match=r"holds notes\.txt"):
        pipelines.export(tiny_llama, bundle)
    shutil.rmtree(bundle / "draft")
    with pytest.raises(pipelines.PipelinesError, match="lacks its folder draft"):
        pipelines.load(bundle)
    assert pipelines.load(bundle, draft="none")._hosted.draft is None


@pytest.mark.extra_compile
def test_a_bundle_of_the_same_model_is_a_draft_without_compiling(tiny_llama, model, bundle, tmp_path, monkeypatch):
    pipelines.export(tiny_llama, tmp_path / "small", quantization_encoding="q4_0")
    monkeypatch.setenv("PIPELINES_CACHE_DIR", str(tmp_path / "empty"))
    loaded = pipelines.load(bundle, draft=tmp_path / "small")
    assert answers(loaded, PROMPTS[:1]) == answers(model, PROMPTS[:1])
    assert accepted(loaded)
    assert not cache.entries()


def test_the_command_and_the_server_count_guesses(tiny_llama):
    flags = "--draft", "q4_0", "--kv-cache-dtype", "float16"
    done = run("generate", "--model", tiny_llama, *flags, "--prompt", "Hi", "--max-new-tokens", 40, "--ignore-eos")
    held, guessed = map(int, re.findall(r"(\d+) of (\d+) guesses held", done.stderr)[0])
    assert held <= guessed > 0
    with serving(tiny_llama, *flags) as server:
        server.complete("Hi", max_tokens=40, extra={"ignore_eos": True})
        assert server.metric("accepted_tokens_total") <= server.metric("guessed_tokens_total") > 0


def test_version_5_files_still_open():
    """Never regenerate these: a bundle with a draft, and a q8_0 snapshot of version 3. The values are transformers'."""
    expected = json.loads((FIXTURES / "expected-v5.json").read_text())
    loaded = pipelines.load(FIXTURES / "bundle-v5", verify=True, kv_cache_dtype="q8_0")
    assert loaded.cache_load(FIXTURES / "snapshot-v3.safetensors") == len(expected["prompt"])
    warm = loaded.generate(expected["prompt"], max_new_tokens=12)
    assert (warm.usage.cached_tokens, warm.token_ids) == (len(expected["prompt"]) - 1, expected["continuation"])
    assert accepted(loaded)

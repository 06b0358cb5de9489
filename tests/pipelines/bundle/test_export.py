"""Exporting and importing."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pipelines
from tests.support import FIXTURES, MINILM, SMOL, reference
from tests.support.checkpoints import copy_of, edit_json, random_ids, tiny
from tests.support.processes import records, run
from tests.support.reference import assert_close, echoed

IDS = random_ids(40)
STALLING = """
import pathlib, shutil, sys, time, pipelines

def stall(*_):
    print(flush=True)
    time.sleep(600)

rename = pathlib.Path.rename
if sys.argv[3] == "copying":
    shutil.copyfile = stall
else:
    pathlib.Path.rename = lambda path, to: stall() if path.name == "new" else rename(path, to)
pipelines.export(*sys.argv[1:3])
"""


def edit_manifest(bundle, change):
    manifest = json.loads((bundle / "manifest.json").read_text())
    change(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_a_moved_bundle_runs_offline_with_empty_caches(smol, tmp_path):
    run("export", "--model", SMOL, "--output", tmp_path / "here")
    moved = (tmp_path / "here").rename(tmp_path / "there")
    for path in [*moved.iterdir(), moved]:
        path.chmod(0o555)
    empty = dict.fromkeys(("PIPELINES_CACHE_DIR", "MODULAR_CACHE_DIR", "HF_HOME"), str(tmp_path / "empty"))
    flags = "--serialized-model-path", moved, "--verify", "--prompt", "Hi", "--max-new-tokens", 8, "--logprobs", 2
    done = run("generate", *flags, env={**empty, "HF_HUB_OFFLINE": "1", "PYTHONPROFILEIMPORTTIME": "1"})
    assert records(done.stdout)[0]["logprobs"] == vars(smol.generate("Hi", max_new_tokens=8, logprobs=2).logprobs)
    assert not list(tmp_path.glob("empty/**/*.mef"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "max.engine" in imported
    assert not imported & {"transformers", "torch", "ray", "architectures.graphs"}


def test_an_encoder_exports_the_same_way(minilm, tmp_path):
    pipelines.load(MINILM, save_to_serialized_model_path=tmp_path / "bundle")
    assert pipelines.load(tmp_path / "bundle").embed("Hello").tolist() == minilm.embed("Hello").tolist()


def test_graphs_alone_serve_a_fine_tune(tiny_llama, tmp_path, request):
    pipelines.export(tiny_llama, tmp_path / "graphs", weights=False)
    assert {path.name for path in (tmp_path / "graphs").iterdir()} == {"manifest.json", "model.mef"}
    compiles, tuned = request.getfixturevalue("compiles"), tiny(tmp_path / "tuned", seed=1, eos_token_id=7)
    loaded = pipelines.load(tuned, serialized_model_path=tmp_path / "graphs")
    assert_close(echoed(loaded, IDS), reference.logprobs(tuned, IDS))
    assert not compiles
    with pytest.raises(pipelines.PipelinesError, match="without weights"):
        pipelines.load(tmp_path / "graphs")
    with pytest.raises(pipelines.PipelinesError, match="its intermediate_size is 128, and theirs is 96"):
        pipelines.load(tiny(tmp_path / "wider", intermediate_size=128), serialized_model_path=tmp_path / "graphs")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"max_version": "25.1"}, "MAX 25.1"),
        ({"kernel_fingerprint": "0"}, "kernels of another release"),
        ({"platform": "riscv64-linux"}, "riscv64"),
        ({"cpu_features": ["avx9000"]}, "avx9000"),
    ],
)
def test_graphs_that_do_not_fit_are_recompiled_and_never_run(model, bundle, compiles, caplog, change, reason):
    (bundle / "model.mef").write_bytes(b"")
    record = {"size": 0, "sha256": hashlib.sha256().hexdigest()}
    edit_manifest(
        bundle, lambda fields: (fields["graphs"].update(change), fields["files"].update({"model.mef": record}))
    )
    assert echoed(pipelines.load(bundle), IDS) == echoed(pipelines.load(bundle), IDS) == echoed(model, IDS)
    assert len(compiles) == 1
    assert reason in caplog.text


@pytest.mark.parametrize("name", ["model.mef", "weights.bin", "tokenizer.json", "manifest.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_missing_or_short_file_is_refused_by_name(bundle, name, damage):
    damage(bundle / name)
    with pytest.raises(pipelines.PipelinesError, match=name):
        pipelines.load(serialized_model_path=bundle)


@pytest.mark.parametrize(("name", "verify"), [("model.mef", False), ("tokenizer.json", False), ("weights.bin", True)])
def test_a_flipped_bit_is_refused(bundle, name, verify):
    flip_a_bit(bundle / name)
    with pytest.raises(pipelines.PipelinesError, match=f"{name} does not match its checksum"):
        pipelines.load(bundle, verify=verify)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: fields.update(format_version=99), "format version 99"),
        (lambda fields: fields["tensors"]["0.qkv"].update(shape=[64, 64]), "0.qkv"),
        (lambda fields: fields["tensors"]["0.out"].update(dtype="float16"), "do not fill"),
        (lambda fields: fields["tensors"].pop("norm"), "norm"),
        (lambda fields: fields["offsets"].update(norm=10**9), "do not fill"),
        (lambda fields: fields["config"].update(vocab_size=10**6), "embeddings"),
        (lambda fields: fields["config"].update(norm_eps=0.5), "not that of its graphs"),
        (lambda fields: fields["files"].update({"../other": fields["files"]["model.mef"]}), "other"),
    ],
)
def test_a_wrong_manifest_is_refused_before_max_reads_a_weight(bundle, change, message):
    edit_manifest(bundle, change)
    with pytest.raises(pipelines.PipelinesError, match=message):
        pipelines.load(bundle)


def test_export_replaces_only_a_bundle(tiny_llama, bundle, tmp_path):
    other = tiny(tmp_path / "other", seed=1)
    pipelines.export(other, bundle)
    assert_close(echoed(pipelines.load(bundle), IDS), reference.logprobs(other, IDS))
    (bundle / "notes.txt").write_text("mine")
    for target in (bundle, other, bundle / "notes.txt"):
        with pytest.raises(pipelines.PipelinesError, match=r"not a bundle|no part of a bundle"):
            pipelines.export(tiny_llama, target)
    assert (bundle / "notes.txt").read_text() == "mine"


def test_export_never_replaces_the_working_folder(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pipelines.PipelinesError, match="a new folder inside it"):
        pipelines.export(tiny_llama, ".")


def test_a_failed_export_leaves_the_old_bundle(model, bundle, tiny_llama, tmp_path, monkeypatch):
    def fill_the_disk(source, target):
        target.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    copy = copy_of(tiny_llama, tmp_path / "copy")
    edit_json(copy / "generation_config.json", eos_token_id=9)
    monkeypatch.setattr(shutil, "copyfile", fill_the_disk)
    with pytest.raises(pipelines.PipelinesError, match="No space left"):
        pipelines.export(copy, bundle)
    assert echoed(pipelines.load(bundle, verify=True), IDS) == echoed(model, IDS)
    assert {path.name for path in tmp_path.iterdir()} == {"bundle", "copy"}


@pytest.mark.parametrize("moment", ["copying", "replacing"])
def test_the_next_export_clears_up_after_a_killed_one(model, tiny_llama, bundle, tmp_path, moment):
    process = subprocess.Popen([sys.executable, "-c", STALLING, tiny_llama, bundle, moment], stdout=subprocess.PIPE)
    try:
        process.stdout.readline()
        pipelines.export(tiny_llama, tmp_path / "other")
        assert len(list(tmp_path.glob(".bundle.*"))) == 1  # It is still at work.
    finally:
        process.kill()
        process.communicate()
    pipelines.export(tiny_llama, tmp_path / "other")
    assert {path.name for path in tmp_path.iterdir()} == {"bundle", "other"}
    assert echoed(pipelines.load(bundle, verify=True), IDS) == echoed(model, IDS)


def test_version_1_files_still_open():
    """Never regenerate these: they stand for what users have stored. The expected values are transformers'."""
    expected = json.loads((FIXTURES / "expected-v1.json").read_text())
    loaded = pipelines.load(FIXTURES / "bundle-v1", verify=True)
    assert_close(echoed(loaded, expected["text"]), expected["logprobs"])
    loaded.reset_cache()
    assert loaded.cache_load(FIXTURES / "snapshot-v1.safetensors") == len(expected["logprobs"]) + 1
    warm = loaded.generate(expected["text"], max_new_tokens=4, echo=True, logprobs=0)
    assert (warm.usage.cached_tokens, warm.token_ids) == (len(expected["logprobs"]), expected["continuation"])
    assert_close(warm.logprobs.token_logprobs[1:-4], expected["logprobs"])


@pytest.mark.extra_compile
def test_version_2_files_still_open(caplog):
    """Never regenerate this either. It has each setting that version 2 added; the values are sentence-transformers'."""
    expected = json.loads((FIXTURES / "expected-v2.json").read_text())
    assert_close(
        pipelines.load(FIXTURES / "bundle-v2", verify=True).embed(expected["texts"], truncate=True),
        expected["vectors"],
        1e-4,
    )
    assert "sets query_length = 8, which is not applied" in caplog.text


@pytest.mark.extra_compile
def test_version_3_files_still_open():
    """Nor this. It has each quantized type; the values are transformers', with inputs rounded as the kernels do."""
    expected = json.loads((FIXTURES / "expected-v3.json").read_text())
    loaded = pipelines.load(FIXTURES / "bundle-v3", verify=True, kv_cache_dtype="float32")
    found = [echoed(loaded, ids) for ids in expected["prompts"]]
    # An activation that falls between two steps may round either way.
    errors = np.abs(np.subtract(found, expected["logprobs"]))
    assert np.quantile(errors, 0.75) < 1e-4
    assert errors.max() < 0.2


@pytest.mark.extra_compile
def test_version_4_files_still_open():
    """Nor these: a Gemma 4 that reranks, and a ModernBERT that classifies. The values are the references'."""
    expected = json.loads((FIXTURES / "expected-v4.json").read_text())
    ranked = pipelines.load(FIXTURES / "bundle-v4", verify=True).rerank("the thing", expected["texts"], truncate=True)
    scores = [each.relevance_score for each in sorted(ranked, key=lambda each: each.index)]
    assert_close(scores, expected["relevance"], 1e-4)
    found = pipelines.load(FIXTURES / "bundle-v4-classifier", verify=True).classify(expected["texts"][0])
    assert found.scores == pytest.approx(expected["scores"], abs=1e-4)

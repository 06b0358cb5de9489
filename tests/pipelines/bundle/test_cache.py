"""The cache of built bundles."""

import os
import shutil
from types import SimpleNamespace

import psutil
import pytest

import pipelines
from pipelines.bundle import cache
from tests.support import reference
from tests.support.checkpoints import copy_of, random_ids, tiny
from tests.support.processes import records, run, start, wait_for
from tests.support.reference import assert_close, echoed

IDS = random_ids(40)


def test_a_changed_folder_is_noticed_and_its_graphs_are_reused(compiles, tmp_path):
    for seed in (1, 2):
        folder = tiny(tmp_path / "checkpoint", seed=seed, eos_token_id=seed)
        reference.model.cache_clear()
        assert_close(echoed(pipelines.load(folder), IDS), reference.logprobs(folder, IDS))
    assert len(compiles) == 1


@pytest.mark.parametrize("name", ["weights.bin", "model.mef"])
def test_a_damaged_entry_is_built_again(tiny_llama, compiles, caplog, name):
    before = echoed(pipelines.load(tiny_llama), IDS)
    next(cache.cache_root().glob(f"*/*/{name}")).unlink()
    assert echoed(pipelines.load(tiny_llama), IDS) == before
    assert "Rebuilding" in caplog.text


def test_a_full_disk_leaves_nothing(tiny_llama, compiles, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(pipelines.PipelinesError, match="of disk is needed"):
        pipelines.load(tiny_llama)
    assert cache.entries() == []


def test_another_process_may_end_its_build_while_the_cache_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPELINES_CACHE_DIR", str(tmp_path))
    staging, scandir = tmp_path / "weights" / f".{'a' * 24}.01234567.partial" / "new", os.scandir
    staging.mkdir(parents=True)
    (staging.parent / "lock").write_text("12345")

    def scandir_too_late(folder):
        if os.fspath(folder) == str(staging):
            staging.rmdir()
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", scandir_too_late)
    assert [entry.size for entry in cache.entries()] == [5]
    assert not staging.exists()


def test_a_killed_build_and_then_two_at_once(model, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("PIPELINES_CACHE_DIR", str(tmp_path))
    command = "generate", "--model", tiny_llama, "--prompt", "Hi", "--max-new-tokens", 5, "--json"
    killed = start(*command)
    wait_for(lambda: list(tmp_path.glob("graphs/.*.partial")))
    children = psutil.Process(killed.pid).children(recursive=True)
    for process in (killed, *children):
        process.kill()
    killed.communicate()

    outputs = [process.communicate() for process in [start(*command), start(*command)]]
    expected = model.generate("Hi", max_new_tokens=5).token_ids
    assert [records(out.decode())[0]["token_ids"] for out, _ in outputs] == [expected] * 2
    assert sum(b"Compiling" in err for _, err in outputs) == 1
    assert [bool(entry.manifest) for entry in cache.entries()] == [True, True]


def test_listing_and_clearing(tiny_llama, compiles, tmp_path):
    other = copy_of(tiny_llama, tmp_path / "other")
    pipelines.load(tiny_llama), pipelines.load(other)
    (cache.cache_root() / "mine.txt").write_text("mine")
    run("cache", "clear", "--model", other)
    listing = run("cache", "list").stdout
    assert (str(tiny_llama) in listing, str(other) in listing) == (True, False)
    run("cache", "clear")
    assert (cache.entries(), (cache.cache_root() / "mine.txt").read_text()) == ([], "mine")


def test_an_edited_folder_keeps_one_copy_of_its_weights(tiny_llama, compiles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = copy_of(tiny_llama, tmp_path / "ft")
    pipelines.load(tiny_llama)
    for text in ("one", "two", "three"):
        (folder / "chat_template.jinja").write_text(text)
        assert pipelines.load("ft").generate("Hi", echo=True, max_new_tokens=0).text == text
    assert len(list(cache.cache_root().glob("weights/*/weights.bin"))) == 2
    for spelling in ("./ft", "ft/", folder, f"../{tmp_path.name}/ft"):
        pipelines.load("ft")
        run("cache", "clear", "--model", spelling)
        assert {entry.manifest.source for entry in cache.entries()} == {str(tiny_llama)}


def test_list_says_built_only_once_the_graphs_are_there(model, tiny_llama, tmp_path):
    def state():
        lines = run("list", env={"PIPELINES_CACHE_DIR": str(tmp_path)}).stdout.splitlines()
        return next(line for line in lines if line.endswith(str(tiny_llama)))

    bundle = model._model.bundle
    shutil.copytree(bundle.weights.path, tmp_path / "weights" / bundle.weights.path.name)
    assert " not compiled " in state()
    shutil.copytree(bundle.find_graphs().path, tmp_path / "graphs" / bundle.find_graphs().path.name)
    assert " built " in state()

"""The disk cache under real kernels and real processes."""

import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pipelines
from tests.support import SMOL
from tests.support.checkpoints import copy_of, random_ids
from tests.support.namespace import skip_without_namespaces
from tests.support.processes import Server, run, serving

SCORED = {"max_new_tokens": 5, "echo": True, "logprobs": 2}


@pytest.fixture(scope="module")
def folder(tiny_llama, tmp_path_factory):
    return copy_of(tiny_llama, tmp_path_factory.mktemp("long") / "model", max_position_embeddings=8192)


def once(folder, prompt, **options):
    model = pipelines.load(folder, **options)
    reply = model.generate(prompt, **SCORED)
    model._hosted.unload()
    return reply.usage.cached_tokens, (reply.token_ids, reply.logprobs)


def test_each_cache_type_finds_its_own_bits_after_an_unload(folder, tmp_path):
    prompt = random_ids(200)
    for kind in ("float32", "float16", "int16", "q8_0"):
        (cold, computed), (warm, read) = (once(folder, prompt, disk_cache=tmp_path, kv_cache_dtype=kind) for _ in "ab")
        assert (cold, warm, read) == (0, 192, computed)


def test_other_weights_find_nothing(folder, tmp_path):
    prompt = random_ids(200)
    once(folder, prompt, disk_cache=tmp_path)
    model, name = pipelines.load(folder, disk_cache=tmp_path), "model.norm.weight"
    assert model.generate(prompt, max_new_tokens=1).usage.cached_tokens == 192
    model.set_weights({name: np.full(model._hosted.model.config.hidden_size, 2, np.float32)})
    assert model.generate(prompt, max_new_tokens=1).usage.cached_tokens == 0


def test_what_follows_a_snapshot_stays_off_the_disk(folder, tmp_path):
    model, prompt = pipelines.load(folder), random_ids(200)
    model.generate(prompt[:100], max_new_tokens=1)
    model.cache_dump(tmp_path / "snapshot")
    model = pipelines.load(folder, disk_cache=tmp_path)
    model.cache_load(tmp_path / "snapshot")
    assert model.generate(prompt, max_new_tokens=1).usage.cached_tokens == 100
    model._hosted.unload()
    assert once(folder, prompt, disk_cache=tmp_path)[0] == 0


def test_a_refused_snapshot_leaves_the_disk_written(folder, tmp_path):
    model, prompt = pipelines.load(folder, disk_cache=tmp_path), random_ids(200)
    (tmp_path / "snapshot").write_text("not one")
    with pytest.raises(pipelines.PipelinesError):
        model.cache_load(tmp_path / "snapshot")
    model.generate(prompt, max_new_tokens=1)
    model._hosted.unload()
    assert once(folder, prompt, disk_cache=tmp_path)[0] == 192


def test_a_thread_may_outlive_the_main_one(folder, tmp_path):
    program = f"""
import threading, pipelines
model = pipelines.load({str(folder)!r}, disk_cache={str(tmp_path)!r})
work = lambda: (threading.main_thread().join(), model.generate([5] * 200, max_new_tokens=1))
threading.Thread(target=work).start()
"""
    assert (
        "Traceback"
        not in subprocess.run([sys.executable, "-c", program], capture_output=True, check=True, text=True).stderr
    )
    assert once(folder, [5] * 200, disk_cache=tmp_path)[0] == 192


def test_a_command_writes_all_before_it_ends(folder, tmp_path):
    flags = "generate", "-m", folder, "--max-new-tokens", 1, "--disk-cache", "缓存 dir", "--raw", "a" * 700
    assert ["672 cached" in run(*flags, cwd=tmp_path).stderr for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"disk_cache_size": "1GB"}, "needs a folder"),
        ({"disk_cache": "x", "disk_cache_size": 20}, "at least 1MB"),
        ({"disk_cache": "x", "disk_cache_size": "lots"}, "such as 500MB"),
        ({"disk_cache": "x", "prefix_cache": False}, "needs the prefix cache"),
        ({"disk_cache": __file__}, "cannot be kept in"),
    ],
)
def test_bad_options_are_refused(folder, options, words):
    with pytest.raises(pipelines.PipelinesError, match=words):
        pipelines.load(folder, **options)


def answer(server, prompt):
    reply = server.complete(prompt, max_tokens=4, logprobs=1)
    return reply.usage.prompt_tokens_details.cached_tokens, reply.choices[0].logprobs.token_logprobs


@pytest.fixture(scope="module")
def expected():
    """Prompts that share their beginnings, each with its scores."""
    prompts = [random_ids(200, seed % 3) + random_ids(150, 10 + seed) for seed in range(8)]
    with serving(SMOL, "--no-prefix-cache") as server:
        return [(prompt, answer(server, prompt)[1]) for prompt in prompts]


@pytest.mark.heavy
def test_kills_at_random_moments_change_no_answer(expected, tmp_path):
    chance, reused = random.Random(0), 0
    flags = "--disk-cache", tmp_path, "--disk-cache-size", "60MB", "--kv-cache-tokens", 1024
    for _ in range(12):
        with serving(SMOL, *flags) as server, ThreadPoolExecutor(2) as threads:
            cases = chance.sample(expected, len(expected))
            asked = [(threads.submit(answer, server, prompt), scores) for prompt, scores in cases]
            asked[0][0].result()
            time.sleep(chance.random())
            server.process.kill()
            assert "Traceback" not in server.log
        for each, scores in asked:
            assert each.exception() or each.result()[1] == scores
        reused += asked[0][0].result()[0]
        assert sum(path.stat().st_size for path in tmp_path.glob("prefixes/*")) <= 60e6
    assert reused > 0


@pytest.mark.heavy
def test_a_full_disk_changes_no_answer_and_stops_nothing(expected, tmp_path):
    """The disk is a small file system that only the server sees."""
    skip_without_namespaces()
    disk, log = tmp_path / "disk", tmp_path / "log"
    disk.mkdir()
    mounted = ["unshare", "--mount", "--map-root-user", "sh", "-c", 'mount -t tmpfs -o size=40m none "$0" && exec "$@"']
    serve = ["serve", "-m", SMOL, "--port", "0", "--disk-cache", disk, "--kv-cache-tokens", "384"]
    with log.open("w") as file:
        process = subprocess.Popen(
            [*mounted, disk, sys.executable, "-m", "pipelines", *serve], stderr=file, stdout=file
        )
    try:
        server, filler = Server(process, log, None), f"/proc/{process.pid}/root{disk}/filler"
        for is_full in (False, True, True, False):
            subprocess.run(["sh", "-c", 'cat /dev/zero >> "$0"' if is_full else ': > "$0"', filler], check=False)
            found = [answer(server, prompt) for prompt, _ in expected[:2] * 2]
            assert [scores for _, scores in found] == [scores for _, scores in expected[:2] * 2]
        assert [cached for cached, _ in found[2:]] == [320, 320]
        assert "Traceback" not in server.log
    finally:
        process.kill()
        process.wait()

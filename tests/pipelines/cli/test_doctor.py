import os
import re

import pytest
from click.testing import CliRunner

from pipelines.bundle import cache
from pipelines.cli.commands import doctor
from pipelines.doctor import checks
from pipelines.doctor.random_llama import RandomLlama, Sizes
from pipelines.system import cores
from pipelines.system.processor import processor
from tests.support import reference
from tests.support.checkpoints import random_ids
from tests.support.processes import run

SMALL = Sizes(hidden=64, inner=96, layers=2, heads=4, kv_heads=2, vocabulary=300)


def lines(text):
    return dict(re.findall(r"^(.+?)  +(.+)$", text, re.MULTILINE))


@pytest.mark.skipif("avx2" not in processor()[1], reason="needs AVX2")
def test_it_tells_of_limits_that_the_user_set():
    one_core = {"preexec_fn": lambda: os.sched_setaffinity(0, cores.logical_cores()[:1])}
    found = lines(run("doctor", env={"PIPELINES_INSTRUCTIONS": "avx2"}, **one_core).stdout)
    assert found["Instructions"] in ("AVX2", "AVX2, as PIPELINES_INSTRUCTIONS asks")
    assert found["Threads"] == "1 by default; --threads allows up to 1"


def test_its_reference_is_that_of_transformers(tmp_path):
    llama, ids = RandomLlama(SMALL), random_ids(50)
    llama.save(tmp_path)
    reference.assert_close(llama.forward(ids)[1], reference.logits(tmp_path, ids), 1e-4)


def test_it_times_powers_of_two_and_all_the_cores(monkeypatch):
    monkeypatch.setattr(cores, "most_threads", lambda: 24)
    monkeypatch.setattr(cores, "usual_threads", lambda: 12)
    assert checks.thread_counts() == [1, 2, 4, 8, 12, 16, 24]


@pytest.mark.extra_compile
def test_the_check_needs_no_network_and_no_torch(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import socket, sys\nsys.modules['torch'] = None\nsocket.socket.connect = socket.getaddrinfo = None\n"
    )
    found = lines(run("doctor", "--check", env={"PYTHONPATH": str(tmp_path), "TMPDIR": str(tmp_path)}).stdout)
    assert all(found[name].startswith("ok: ") for name in ("CPU, bfloat16", "CPU, q8_0", "1 thread"))
    left = [entry.manifest for entry in cache.entries() if entry.manifest and entry.manifest.contents]
    assert not any(manifest.source.startswith(str(tmp_path)) for manifest in left)


@pytest.mark.extra_compile
def test_wrong_numbers_fail_the_check(monkeypatch):
    forward = RandomLlama.forward
    monkeypatch.setattr(RandomLlama, "forward", lambda *arguments: [each * 1.01 for each in forward(*arguments)])
    monkeypatch.setattr(checks, "thread_counts", list)
    ended = CliRunner().invoke(doctor.command, ["--check"])
    assert str(ended.exception) == "these checks failed: CPU, bfloat16"
    assert lines(ended.stdout)["CPU, bfloat16"].startswith("FAILED: logits differ")


@pytest.mark.extra_compile
def test_the_check_of_a_gpu_passes_on_the_same_path_on_the_cpu():
    with checks.saved(RandomLlama(SMALL)) as trial:
        assert trial.on_device(cache_strategy="naive").startswith("logits differ")

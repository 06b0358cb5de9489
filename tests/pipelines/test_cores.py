"""Machines unlike this one."""

import json
import os
import subprocess
import sys

import pytest

from pipelines.system import cores
from tests.support.checkpoints import random_ids
from tests.support.cores import with_cores

AS_A_MAC = """
import json, mmap, os, sys, types
import filelock, max.engine, platformdirs, psutil

def without_linux_files(event, arguments):
    if event in ("open", "os.scandir", "os.listdir") and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError(arguments[0])

memory = types.SimpleNamespace(available=2**32, total=2**33, rss=0)
psutil.virtual_memory = lambda: memory
psutil.Process = lambda: types.SimpleNamespace(memory_info=lambda: memory)
del os.sched_getaffinity, os.sched_setaffinity, os.posix_fadvise, os.posix_fallocate, os.fdatasync
del mmap.MADV_HUGEPAGE, mmap.MAP_POPULATE
sys.platform = "darwin"
sys.addaudithook(without_linux_files)

import pipelines
from pipelines.doctor.facts import facts
tokens = pipelines.load(sys.argv[1]).generate([5, 6], max_new_tokens=5).token_ids
print(json.dumps([tokens, facts()]))
"""
SYSCTL = """#!/bin/sh
case $2 in machdep.cpu.brand_string) echo Apple M2;; hw.perflevel0.physicalcpu) echo 1;; *) exit 1;; esac
"""
ON_MANY = """
import functools, gc, json, sys
import pipelines
from pipelines.models import cpu

cpu.Helpers = functools.partial(cpu.Helpers, grain=1)
found = []
for threads in [1, 2, 7, 24, 64] * 2:
    model = pipelines.load(sys.argv[1], threads=threads)
    replies = model.generate(json.loads(sys.argv[2]), max_new_tokens=9, echo=True, logprobs=0)
    found.append([each.logprobs.token_logprobs for each in replies])
    if len(found) <= 5:
        assert model._model.graphs._helpers.join() == threads
    del model  # In the second round, while helpers are still about
    gc.collect()
print(json.dumps(found))
"""
LEAVING_AT_ONCE = """
import atexit, functools, os, pathlib, signal, sys
if sys.argv[2] == "step at the exit":
    atexit.register(lambda: step())  # Runs after our own handlers

import pipelines
from pipelines.models import cpu

cpu.Helpers = functools.partial(cpu.Helpers, grain=1)
model = pipelines.load(sys.argv[1], threads=7)
step = functools.partial(model.generate, [5, 6, 7], max_new_tokens=1)
for _ in range(8 * (sys.argv[2] == "fork")):
    step()
    if not os.fork():
        signal.alarm(60)
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
for task in pathlib.Path("/proc/self/task").iterdir():
    if (task / "comm").read_text().startswith(cpu._POOL_THREAD):  # They are to come late.
        os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))
step()
"""


@pytest.mark.parametrize(("allowed", "physical"), [(range(8), 4), ([0, 4], 1), ([0, 1, 5], 2)])
def test_siblings_count_as_one_core(tmp_path, monkeypatch, allowed, physical):
    for number in range(8):
        (tmp_path / f"cpu{number}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{number}/topology/thread_siblings_list").write_text(f"{number % 4},{number % 4 + 4}\n")
    monkeypatch.setattr(cores, "_PROCESSORS", tmp_path)
    monkeypatch.setattr(cores.cgroups, "cpu_limits", list)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert (cores.usual_threads(), cores.most_threads()) == (physical, len(allowed))


def test_a_model_gives_the_same_bits_on_up_to_64_threads(model, tiny_llama, tmp_path):
    prompts = [random_ids(600), random_ids(3, 1)]
    expected = [
        each.logprobs.token_logprobs for each in model.generate(prompts, max_new_tokens=9, echo=True, logprobs=0)
    ]
    command = [sys.executable, "-c", ON_MANY, tiny_llama, json.dumps(prompts)]
    assert json.loads(subprocess.check_output(command, env=with_cores(64, tmp_path))) == [expected] * 10


@pytest.mark.parametrize("ending", ["fork", "exit", "step at the exit"])
def test_a_process_may_fork_or_exit_while_helpers_are_about(model, tiny_llama, tmp_path, ending):
    command = [sys.executable, "-c", LEAVING_AT_ONCE, tiny_llama, ending]
    ended = subprocess.run(command, env=with_cores(7, tmp_path), capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "Traceback" not in ended.stderr


@pytest.mark.extra_compile
@pytest.mark.skipif(sys.platform != "linux", reason="it takes Linux's features away")
def test_a_model_loads_without_what_only_linux_has(model, tiny_llama, tmp_path):
    (tmp_path / "sysctl").write_text(SYSCTL)
    (tmp_path / "sysctl").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    tokens, facts = json.loads(subprocess.check_output([sys.executable, "-c", AS_A_MAC, tiny_llama], env=environment))
    assert tokens == model.generate([5, 6], max_new_tokens=5).token_ids
    assert facts["Processor"] == "Apple M2"
    assert facts["Threads"].startswith("1 by default")

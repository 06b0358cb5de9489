"""The prefix cache on disk, on the stand-in model."""

import errno
import os
import random
import resource
import shutil
import stat
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcache.disk import DiskCache
from kvcache.disk_folder import DiskFolder
from kvcache.prefix import Caller, scope_of
from pipelines.engine.engine import Engine
from tests.support.stand_in import StandIn, drive, request, words
from tests.support.states import BODIES

HYBRID = ("full", "window", "recurrent")


class Process:
    """A model from its start to its end."""

    def __init__(self, tokenizer, path, body=("full",), *, pages=200, limit=10**9, name="stand-in", **options):
        self._tokenizer, self.model = tokenizer, StandIn(tokenizer, pages, body=body, **options)
        self.disk = DiskCache(DiskFolder(path, limit), self.model.cache, name)
        self.engine = Engine(self.model, disk=self.disk)

    def run(self, arrivals, departures=()):
        """All replies must be as without any cache."""
        replies = drive(self.engine, arrivals, departures)
        assert not any(group.pool.in_use for group in self.model.cache.groups)
        for each, reply in replies.items():
            plain = StandIn(self._tokenizer, 200, body=self.model.body, prefix_cache=False)
            alone = drive(Engine(plain), [(0, each)])[each]
            assert (reply.token_ids, reply.scored) == (alone.token_ids, alone.scored)
        return replies

    def cached(self, prompt, *, echo=False, **changes):
        asked = replace(request(prompt, 3, echo=echo), **changes)
        self.model.passes.clear()
        cached = self.run([(0, asked)])[asked].end.cached_tokens
        assert sum(self.model.passes) == len(prompt) - cached + 2
        self.disk._writer.submit(int).result()
        return cached


def entries(path):
    return sorted(each for each in (path / "prefixes").iterdir() if len(each.name) == 32)


def on_disk(path):
    return sum(each.stat().st_blocks * 512 for each in entries(path))


@pytest.mark.parametrize("body", [*BODIES, ("recurrent",)])
def test_a_prefix_outlives_its_process(tokenizer, tmp_path, body):
    prompt = words(700, 0)
    assert Process(tokenizer, tmp_path, body).cached(prompt) == 0
    assert Process(tokenizer, tmp_path, body).cached(prompt + words(20, 1)) == 672
    assert Process(tokenizer, tmp_path, body).cached(prompt, echo=True) == 672
    midway = [*prompt[:600], 1, 1]
    assert Process(tokenizer, tmp_path, body).cached(midway) == (512 if "recurrent" in body else 576)
    assert Process(tokenizer, tmp_path, body).cached(prompt[:600] + [2] * 90) == 576


def test_an_evicted_prefix_comes_back(tokenizer, tmp_path):
    process = Process(tokenizer, tmp_path, HYBRID, pages=24)
    assert [process.cached(words(700, seed)) for seed in (0, 1, 0, 1)] == [0, 0, 672, 672]


def test_a_prefill_that_was_cut_off_goes_on(tokenizer, tmp_path):
    killed, asked = Process(tokenizer, tmp_path, HYBRID), request(words(1200, 0), 1)
    killed.engine.add(asked, asked)
    killed.engine.step()
    killed.disk.close()
    assert Process(tokenizer, tmp_path, HYBRID).cached(asked.tokens) == 512


def test_scopes_adapters_and_models_share_nothing(tokenizer, tmp_path):
    prompt = words(100, 0)
    others = [{}, {"caller": Caller(scope_of("a"))}, {"caller": Caller(scope_of("b"))}]
    others.append({"adapter": SimpleNamespace(key=b"adapter", address=0)})
    assert [Process(tokenizer, tmp_path).cached(prompt, **each) for each in others * 2] == [0] * 4 + [96] * 4
    assert Process(tokenizer, tmp_path, name="another").cached(prompt) == 0


def test_only_its_owner_can_read_it(tokenizer, tmp_path):
    (tmp_path / "prefixes").mkdir(0o755)
    (tmp_path / "notes.txt").write_text("mine")
    tmp_path.chmod(0o755)
    Process(tokenizer, tmp_path, limit=9000).cached(words(300, 0))
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in (tmp_path, *tmp_path.glob("prefixes/*"))}
    assert (modes.pop(tmp_path), set(modes.values())) == (0o755, {0o600})
    assert stat.S_IMODE((tmp_path / "prefixes").stat().st_mode) == 0o700
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_link_in_its_place_is_refused(tmp_path):
    (tmp_path / "prefixes").symlink_to(tmp_path)
    with pytest.raises(PermissionError, match="is a link"):
        DiskFolder(tmp_path, 10**6)


def test_it_keeps_the_beginnings_that_were_used_last(tokenizer, tmp_path):
    """A prefix that memory always has is in use too."""
    Process(tokenizer, tmp_path / "one").cached(words(33, 0))
    limit = 30 * on_disk(tmp_path / "one")
    first, second = (Process(tokenizer, tmp_path, limit=limit) for _ in range(2))
    for seed in range(1, 8):
        first.cached(words(321, 0))
        second.cached(words(321, seed))
        assert on_disk(tmp_path) <= limit
    assert [Process(tokenizer, tmp_path).cached(words(321, seed)) for seed in (0, 7, 1)] == [320, 320, 0]
    first.cached(words(2000, 9))
    assert on_disk(tmp_path) <= limit
    assert Process(tokenizer, tmp_path, limit=limit // 3).cached(words(2000, 9)) == 320


def test_a_damaged_entry_is_a_miss_and_is_written_again(tokenizer, tmp_path):
    prompt = words(200, 0)
    Process(tokenizer, tmp_path).cached(prompt)
    by_page = sorted(entries(tmp_path), key=lambda path: -path.stat().st_mtime_ns)
    shutil.copy(by_page[0], by_page[3])
    assert [Process(tokenizer, tmp_path).cached(prompt) for _ in range(2)] == [96, 192]


def test_a_full_disk_is_reported_once_and_outlasted(tokenizer, tmp_path, caplog):
    process = Process(tokenizer, tmp_path)
    with mock.patch("kvcache.disk_folder._open_privately", side_effect=OSError(errno.ENOSPC, "No space left")):
        assert [process.cached(words(200, seed)) for seed in (0, 1)] == [0, 0]
    assert caplog.text.count("No space left") == 1
    shutil.rmtree(tmp_path)
    process.cached(words(200, 0))
    assert Process(tokenizer, tmp_path).cached(words(200, 0)) == 192


def test_a_file_system_may_refuse_direct_writes(tmp_path):
    with mock.patch("kvcache.disk_folder.os.write", side_effect=OSError(errno.EINVAL, "Invalid argument")):
        DiskFolder(tmp_path, 10**6).write("0" * 32, np.full(9000, 7, np.uint8))
    content = np.zeros(9000, np.uint8)
    assert (DiskFolder(tmp_path, 10**6).read("0" * 32, content), set(content)) == (True, {7})


def test_a_write_that_falls_short_fails_and_leaves_no_file(tmp_path):
    folder, limits = DiskFolder(tmp_path, 10**9), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            folder.write("0" * 32, np.ones(2**23, np.uint8))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert entries(tmp_path) == []


def test_an_entry_that_another_process_wrote_stays(tmp_path):
    DiskFolder(tmp_path, 10**6).write("0" * 32, np.ones(9000, np.uint8))
    os.utime(*entries(tmp_path), ns=(1, 1))
    DiskFolder(tmp_path, 10**6).write("0" * 32, np.ones(9000, np.uint8))
    assert entries(tmp_path)[0].stat().st_mtime_ns == 1


def test_a_page_that_is_reused_before_its_turn_is_not_written(tokenizer, tmp_path):
    process, disk_is_slow = Process(tokenizer, tmp_path, pages=8), threading.Event()
    process.disk._writer.submit(disk_is_slow.wait)
    for seed in (0, 1):
        process.run([(0, request(words(250, seed), 1))])
    disk_is_slow.set()
    process.disk.close()
    assert [Process(tokenizer, tmp_path).cached(words(250, seed)) for seed in (0, 1)] == [0, 224]


def test_others_take_steps_while_a_prefix_is_read(tokenizer, tmp_path, monkeypatch):
    Process(tokenizer, tmp_path).cached(words(700, 0))
    monkeypatch.setattr("pipelines.engine.engine.STEP_SECONDS", 0)
    long, small = request(words(700, 0), 1), request([3], 5)
    replies = Process(tokenizer, tmp_path).run([(0, long), (1, small)])
    assert (replies[small].ended < replies[long].ended, replies[long].end.cached_tokens) == (True, 672)


def _damage(path, chance):
    content = np.fromfile(path, np.uint8)
    match chance.randrange(3):
        case 0:
            path.unlink()
        case 1:
            content[: chance.randrange(len(content) + 1)].tofile(path)
        case 2:
            content[chance.randrange(len(content) + 1) :][:1] ^= 1
            content.tofile(path)


@settings(max_examples=60)
@given(st.data(), st.sampled_from(BODIES), st.integers(10, 16), st.sampled_from([0, 1]), st.integers(0, 99))
def test_no_load_and_no_damage_changes_an_answer(tokenizer, tmp_path_factory, data, body, pages, seconds, seed):
    path, chance = tmp_path_factory.mktemp("disk"), random.Random(seed)
    lengths = st.sampled_from([0, 1, 31, 32, 33, 64, 70])
    styles = st.sampled_from([{}, {"echo": True}, {"num_beams": 2}, {"logprobs": None}])
    asked = st.builds(
        lambda a, b, new, style: request([3] * a + [4] * b + [5], new, **style),
        *(lengths, lengths, st.integers(0, 12), styles),
    )
    with (
        mock.patch("kvcache.manager.CHECKPOINT_INTERVAL", 32),
        mock.patch("pipelines.engine.engine.STEP_SECONDS", seconds),
    ):
        for _ in range(3):
            process = Process(tokenizer, path, body, pages=pages, slots=data.draw(st.integers(2, 8)))
            arrivals = data.draw(st.lists(st.tuples(st.integers(0, 5), asked), min_size=1, max_size=4))
            process.run(arrivals, [(when + 2, each) for when, each in arrivals[2::3]])
            process.disk.close()
            for file in [*entries(path), path / "prefixes" / "total"]:
                if chance.random() < 0.1:
                    _damage(file, chance)

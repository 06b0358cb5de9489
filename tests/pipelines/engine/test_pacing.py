"""Steps that are sized by time, on a stand-in model whose clock counts its work."""

import logging
from types import SimpleNamespace

import pytest

from pipelines.engine.engine import Engine
from pipelines.engine.events import End, Progress
from tests.support.stand_in import StandIn, request, words

_SECONDS_A_PASS, _SECONDS_A_TOKEN = 0.03, 0.01


class SlowMachine:
    def __init__(self, tokenizer):
        self.model = StandIn(tokenizer, 200, body=("window",))
        self.engine = Engine(self.model)

    def now(self):
        return sum(_SECONDS_A_PASS + _SECONDS_A_TOKEN * tokens for tokens in self.model.passes)

    def finish(self, asked):
        """The seconds that it takes, and its events."""
        self.engine.add(asked, asked)
        began, events = self.now(), []
        while not (events and isinstance(events[-1], End)):
            events += [event for event in self.engine.step() if event.request is asked]
        return self.now() - began, events


@pytest.fixture
def machine(tokenizer, monkeypatch):
    machine = SlowMachine(tokenizer)
    for module in ("engine", "prefill_log"):
        monkeypatch.setattr(f"pipelines.engine.{module}.time", SimpleNamespace(perf_counter=machine.now))
    return machine


@pytest.mark.parametrize(("count", "length"), [(1, 4000), (10, 400)])
def test_a_small_request_ends_soon_beside_a_long_prompt_or_many(machine, count, length):
    machine.engine.expects_others = True
    for seed in range(count):
        machine.engine.add(request(words(length, 10 + seed), 1), "long")
    machine.engine.step()
    del machine.model.passes[:]
    for seed in range(1, 6):
        machine.engine.step()
        assert machine.finish(request(words(20, seed), 12))[0] < 2
    assert max(machine.model.passes) <= 64 + 2


def test_a_long_prompt_keeps_half_of_the_time_beside_a_stream(machine):
    machine.engine.add(request([3], 4000), "stream")
    assert machine.finish(request(words(2000, 0), 1))[0] < 2.3 * 2000 * _SECONDS_A_TOKEN


def test_a_reply_keeps_half_of_the_time_whatever_its_prompt_was(machine):
    machine.engine.add(request(words(4000, 0), 1), "long")
    reading, writing = 600 * _SECONDS_A_TOKEN, 100 * (_SECONDS_A_PASS + _SECONDS_A_TOKEN)
    assert machine.finish(request(words(600, 1), 100))[0] < 2.5 * (reading + writing)


def test_a_caller_that_is_alone_gets_whole_chunks_and_hears_of_each(machine, caplog):
    with caplog.at_level(logging.INFO, "pipelines"):
        _, events = machine.finish(request(words(2000, 0), 1))
    assert [event.read_tokens for event in events if isinstance(event, Progress)] == [512, 1024, 1536, 2000]
    assert caplog.messages == [f"Reading a prompt: {n} of 2000 tokens (0 cached), 99 tokens/s." for n in (1024, 1536)]
    first = machine.finish(request(words(2000, 0), 1))[1][0]
    assert (first.cached_tokens, first.read_tokens) == (1999, 2000)

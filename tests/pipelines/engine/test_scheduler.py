"""The engine and scheduler on a stand-in model."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcache.prefix import Caller
from pipelines.engine.engine import Engine
from pipelines.engine.events import End, Error, Text
from tests.support.stand_in import LOGITS, StandIn, drive, request, state
from tests.support.states import BODIES, expected


@st.composite
def requests(draw, with_source):
    runs = draw(st.lists(st.tuples(st.integers(3, 4), st.sampled_from([1, 15, 32])), min_size=1, max_size=2))
    source = [draw(st.integers(3, 4))] * draw(st.sampled_from([3, 40])) if with_source else []
    style = draw(st.sampled_from([{}, {"temperature": 1.0, "seed": "1"}, {"num_beams": 2}]))
    tokens, new = [token for token, count in runs for _ in range(count)], draw(st.integers(0, 32))
    return request(tokens, new, source=source, echo=draw(st.booleans()), eos_ids=frozenset([2]), **style)


@settings(max_examples=250)
@given(
    st.data(), st.sampled_from([None, *BODIES]), st.integers(8, 12), st.sampled_from([5, 40, 512]), st.integers(2, 8)
)
def test_load_changes_no_answer_and_loses_no_page(tokenizer, data, body, pages, budget, batch_size):
    """Without a body, the model is an encoder-decoder."""
    with_source, body = body is None, body or ("full",)
    arrivals = data.draw(st.lists(st.tuples(st.integers(0, 9), requests(with_source)), min_size=1, max_size=9))
    departures = [(when + data.draw(st.integers(0, 9)), each) for when, each in arrivals[1::4]]
    owners = {each: data.draw(st.integers(0, 3)) for _, each in arrivals}
    options = {name: data.draw(st.booleans()) for name in ("speculate", "prefix_cache")}
    options |= {"max_num_steps": data.draw(st.sampled_from([1, 8])), "slots": data.draw(st.integers(2, 12))}
    engine = Engine(StandIn(tokenizer, pages, batch_size, body, **options))
    engine.scheduler.token_budget = budget
    with mock.patch("kvcache.manager.CHECKPOINT_INTERVAL", 23):
        replies = drive(engine, arrivals, departures, owners)

    assert not any(group.pool.in_use for group in engine.model.cache.groups)
    assert replies.keys() >= {each for _, each in arrivals} - {each for _, each in departures}
    for each, reply in replies.items():
        roomy = StandIn(tokenizer, 64, body=body, prefix_cache=False, max_num_steps=1)
        alone = drive(Engine(roomy), [(0, each)])[each]
        assert (reply.token_ids, reply.scored, reply.text) == (alone.token_ids, alone.scored, alone.text)
        assert reply.end.generated_tokens == len(reply.token_ids) <= each.sampling.max_new_tokens
        if not each.sampling.temperature and each.sampling.num_beams == 1:
            prefixes = (each.tokens + reply.token_ids[:i] for i in range(len(reply.token_ids)))
            states = (state(expected(body, prefix), each.source) for prefix in prefixes)
            assert reply.token_ids == [LOGITS[number].argmax() for number in states]


def test_a_full_pool_preempts_and_resumes(tokenizer):
    engine = Engine(StandIn(tokenizer, 4))
    totals = drive(engine, [(0, request([token] * 20, 70)) for token in (3, 4, 5)])
    assert engine.scheduler.preemptions > 0
    assert [len(total.token_ids) for total in totals.values()] == [70] * 3


@pytest.mark.parametrize("is_one_call", [True, False])
def test_a_shared_prefix_is_computed_once(tokenizer, is_one_call):
    engine = Engine(StandIn(tokenizer, 64))
    caller, requests = Caller(), [request([3] * 400 + [token], 1, echo=True) for token in (5, 6, 7, 8)]
    drive(engine, [(0, replace(each, caller=caller) if is_one_call else each) for each in requests])
    assert sum(engine.model.passes) == 404 + (0 if is_one_call else 3 * (400 % 32))


def test_a_long_prefill_does_not_stall_a_stream(tokenizer):
    engine, stream = Engine(StandIn(tokenizer, 64)), request([3], 100)
    engine.add(stream, "stream")
    engine.step()
    engine.add(request([4] * 1500, 1), "long")
    for _ in range(3):
        texts = [event for event in engine.step() if isinstance(event, Text) and event.request is stream]
        assert [len(text.token_ids) for text in texts] == [1]
    assert max(engine.model.passes) <= 514


def test_a_failed_request_fails_alone(tokenizer):
    engine = Engine(StandIn(tokenizer, 8))
    doomed, sound = request(list(range(24)), 1, no_repeat_ngram_size=1), request([3], 1)
    for each in (doomed, sound):
        engine.add(each, each)
    last = {event.request: event for event in engine.step()}
    assert (str(last[doomed].error)[:15], last[sound].reason) == ("the options ban", "length")
    assert engine.model.cache.primary.pool.in_use == 0


def test_a_request_fails_if_open_sequences_leave_it_no_room(tokenizer):
    engine = Engine(StandIn(tokenizer, 4))
    cache = engine.model.cache
    assert cache.reserve(cache.claim(), 96)
    starts_but_cannot_grow, cannot_start = request([3] * 20, 40), request([4] * 40, 1)
    for each in (starts_but_cannot_grow, cannot_start):
        engine.add(each, each)
    errors = [event for _ in range(30) for event in engine.step() if isinstance(event, Error)]
    assert [error.request for error in errors] == [starts_but_cannot_grow, cannot_start]
    assert all("open sequences" in str(error.error) for error in errors)
    assert cache.primary.pool.in_use == 3


def prompts(count, length, new, **sampling):
    return [request([5 + i % 19, 5 + i // 19 % 19, 5 + i // 361] + [3] * length, new, **sampling) for i in range(count)]


CROWDS = {
    "2,048 prompts that fill the batch": (4096, [prompts(2048, 0, 12)]),
    "2,048 prompts that fill the pool": (24, [prompts(2048, 0, 12)]),
    "prompts that each take a step's tokens": (4096, [prompts(8, 509, 1)]),
    "many requests that each take a step's tokens": (4096, [[each] for each in prompts(8, 600, 1)]),
    "more requests waiting for pages than a batch has places": (44, [[each] for each in prompts(70, 600, 1)]),
    "a prompt of many chunks": (4096, [prompts(1, 2500, 1)]),
    "64 beams that wait for a place": (4096, [prompts(1, 0, 300), prompts(1, 1, 40, num_beams=64)]),
    "64 beams that take every place": (4096, [prompts(2, 1, 20, num_beams=64)]),
    "a prompt that waits for pages": (24, [prompts(1, 200, 200), prompts(1, 0, 1) + prompts(2, 600, 1)[1:]]),
}


@pytest.mark.parametrize("crowd", CROWDS)
def test_small_requests_start_at_once_and_large_ones_still_end(tokenizer, crowd):
    """A small request comes every few steps for as long as the large ones last."""
    pages, large = CROWDS[crowd]
    engine = Engine(StandIn(tokenizer, pages, batch_size=64))
    for owner, requests_of_one in enumerate(large):
        for each in requests_of_one:
            engine.add(each, owner)
    unfinished, arrived, waits = set(itertools.chain(*large)), {}, []
    for step in range(5000):
        if step % 3 == 2:
            small = request([4, 5 + step % 19] + [4] * (step % 40), 30)
            engine.add(small, small)
            arrived[small] = step
        for event in engine.step():
            assert not isinstance(event, Error)
            if isinstance(event, Text) and event.request in arrived:
                waits.append(step - arrived.pop(event.request))
            if isinstance(event, End):
                unfinished.discard(event.request)
        if not unfinished:
            break
    assert not unfinished
    assert max([*waits, *(step - when for when in arrived.values())]) <= 4

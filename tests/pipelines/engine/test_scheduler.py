"""The engine and scheduler on a stand-in model, whose every output depends on all that it reads through the pages."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataprocessing.tokenizer import Tokenizer
from kvcache.paged import PagedKVCacheManager
from kvcache.params import PAGE_SIZE, KVCacheParams
from pipelines.engine.engine import Engine
from pipelines.engine.request import Request, Sampling, Update
from pipelines.models.base import ModelOutputs
from pipelines.models.batching import RaggedBatcher
from pipelines.models.decoder import Seq2SeqModel
from pipelines.models.logprobs import HeadOutputs
from pipelines.options import LoadOptions
from tests.support.checkpoints import byte_tokenizer

STATES = 1009
LOGITS = np.random.default_rng(0).standard_normal((STATES, 24), np.float32)
LOGITS[:, 3:5] += 2.5  # So that texts repeat themselves, and guesses sometimes hold.


def state(tokens, source):
    return hash((*source, -1, *tokens)) % STATES


class StandIn(Seq2SeqModel):
    def __init__(self, tokenizer, pages, batch_size=8, prefix_cache=True, **options):
        self.tokenizer, self.max_batch_size, self.options = tokenizer, batch_size, LoadOptions(**options)
        self.batcher = RaggedBatcher(PagedKVCacheManager(KVCacheParams(1, 1, 1, 1), pages, prefix_cache=prefix_cache))
        self._single_token_offsets = np.arange(batch_size + 1, dtype=np.int32)
        self.passes = []

    def execute(self, inputs, batcher, head_rows):
        self.passes.append(len(inputs.tokens))
        keys, hidden = self.cache.keys[:, 0, 0, :, 0], []
        for i, span in enumerate(itertools.pairwise(inputs.row_offsets)):
            table, source = inputs.page_table[i], []
            if inputs.source_table is not None:
                shared = inputs.source_offsets.searchsorted(span[0], "right") - 1
                source = keys[inputs.source_table[shared]].ravel()[: inputs.source_lengths[shared]].tolist()
            for token, position in zip(inputs.tokens[slice(*span)], inputs.positions[slice(*span)], strict=True):
                keys[table[position // PAGE_SIZE], position % PAGE_SIZE] = token
                hidden.append([state(keys[table].ravel()[: position + 1].tolist(), source)])
        return ModelOutputs(np.array(hidden, np.float32))

    def output_head(self, hidden):
        return HeadOutputs.from_logits(LOGITS[hidden[:, 0].astype(int)])


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    byte_tokenizer().save(str(path))
    return Tokenizer(path, {})


def request(tokens, new, *, source=(), echo=False, **sampling):
    sampling = Sampling(max_new_tokens=new, **sampling)
    return Request(
        tokens=tokens, source=list(source), sampling=sampling, logprobs=1, echo=[b""] * len(tokens) if echo else None
    )


def drive(engine, arrivals, departures=()):
    """Each is a list of (step, request). Returns the totals of the requests that ended."""
    totals = {each: Update(each) for _, each in arrivals}
    for step in range(3000):
        for action, plan in ((engine.add, arrivals), (engine.cancel, departures)):
            for each in (each for when, each in plan if when == step):
                action(each)
        if not (engine.scheduler.running or engine.scheduler.waiting) and step >= max(when for when, _ in arrivals):
            return {each: total for each, total in totals.items() if total.final}
        for update in engine.step():
            assert not update.error
            totals[update.request].absorb(update)
    raise AssertionError("the engine makes no progress")


@st.composite
def requests(draw, with_source):
    runs = draw(st.lists(st.tuples(st.integers(3, 4), st.sampled_from([1, 15, 32])), min_size=1, max_size=2))
    source = [draw(st.integers(3, 4))] * draw(st.sampled_from([3, 40])) if with_source else []
    style = draw(st.sampled_from([{}, {"temperature": 1.0, "seed": "1"}, {"num_beams": 2}]))
    tokens, new = [token for token, count in runs for _ in range(count)], draw(st.integers(0, 32))
    return request(tokens, new, source=source, echo=draw(st.booleans()), eos_ids=frozenset([2]), **style)


@settings(max_examples=150)
@given(st.data(), st.booleans(), st.integers(8, 12), st.sampled_from([5, 40, 512]), st.integers(2, 8))
def test_load_changes_no_answer_and_loses_no_page(tokenizer, data, with_source, pages, budget, batch_size):
    arrivals = data.draw(st.lists(st.tuples(st.integers(0, 9), requests(with_source)), min_size=1, max_size=9))
    departures = [(when + data.draw(st.integers(0, 9)), each) for when, each in arrivals[1::4]]
    options = {name: data.draw(st.booleans()) for name in ("speculate", "prefix_cache")}
    engine = Engine(StandIn(tokenizer, pages, batch_size, max_num_steps=data.draw(st.sampled_from([1, 8])), **options))
    engine.scheduler.token_budget = budget
    totals = drive(engine, arrivals, departures)

    assert engine.model.cache.pool.in_use == 0
    assert totals.keys() >= {each for _, each in arrivals} - {each for _, each in departures}
    for each, total in totals.items():
        alone = drive(Engine(StandIn(tokenizer, 64, prefix_cache=False, max_num_steps=1)), [(0, each)])[each]
        assert (total.token_ids, total.scored, total.text) == (alone.token_ids, alone.scored, alone.text)
        if not each.sampling.temperature and each.sampling.num_beams == 1:
            prefixes = (each.tokens + total.token_ids[:i] for i in range(len(total.token_ids)))
            assert total.token_ids == [LOGITS[state(prefix, each.source)].argmax() for prefix in prefixes]


def test_a_full_pool_preempts_and_resumes(tokenizer):
    engine = Engine(StandIn(tokenizer, 4))
    totals = drive(engine, [(0, request([token] * 20, 70)) for token in (3, 4, 5)])
    assert engine.scheduler.preemptions > 0
    assert [len(total.token_ids) for total in totals.values()] == [70] * 3


def test_a_shared_prefix_is_computed_once(tokenizer):
    engine = Engine(StandIn(tokenizer, 64))
    drive(engine, [(0, request([3] * 400 + [token], 1, echo=True)) for token in (5, 6, 7, 8)])
    assert sum(engine.model.passes) == 404


def test_a_long_prefill_does_not_stall_a_stream(tokenizer):
    engine, stream = Engine(StandIn(tokenizer, 64)), request([3], 100)
    engine.add(stream)
    engine.step()
    engine.add(request([4] * 1500, 1))
    assert [[len(u.token_ids) for u in engine.step() if u.request is stream] for _ in range(3)] == [[1]] * 3
    assert max(engine.model.passes) <= 514


def test_a_failed_request_fails_alone(tokenizer):
    engine, doomed = Engine(StandIn(tokenizer, 8)), request(list(range(24)), 1, no_repeat_ngram_size=1)
    engine.add(doomed)
    engine.add(request([3], 1))
    assert [(str(update.error)[:15], update.finish_reason) for update in engine.step()] == [
        ("the options ban", None),
        ("None", "length"),
    ]
    assert engine.model.cache.pool.in_use == 0

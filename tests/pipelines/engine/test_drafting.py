"""Drafts on the stand-in model: whatever they guess and however they are scheduled, they change nothing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipelines.engine.engine import Engine
from pipelines.engine.events import Error
from pipelines.engine.speculative.draft_models import QuantizedDraft, SeparateDraft
from pipelines.engine.speculative.estimates import PassCosts
from pipelines.models.logprobs import HeadOutputs
from tests.support.stand_in import LOGITS, StandIn, drive, request, state
from tests.support.states import BODIES

NOISE = np.random.default_rng(1).standard_normal(LOGITS.shape, np.float32)
NOTE_MODEL = PassCosts.note_model


class Noisy(StandIn):
    noise = 0.0

    def head(self, hidden):
        states = hidden[:, 0].astype(int)
        return HeadOutputs.from_logits(LOGITS[states] + self.noise * NOISE[states])


class Copy(QuantizedDraft):
    """As a real one, it leaves keys in the model's pages that are not the model's."""

    def __init__(self, model, noise, share):
        self.model, self.noise, self.share = model, noise, share
        self._bundle = model.bundle
        self.reset()

    def begin(self, contexts):
        model, fed = self.model, [[] for _ in contexts]

        sequences = [self._forks.get(each, each.held) for each in contexts]

        def run(chunks):
            for number, group in model.cache.slot_groups.items():  # It starts over at each pass.
                for fork, each in zip(sequences, contexts, strict=True):
                    group.storage[fork.tables[number][0]] = group.storage[each.held.tables[number][0]]
            inputs = model.prepare_initial_token_inputs(sequences, chunks)
            return model.forward(inputs).hidden[inputs.row_offsets[1:] - 1, 0].astype(int)

        def next_pass(tokens):
            for chunk, token in zip(fed, tokens, strict=True):
                chunk.append(token)
            states = run(fed)
            run([[99] * len(chunk) for chunk in fed])
            return HeadOutputs.from_logits(LOGITS[states] + self.noise * NOISE[states])

        return next_pass([each.tokens[-1] for each in contexts]), next_pass


def smaller(model, body, noise, pages=64, max_length=1000, **options):
    own = Noisy(model.tokenizer, pages, model.max_batch_size, body, **options)
    own.noise, own.max_length, own.bundle.weight_bytes = noise, max_length, 0.01
    return SeparateDraft(model, own), own


@pytest.fixture(scope="module", autouse=True)
def usual_costs():
    """The clock would make the tests differ from run to run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PassCosts, "note_model", lambda *_: None)
        yield


STYLES = [
    {},
    {"temperature": 0.8, "seed": "1"},
    {"temperature": 1.0, "top_p": 0.8, "top_k": 9, "seed": "2", "frequency_penalty": 0.3},
    {"repetition_penalty": 1.3, "min_new_tokens": 9},
    {"no_repeat_ngram_size": 4, "forced_eos": 2},
    {"stops": ('"!', "$%")},
    {"num_beams": 2},
]


@st.composite
def requests(draw):
    tokens = [draw(st.integers(3, 4))] * draw(st.sampled_from([1, 30, 55, 60])) + [draw(st.integers(5, 9))]
    style = draw(st.sampled_from(STYLES))
    return request(
        tokens, draw(st.sampled_from([1, 2, 9, 35])), echo=draw(st.booleans()), eos_ids=frozenset([2]), **style
    )


def test_no_draft_changes_a_bit(tokenizer):
    counts = np.zeros(3, int)

    @settings(max_examples=150)
    @given(st.data(), st.sampled_from(BODIES), st.sampled_from([7, 7, 8, 40]), st.sampled_from([0.0, 0.3, 3.0]))
    def check(data, body, pages, noise):
        arrivals = data.draw(st.lists(st.tuples(st.integers(0, 9), requests()), min_size=1, max_size=7))
        departures = [(when + data.draw(st.integers(0, 9)), each) for when, each in arrivals[1::4]]
        options = {name: data.draw(st.booleans()) for name in ("speculate", "prefix_cache")}
        model = StandIn(tokenizer, pages, 4, body, slots=data.draw(st.sampled_from([2, 5, 40])), **options)
        if data.draw(st.booleans()):
            draft = Copy(model, noise, share=0.01)
        else:
            limits = data.draw(st.sampled_from([{"slots": 60}, {"pages": 3}, {"max_length": 50}]))
            draft, _ = smaller(model, body, noise, prefix_cache=options["prefix_cache"], **limits)
        engine = Engine(model, draft)
        engine.proposer._costs.model = lambda rows: 1 + rows / 50  # So that whole batches guess.
        replies = drive(engine, arrivals, departures)

        assert not any(group.pool.in_use for group in model.cache.groups)
        for each, reply in replies.items():
            alone = drive(Engine(StandIn(tokenizer, 64, body=body, max_num_steps=1)), [(0, each)])[each]
            assert (reply.token_ids, reply.scored, reply.text) == (alone.token_ids, alone.scored, alone.text)
            assert reply.end.reason == alone.end.reason
        counts[:] += (
            engine.proposer.accepted_tokens,
            engine.proposer.guessed_tokens - engine.proposer.accepted_tokens,
            engine.scheduler.preemptions,
        )

    check()
    assert all(counts > (1000, 1000, 1))


@pytest.mark.parametrize("style", STYLES[:5])
@pytest.mark.parametrize("kind", ["copy", "smaller"])
def test_a_perfect_draft_is_never_wrong(tokenizer, kind, style):
    """So it draws the model's random numbers, and applies its penalties."""
    model = StandIn(tokenizer, 64)
    engine = Engine(model, Copy(model, 0, 0.01) if kind == "copy" else smaller(model, ("full",), 0)[0])
    engine.proposer._look_up = lambda job: []
    drive(engine, [(0, request([3] * 600, 100, **style))])
    assert engine.proposer.accepted_tokens == engine.proposer.guessed_tokens > 70


@pytest.mark.parametrize("slots", [8, 30])
@pytest.mark.parametrize("kind", ["copy", "smaller"])
def test_a_wrong_guess_costs_a_hybrid_nothing_but_its_row(tokenizer, kind, slots):
    """Also where the reply passes a checkpoint."""
    body, asked = ("full", "recurrent"), request([3] * 480, 100, temperature=1.0, seed="1")
    model = StandIn(tokenizer, 64, body=body, slots=slots)
    draft, own = (Copy(model, 0.3, 0.01), None) if kind == "copy" else smaller(model, body, 0.3, slots=slots // 2)
    engine, fed, execute = Engine(model, draft), [], model.execute
    model.execute = lambda inputs, *rows: fed.append(len(inputs.chunks[0])) or execute(inputs, *rows)
    tokens = drive(engine, [(0, asked)])[asked].token_ids
    assert tokens == drive(Engine(StandIn(tokenizer, 64, body=body)), [(0, asked)])[asked].token_ids
    assert engine.proposer.guessed_tokens > engine.proposer.accepted_tokens > 30
    assert sum(fed) == 579 + engine.proposer.guessed_tokens - engine.proposer.accepted_tokens
    assert [model.cache.claim((asked.tokens + tokens)[:end]).length for end in (470, 540)] == [448, 512]
    assert own is None or max(own.passes[1:]) < 10


def test_a_smaller_model_reads_each_token_once(tokenizer):
    model = StandIn(tokenizer, 64)
    draft, own = smaller(model, ("full",), 0)
    drive(Engine(model, draft), [(0, request([3] * 700, 100, temperature=1.0, seed="1"))])
    assert max(own.passes) == 512
    assert 780 < sum(own.passes) < 830


def test_it_steps_back_when_guesses_fail_or_the_batch_grows(tokenizer):
    def guesses(noise, sequences):
        model = StandIn(tokenizer, 512, batch_size=16)
        draft, begun = Copy(model, noise, share=0.28), []
        draft.prepare = lambda contexts, steps: begun.append(1) or contexts
        drive(Engine(model, draft), [(0, request([3], 400, temperature=2.0, seed=str(i))) for i in range(sequences)])
        return len(begun)

    assert guesses(0, 1) > 40
    assert guesses(30, 1) < 30
    assert guesses(0, 16) == 0


def test_costs_are_learned_while_the_machine_changes_speed(monkeypatch):
    monkeypatch.setattr(PassCosts, "note_model", NOTE_MODEL)
    costs, true = PassCosts(0.3), {2: 1.0, 4: 1.1, 6: 2.0}
    for step in range(600):
        rows, seconds = (2, 4, 6)[step % 3], 0.05 * (1.3 + np.sin(step / 40) / 3)
        costs.note_model(rows, true[rows] * seconds)
        costs.note_draft(1, 0.6 * seconds)
    found = np.array([costs.model(4), costs.model(6), costs.draft(1)]) / costs.model(2)
    np.testing.assert_allclose(found, [1.1, 2.0, 0.6], rtol=0.1)


def test_an_output_that_is_not_finite_fails_after_a_guess_too(tokenizer):
    first = request([3], 9)
    tokens = drive(Engine(StandIn(tokenizer, 8)), [(0, first)])[first].token_ids
    model, broken = StandIn(tokenizer, 8), LOGITS.copy()
    broken[state([3, *tokens[:3]], [])] = np.nan
    model.head = lambda hidden: HeadOutputs.from_logits(broken[hidden[:, 0].astype(int)])
    engine = Engine(model, Copy(model, 0, 0.01))
    engine.add(first, first)
    (error,) = (event.error for _ in range(2) for event in engine.step() if isinstance(event, Error))
    assert "not finite" in str(error)

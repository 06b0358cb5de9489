"""Drafts on the stand-in model: whatever they guess and however they are scheduled, they change nothing."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcache.prefix import Caller
from pipelines.engine.engine import Engine
from pipelines.engine.events import Error
from pipelines.engine.speculative.estimates import PassCosts
from pipelines.engine.speculative.shortlist import Shortlist, joined
from pipelines.grammar.matcher import GrammarCompiler
from pipelines.grammar.replies import ReplyShape
from pipelines.models.logprobs import HeadOutputs
from tests.support.stand_in import LOGITS, StandIn, drive, request, state
from tests.support.stand_in_drafts import KINDS, make_draft
from tests.support.states import BODIES

NOTE_MODEL = PassCosts.note_model
pytestmark = pytest.mark.usefixtures("usual_costs")
STYLES = [
    {},
    {"logprobs": None},
    {"temperature": 0.8, "seed": "1"},
    {"temperature": 1.0, "top_p": 0.8, "top_k": 9, "seed": "2", "frequency_penalty": 0.3},
    {"repetition_penalty": 1.3, "min_new_tokens": 9},
    {"no_repeat_ngram_size": 4, "forced_eos": 2},
    {"regex": "([!-(]{2}[0-5])+"},
    {"regex": "([!-+][,-5]{1,3})+", "temperature": 1.0, "seed": "3"},
    {"logprobs": None, "min_new_tokens": 9, "suppress_tokens": frozenset([4]), "bad_words": ([3, 3],)},
    {"stops": ('"!', "$%")},
    {"stops": ('"!', "$%"), "logprobs": None},
    {"num_beams": 2},
]


def styled(tokenizer, tokens, new, *, regex=None, **options):
    if regex:
        compiler = GrammarCompiler(tokenizer, LOGITS.shape[1], [2], "regex")
        options["grammar"] = compiler.compile(ReplyShape(regex=regex), set())
    return request(tokens, new, **options)


@st.composite
def requests(draw, tokenizer):
    tokens = [draw(st.integers(3, 4))] * draw(st.sampled_from([1, 30, 55, 60])) + [draw(st.integers(5, 9))]
    new, style = draw(st.sampled_from([1, 2, 9, 35])), draw(st.sampled_from(STYLES))
    echo = "logprobs" not in style and draw(st.booleans())
    return styled(tokenizer, tokens, new, echo=echo, eos_ids=frozenset([2]), **style)


@pytest.mark.parametrize("kind", KINDS)
def test_no_draft_changes_a_bit(tokenizer, kind):
    counts = np.zeros(3, int)

    @settings(max_examples=120)
    @given(st.data(), st.sampled_from(BODIES), st.sampled_from([7, 7, 8, 40]), st.sampled_from([0.0, 0.3, 3.0]))
    def check(data, body, pages, noise):
        arrivals = data.draw(st.lists(st.tuples(st.integers(0, 9), requests(tokenizer)), min_size=1, max_size=7))
        departures = [(when + data.draw(st.integers(0, 9)), each) for when, each in arrivals[1::4]]
        options = {name: data.draw(st.booleans()) for name in ("speculate", "prefix_cache")}
        model = StandIn(tokenizer, pages, 4, body, slots=data.draw(st.sampled_from([2, 5, 40])), **options)
        limits = data.draw(st.sampled_from([{"slots": 60}, {"pages": 3}, {"max_length": 50}]))
        engine = Engine(model, make_draft(kind, model, noise, prefix_cache=options["prefix_cache"], **limits))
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
    assert all(counts > (300, 300, 0))


@pytest.mark.parametrize("style", STYLES[:9])
@pytest.mark.parametrize("kind", KINDS)
def test_a_perfect_draft_is_never_wrong(tokenizer, kind, style):
    """So it draws the model's random numbers, applies its penalties and follows its grammar."""
    model = StandIn(tokenizer, 64)
    engine = Engine(model, make_draft(kind, model, 0))
    engine.proposer._look_up = lambda job: []
    drive(engine, [(0, styled(tokenizer, [3] * 600, 100, **style, ignore_eos=True))])
    assert engine.proposer.accepted_tokens == engine.proposer.guessed_tokens > 70


@pytest.mark.parametrize("slots", [8, 30])
@pytest.mark.parametrize("kind", ["copy", "smaller", "mtp"])
def test_a_wrong_guess_costs_a_hybrid_nothing_but_its_row(tokenizer, kind, slots):
    """Also where the reply passes a checkpoint."""
    body, asked = ("full", "recurrent"), request([3] * 480, 100, temperature=1.0, seed="1")
    model = StandIn(tokenizer, 64, body=body, slots=slots)
    draft = make_draft(kind, model, 0.3, slots=slots // 2)
    engine, fed, commit = Engine(model, draft), [], model.cache.commit
    model.cache.commit = lambda sequence, chunk, *rest: fed.append(len(chunk)) or commit(sequence, chunk, *rest)
    tokens = drive(engine, [(0, asked)])[asked].token_ids
    assert tokens == drive(Engine(StandIn(tokenizer, 64, body=body)), [(0, asked)])[asked].token_ids
    assert engine.proposer.guessed_tokens > engine.proposer.accepted_tokens > 30
    assert sum(fed) == 579 + engine.proposer.guessed_tokens - engine.proposer.accepted_tokens
    assert [model.cache.claim((asked.tokens + tokens)[:end]).length for end in (470, 540)] == [448, 512]
    assert kind == "copy" or max(draft._own.passes[1:]) < 13


def test_a_smaller_model_reads_each_token_once(tokenizer):
    model = StandIn(tokenizer, 64)
    draft = make_draft("smaller", model, 0)
    drive(Engine(model, draft), [(0, request([3] * 700, 100, temperature=1.0, seed="1"))])
    assert max(draft._own.passes) == 512
    assert 780 < sum(draft._own.passes) < 830


def test_it_steps_back_when_guesses_fail_or_the_batch_grows(tokenizer):
    def guesses(noise, sequences):
        model = StandIn(tokenizer, 512, batch_size=16)
        draft, begun = make_draft("copy", model, noise, share=0.28), []
        draft.prepare = lambda contexts, steps: begun.append(1) or contexts
        drive(Engine(model, draft), [(0, request([3], 400, temperature=2.0, seed=str(i))) for i in range(sequences)])
        return len(begun)

    assert guesses(0, 1) > 40
    assert guesses(30, 1) < 30
    assert guesses(0, 16) == 0


@pytest.mark.parametrize(("further_row", "pays"), [(0.02, True), (0.9, False)])
def test_it_steps_back_where_rows_are_dear(tokenizer, monkeypatch, further_row, pays):
    def note_model(costs, rows, _):
        NOTE_MODEL(costs, rows, 1 + further_row * (rows - 1))

    monkeypatch.setattr(PassCosts, "note_model", note_model)
    monkeypatch.setattr(PassCosts, "note_draft", lambda *_: None)
    model = StandIn(tokenizer, 64)
    engine = Engine(model, make_draft("smaller", model, 0.3, share=0.1))
    engine.proposer._look_up = lambda job: []
    drive(engine, [(0, request([3], 600, temperature=1.0, seed="1"))])
    time = sum(1 + further_row * (rows - 1) for rows in model.passes) + 0.12 * len(engine.proposer._draft._own.passes)
    assert time < 600 * (0.7 if pays else 1.08)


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
    engine = Engine(model, make_draft("copy", model, 0))
    engine.add(first, first)
    (error,) = (event.error for _ in range(2) for event in engine.step() if isinstance(event, Error))
    assert "not finite" in str(error)


def test_a_shortlist_has_the_first_panels_and_those_used_last():
    ours, theirs, text = Shortlist(panels=100, size=6), Shortlist(panels=100, size=6), [32 * 90, 32 * 50 + 31, 5]
    assert joined([ours]).tolist() == [0, 1, 2, 3, 4, 5]
    ours.note(text)
    assert joined([ours]).tolist() == [0, 1, 2, 3, 50, 90]
    ours.note([*text, 32 * 70], candidates=np.array([[32 * 60, 7]]))
    assert joined([ours]).tolist() == [0, 1, 2, 50, 60, 70]
    assert joined([ours, theirs]).tolist() == [0, 1, 2, 3, 4, 5, 50, 60, 70]


@pytest.mark.parametrize("scope", [b"ours", b"theirs"])
def test_a_shortlist_tells_nothing_of_another_clients_text(tokenizer, monkeypatch, scope):
    monkeypatch.setattr("pipelines.engine.speculative.shortlist.PANEL", 1)
    model, lists = StandIn(tokenizer, 64), []
    draft = make_draft("copy", model, 0)
    draft.head_panels, draft.scored_panels, begin = 24, 4, draft.begin
    draft.begin = lambda contexts, panels, greedy: (
        lists.append((len(contexts), max(panels))) or begin(contexts, panels, greedy)
    )
    asked = [replace(request([3, 20], 30), caller=Caller(scope=each)) for each in (b"ours", scope)]
    drive(Engine(model, draft), [(0, each) for each in asked])
    assert (max(last for sequences, last in lists if sequences == 2) >= 4) == (scope == b"ours")


def test_a_sampled_reply_is_not_computed_past_its_stop_string(tokenizer):
    free = request([3], 30, temperature=1.0, seed="1", logprobs=None)
    stop = drive(Engine(StandIn(tokenizer, 8)), [(0, free)])[free].text[10:14]
    model, stopped = StandIn(tokenizer, 8), request([3], 30, temperature=1.0, seed="1", logprobs=None, stops=(stop,))
    reply = drive(Engine(model), [(0, stopped)])[stopped]
    assert len(model.passes) == len(reply.token_ids) < 20

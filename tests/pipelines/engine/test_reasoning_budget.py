"""Budgets for reasoning, and the efforts that stand for them."""

import json

import pytest

import pipelines
from pipelines.options import EFFORTS, GenerationOptions
from tests.support.agents import GEMMA, GPT_OSS, QWEN3, QWEN_XML, WEATHER, named, prompt_of, record

THREE_EFFORTS = """
{%- if reasoning_effort is defined and reasoning_effort not in ("low", "medium", "xhigh") %}
{{- raise_exception("unexpected effort") }}{% endif %}{{ reasoning_effort }} {{ enable_thinking }} <think>"""


def budget_of(model, **options):
    budget = model._builder.with_options(GenerationOptions(**options))("Hi").reasoning
    return budget and budget.tokens


@pytest.mark.parametrize("as_tokens", [True, False])
@pytest.mark.parametrize("budget", [9, 10, 30])
def test_reasoning_is_closed_within_its_budget_and_the_answer_follows(load, say, as_tokens, budget):
    model = load(QWEN_XML, as_tokens)
    reply = say(model, "a" * 60, reasoning_budget=budget)
    reasoned = budget - (len(model.tokenize("\n</think>")) - 1)
    assert reply.reasoning_content == "a" * reasoned
    assert reply.text == "a" * (60 - reasoned - len(model.tokenize("\n</think>\n\n")))


@pytest.mark.parametrize(
    ("name", "opening"),
    [(QWEN3, "<think>"), (GEMMA, "<|channel>thought\n"), (GPT_OSS, "<|channel|>analysis<|message|>")],
)
def test_each_kind_of_reasoning_is_closed(load, say, name, opening):
    reply = say(load(name), opening + "a" * 60, reasoning_budget=12, reasoning_effort="high")
    assert 10 <= len(reply.reasoning_content) <= 12
    assert set(reply.reasoning_content) == set(reply.text) == {"a"}


def test_a_model_that_was_cut_short_does_not_close_its_reasoning_again(load, say):
    model = load(QWEN_XML)
    closed = len(model.tokenize("\n</think>\n\n"))
    assert say(model, "a" * closed + "</think>", reasoning_budget=0).text == ""


def test_a_budget_cuts_no_character_and_no_answer(load, say):
    assert say(load(QWEN_XML), "日本語", reasoning_budget=5).reasoning_content == "日本"
    assert say(load(QWEN_XML), "aaaaa", reasoning_budget=0).reasoning_content is None
    reply = say(load(QWEN3), "<think>Hm.</think>" + "a" * 60, reasoning_budget=9)
    assert (reply.reasoning_content, reply.text) == ("Hm.", "a" * 60)


@pytest.mark.parametrize("as_tokens", [True, False])
def test_a_schema_or_a_forced_call_follows_the_closing(load, as_tokens):
    model, options = load(QWEN_XML, as_tokens), {"reasoning_budget": 20, "temperature": 1, "max_new_tokens": 300}
    for seed in range(5):
        schema = record(sure={"type": "boolean"}) | {"additionalProperties": False}
        assert json.loads(model.generate("Hi", json_schema=schema, seed=seed, **options).text).keys() == {"sure"}
        (call,) = model.generate("Hi", tools=WEATHER, tool_choice=named("time"), seed=seed, **options).tool_calls
        assert call.name == "time"


def test_greedy_runs_and_guesses_close_it_at_the_same_token(load):
    folder, options = load(QWEN_XML)._hosted.name, {"reasoning_budget": 21, "max_new_tokens": 40, "ignore_eos": True}
    models = (pipelines.load(folder, **each) for each in ({"max_num_steps": 1}, {}, {"speculate": True}))
    single, *others = (model.generate("Hi", **options).token_ids for model in models)
    assert others == [single] * 2
    assert load(QWEN_XML).tokenize("</think>")[0] in single[21:25]


def test_an_effort_is_the_nearest_that_the_template_takes(load, tmp_path):
    (tmp_path / "template").write_text("{{ messages[0].content }} " + THREE_EFFORTS)
    model = pipelines.load(load(QWEN3)._hosted.name, chat_template=tmp_path / "template")
    passed = [prompt_of(model, "Hi", reasoning_effort=effort).split()[0] for effort in EFFORTS[1:]]
    assert passed == ["Hilow", "Hilow", "Himedium", "Hixhigh", "Hixhigh", "Hixhigh"]
    assert [budget_of(model, reasoning_effort=effort) for effort in EFFORTS[1:]] == [255, *[None] * 5]


def test_an_effort_is_a_budget_where_the_template_tells_none_apart(load):
    budgets = [budget_of(load(QWEN3), reasoning_effort=effort) for effort in (None, *EFFORTS)]
    assert budgets == [None, None, 255, 1023, 4095, None, None, None]
    assert budget_of(load(QWEN3), reasoning_effort="low", reasoning_budget=2000) == 1999
    assert budget_of(load(GPT_OSS), reasoning_effort="low") is None


@pytest.mark.parametrize(("options", "words"), [({"num_beams": 2}, "reasoning budget"), ({"raw": True}, "template")])
def test_a_budget_that_cannot_be_kept_is_refused(load, options, words):
    with pytest.raises(pipelines.PipelinesError, match=words):
        load(QWEN3).generate("Hi", reasoning_budget=5, **options)

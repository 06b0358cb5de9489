"""What agents add to a conversation leaves the prompt of its earlier turns as it was."""

import logging

import pytest

import pipelines
from kvcache.prefix import common_length
from tests.support.agents import GPT_OSS, HISTORY, LFM2, LLAMA, QWEN3, QWEN_XML, TEMPLATES, WEATHER, prompt_of

_WITH_TOOLS_IN_THE_LAST_TURN = "mistralai-Mistral-Nemo-Instruct-2407"
STEADY = [name for name in (*TEMPLATES, GPT_OSS, LFM2) if name != _WITH_TOOLS_IN_THE_LAST_TURN]
SYSTEM, LATE = ({"role": "system", "content": text} for text in ("Be brief.", "Антworte 日本語で."))
THOUGHT = [HISTORY[0], HISTORY[1] | {"reasoning_content": "I should look."}, HISTORY[2]]
ANSWER, AGAIN = {"role": "assistant", "content": "Wet."}, {"role": "user", "content": "Tomorrow?"}


def shared(model, earlier, later):
    first, second = (prompt_of(model, each, tools=WEATHER) for each in (earlier, later))
    return first[: common_length(first, second)]


@pytest.mark.parametrize("name", [*STEADY, _WITH_TOOLS_IN_THE_LAST_TURN])
def test_a_late_instruction_reaches_the_model_in_its_place(load, name):
    model, turns = load(name), [SYSTEM, *HISTORY, ANSWER, AGAIN]
    for at, before in ((2, "Weather?"), (4, "Rain"), (5, "Wet."), (6, "Tomorrow?")):
        told = [*turns[:at], LATE, *turns[at:]]
        prompt = prompt_of(model, told, tools=WEATHER)
        assert prompt.count(LATE["content"]) == 1
        assert before in prompt.partition(LATE["content"])[0]
        assert name not in STEADY or before in shared(model, turns, told)


def test_a_late_instruction_makes_no_turn_between_a_call_and_its_result(load):
    assert f"Rain\\n\\n{LATE['content']}" in prompt_of(load(GPT_OSS), [*HISTORY[:2], LATE, HISTORY[2]], tools=WEATHER)


@pytest.mark.parametrize("name", [QWEN3, QWEN_XML, GPT_OSS])
def test_an_instruction_after_a_result_drops_no_reasoning(load, name):
    kept = shared(load(name), [SYSTEM, *THOUGHT], [SYSTEM, *THOUGHT, LATE])
    assert "I should look." in kept and "Rain" in kept


def test_a_template_that_can_keep_earlier_reasoning_does(load):
    model, later = load(LFM2), [*THOUGHT, ANSWER, AGAIN]
    assert "I should look." in shared(model, THOUGHT, later)
    assert "I should look." not in prompt_of(model, later, chat_template_kwargs={"preserve_thinking": False})


@pytest.mark.parametrize("name", [name for name in STEADY if name not in (LLAMA, GPT_OSS)])
def test_tool_choice_none_only_adds_to_the_prompt(load, name):
    for turns, added in (
        (HISTORY, ""),
        ([*HISTORY, ANSWER, AGAIN], "\n\nAnswer in words now, without calling a tool."),
    ):
        usual, told = (prompt_of(load(name), turns, tools=WEATHER, tool_choice=each) for each in ("auto", "none"))
        assert told == usual.replace("Tomorrow?", f"Tomorrow?{added}")


def test_tool_choice_none_bans_a_call_or_else_hides_the_tools(load, say):
    assert say(load(QWEN3), "Well<tool_call>\n{", tools=WEATHER, tool_choice="none").text == "Well"
    assert say(load(QWEN3), "Well</tool_call>\n{", tools=WEATHER, tool_choice="none").text == "Well"
    for model in (load(LLAMA), load(GPT_OSS), load(QWEN3, False)):
        assert prompt_of(model, "Hi", tools=WEATHER, tool_choice="none") == prompt_of(model, "Hi")


def test_the_log_says_where_a_prompt_parted_and_quotes_nothing(parrot, caplog):
    model = pipelines.load(parrot)
    turns = [SYSTEM, {"role": "user", "content": "Geheim 秘密 " * 9}, ANSWER, AGAIN]
    edited = [SYSTEM, turns[1] | {"content": "Geheim 秘密 " * 8 + "!"}, ANSWER, AGAIN]
    with caplog.at_level(logging.DEBUG, "pipelines"):
        for messages in (turns, edited, [*turns[:3], LATE], turns):
            model.generate(messages, max_new_tokens=1)
    assert [line.split(", ")[1].split(";")[0] for line in caplog.messages] == [
        "before message 1 of 4 (system)",
        "in message 2 of 4 (user)",
        "before message 4 of 4 (system)",
        "after the last message",
    ]
    assert "Geheim" not in caplog.text

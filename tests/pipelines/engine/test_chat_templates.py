"""From conversations, tools and variables to prompts, and what a template cannot take."""

import functools
import json

import pytest
import transformers

import pipelines
from tests.support import our_warnings
from tests.support.agents import (
    GEMMA,
    HISTORY,
    QWEN3,
    TEMPLATES,
    WEATHER,
    called,
    named,
    prompt_of,
    record,
    tool,
    with_template,
)
from tests.support.packages import chat_template
from tests.support.processes import records, run


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_prompt_is_that_of_transformers(load, tiny_llama, name):
    def history(arguments):
        call = {"id": "abcDEF123", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        return [HISTORY[0], {"role": "assistant", "content": "", "tool_calls": [call]}, HISTORY[2]]

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    render = functools.partial(
        tokenizer.apply_chat_template, chat_template=chat_template(name).read_text(), tokenize=False
    )
    expected = render(history({"city": "Köln"}), tools=WEATHER, add_generation_prompt=True)
    assert prompt_of(load(name), history('{"city": "K\\u00f6ln"}'), tools=WEATHER) == expected
    begun = [HISTORY[0], {"role": "assistant", "content": "It is "}]
    assert prompt_of(load(name), begun, continue_final_message=True) == render(begun, continue_final_message=True)


def test_long_call_ids_suit_a_template_that_wants_short_ones(load):
    history = json.loads(json.dumps(HISTORY).replace("abcDEF123", "call_0123456789"))
    prompt = prompt_of(load("Mistral-Small-3.2-24B-Instruct-2506"), history, tools=WEATHER)
    assert f"[TOOL_RESULTS]{prompt.partition('[CALL_ID]')[2][:9]}[" in prompt


def test_a_template_without_tools_says_so_unless_the_call_is_forced(model):
    with pytest.raises(pipelines.PipelinesError, match="no place for tools; force a call with tool_choice"):
        model.generate("Hi", tools=WEATHER)
    assert called(model.generate(HISTORY, tools=WEATHER, tool_choice=named("time"))) == [("time", {})]
    prompt = prompt_of(model, HISTORY, tools=WEATHER, tool_choice="required")
    assert '"city"' in prompt and '{"name": "weather", "arguments": {}}' in prompt and "user\nRain" in prompt


GLM_REPLIES = {
    "start_anchor": "<|assistant|>",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open_pattern": r"<tool_call>(?P<name>\w+)\s*",
            "close": "</tool_call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<arg_key>(?P<key>.+?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"content": "text"},
    },
}


def test_a_checkpoints_own_response_template_reads_another_format(load, say, tiny_llama, tmp_path):
    with pytest.raises(pipelines.PipelinesError, match="format that is not known"):
        load("GLM-4.6").generate("Hi", tools=WEATHER)
    pipelines.export(
        with_template(tiny_llama, tmp_path / "glm", "GLM-4.6", response_template=GLM_REPLIES), tmp_path / "b"
    )
    model = pipelines.load(tmp_path / "b")
    text = "<think>Hm.</think>So.<tool_call>weather\n<arg_key>city</arg_key><arg_value>Bern</arg_value></tool_call>"
    reply = say(model, text, tools=WEATHER)
    assert (reply.reasoning_content, reply.text, called(reply)) == ("Hm.", "So.", [("weather", {"city": "Bern"})])
    with pytest.raises(pipelines.PipelinesError, match="not a valid schema"):
        model.stream("Hi", tools=[tool("f", record(a={"type": "nonsense"}))])
    assert say(model, text, tools=[tool("weather", record(city={"$ref": "#/missing"}))]).tool_calls == []
    unfit = say(model, text.replace("city", "town"), tools=WEATHER)
    assert (unfit.tool_calls, unfit.finish_reason) == ([], "stop") and "Bern" in unfit.text
    assert say(model, text, tools=WEATHER, max_new_tokens=len(model.tokenize(text)) - 3).tool_calls == []


def test_what_is_not_followed_is_announced(load, caplog):
    hard = record(a={"type": "string", "pattern": "^(?!x).*$"}, b={"type": "string", "format": "colour"})
    for name in (QWEN3, GEMMA):
        caplog.clear()
        load(name).generate("Hi", tools=[tool("f", hard)], max_new_tokens=1, chat_template_kwargs={name: 1})
        unused, unenforced = our_warnings(caplog)
        assert f"no use for 'chat_template_kwargs.{name}'" in unused
        assert unenforced.endswith("stand for any text: format:colour.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [tool("a b", record())]}, r"tools\[0\] needs a function whose name"),
        ({"tools": WEATHER * 2}, "two tools have the name weather"),
        ({"tools": [tool("f", {"type": "string"})]}, "of the type object"),
        ({"tools": [*WEATHER, tool("odd", record(a={"type": "nonsense"}))]}, "parameters of odd"),
        ({"tools": WEATHER, "tool_choice": named("other")}, "not among the tools"),
        ({"tools": WEATHER, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": WEATHER, "raw": True}, "tools needs the chat template"),
        ({"tools": WEATHER, "num_beams": 2}, "does not go with tools"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot be given as a template variable"),
        ({"continue_final_message": True, "json_schema": {}}, "does not go with a JSON schema"),
    ],
)
def test_mistakes_are_named(load, options, message):
    with pytest.raises(pipelines.PipelinesError, match=message):
        load(QWEN3).stream("Hi", **options)


def test_the_template_and_its_variables_come_from_flags(model, tiny_llama, tmp_path):
    template = tmp_path / "mine.jinja"
    template.write_text("{{ messages[0].content }}{% if not loud %} {{ end }}{% endif %}", encoding="utf-8-sig")
    flags = "--chat-template", template, "--template-arg", "loud=False", "--template-arg", "end=in the"
    (found,) = records(
        run("generate", "--model", tiny_llama, "--prompt=Hi", "--max-new-tokens=5", "--json", *flags).stdout
    )
    assert found["token_ids"] == model.generate("Hi in the", raw=True, max_new_tokens=5).token_ids
    for text, message in (("\n{% if %}", "line 2"), ("chatml", "never reads the messages")):
        template.write_text(text)
        with pytest.raises(pipelines.PipelinesError, match=message):
            pipelines.load(tiny_llama, chat_template=template)


def test_the_commands_keep_reasoning_out_of_a_pipe(parrot):
    for done in (run("generate", "--model", parrot, "--prompt=Hi"), run("chat", "--model", parrot, stdin=b"Hi\n")):
        assert (done.stdout, "Let me see.\n\n" in done.stderr) == ("It is so.\n", True)
    (found,) = records(run("generate", "--model", parrot, "--prompt=Hi", "--json").stdout)
    assert (found["reasoning_content"], found["text"]) == ("Let me see.", "It is so.")

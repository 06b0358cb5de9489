"""Tool calls and reasoning, in Python."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import transformers

import pipelines
from pipelines.engine.sampling import Sampler
from tests.support import GRANITE, agents, our_warnings
from tests.support.agents import (
    GEMMA,
    GPT_OSS,
    LFM2,
    LLAMA,
    OLDER_LFM2,
    QWEN3,
    QWEN_XML,
    TEMPLATES,
    record,
    tool,
    with_template,
)
from tests.support.packages import chat_template
from tests.support.processes import records, run

WORD = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    record(city=WORD, days=DIGIT),
    record(mood={"enum": ["glad", "así así", 7]}, sure={"type": "boolean"}),
    record(tags={"type": "array", "items": WORD, "minItems": 1, "maxItems": 3}),
    record(place=record(zip={"type": "string", "pattern": "^[0-9]{5}$"}, Name={**WORD, "minLength": 2})),
    record(
        price={"type": "number", "minimum": 0, "maximum": 9, "multipleOf": 0.5},
        day={"format": "date", "type": "string"},
    ),
    {"type": "object", "properties": {"a": DIGIT, "b": {"anyOf": [WORD, {"type": "null"}]}, "c": {"const": [1, "x"]}}},
    {
        **record(home={"$ref": "#/$defs/at"}),
        "$defs": {"at": record(x=DIGIT, next={"anyOf": [{"$ref": "#/$defs/at"}, DIGIT]})},
    },
    record(key={"anyOf": [WORD, {"type": "integer", "minimum": 10, "maximum": 20}]}),
    record(pair={"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2}),
    {"type": "object", "properties": {}},
]
TOOLS = [tool(f"f{number}", schema) for number, schema in enumerate(SCHEMAS)]
WEATHER = [tool("weather", record(city={"type": "string"})), tool("time", record())]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
FORMATS = [QWEN3, QWEN_XML, GEMMA, LLAMA, GPT_OSS, LFM2, *(name for name in TEMPLATES if "stral" in name)]


def named(name):
    return {"type": "function", "function": {"name": name}}


def called(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


@pytest.fixture(scope="module")
def load(tiny_llama, tmp_path_factory):
    @functools.cache
    def load(name, as_tokens=True):
        folder = with_template(tiny_llama, tmp_path_factory.mktemp("agent") / "model", name, as_tokens=as_tokens)
        return pipelines.load(folder)

    return load


@pytest.fixture
def say(monkeypatch):
    """Generates with a model that wants this text's tokens, one at each step, and then the end."""
    choose = Sampler.choose

    def say(model, text, prompt="Hi", stream=False, **options):
        script = [*(model.tokenize(text) if isinstance(text, str) else text), *model.tokenize("<|im_end|>")]

        def scripted(sampler, head, row, context):
            logits = np.zeros_like(head.logits)
            logits[row, script[-1]] = 1
            logits[row, script[min(context.generated, len(script) - 1)]] = 50
            return choose(sampler, replace(head, logits=logits), row, context)

        monkeypatch.setattr(Sampler, "choose", scripted)
        options = {"temperature": 0.01, "max_new_tokens": 200, **options}
        return (model.stream if stream else model.generate)(prompt, **options)

    return say


@pytest.mark.parametrize("count", [20, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "as_tokens"),
    [*((name, True) for name in FORMATS), (GEMMA, False), (QWEN_XML, False), (GPT_OSS, False), ("smol", False)],
)
def test_every_finished_call_of_a_random_model_validates(load, model, name, as_tokens, count):
    model = model if name == "smol" else load(name, as_tokens)
    options = {"temperature": 2.0, "max_new_tokens": 250, "reasoning_effort": "none"}
    options |= {
        "tools": TOOLS[:3] if name == "smol" else TOOLS,
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    with ThreadPoolExecutor(20) as pool:
        first = model.generate("Go.", seed=0, **options)  # The others find its prompt in the cache.
        replies = [first, *pool.map(lambda seed: model.generate("Go.", seed=seed, **options), range(1, count))]
    finished = [reply for reply in replies if reply.finish_reason == "tool_calls"]
    assert len(finished) >= 0.4 * len(replies)
    assert all(reply.finish_reason == "length" for reply in replies if reply not in finished)
    for reply in finished:
        ((function, arguments),) = called(reply)
        jsonschema.validate(arguments, SCHEMAS[int(function[1:])], format_checker=jsonschema.FormatChecker())
        assert reply.text == ""


@pytest.mark.parametrize("as_tokens", [True, False])
def test_reasoning_text_and_parallel_calls(load, say, as_tokens):
    text = f"<think>\nHm.\n</think>\n\nOne moment.\n{CALL}\n{CALL.replace('Zürich', '</tool_ call>')}"
    stream = say(load(QWEN3, as_tokens), text, tools=WEATHER, stop="}", stream=True)
    deltas = list(stream.deltas())
    reply = stream.completion
    assert (reply.reasoning_content, reply.text, reply.finish_reason) == ("Hm.", "One moment.", "tool_calls")
    assert called(reply) == [("weather", {"city": "Zürich"}), ("weather", {"city": "</tool_ call>"})]
    assert len({call.id for call in reply.tool_calls}) == 2
    assert "".join(delta.text for delta in deltas) == (
        'Hm.One moment.weather{"city": "Zürich"}weather{"city": "</tool_ call>"}'
    )
    assert sum(delta.kind == "arguments" for delta in deltas) > 2


def test_a_call_is_held_once_it_begins(load, say):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named("time")]}}
    reply = say(load(QWEN3), CALL.replace("weather", "invented"), tools=WEATHER, tool_choice=allowed)
    assert called(reply) == [("time", {})]


def test_a_token_that_begins_a_call_wrongly_is_chosen_again(load, say):
    model = load("mistralai-Ministral-3-14B-Reasoning-2512")
    assert called(say(model, "So.[TOOL_CALLS]the", tools=WEATHER[1:])) == [("time", {})]


def test_talk_of_a_call_is_text_and_none_means_none(load, say):
    for text, options in (("The tag <tool_call> opens one.", {}), (f"```\n{CALL}\n```", {})):
        reply = say(load(QWEN3), text, tools=WEATHER, **options)
        assert (reply.text, reply.tool_calls, reply.finish_reason) == (text, [], "stop")
    assert say(load(QWEN3, False), CALL, tools=WEATHER, tool_choice="none").text == CALL


def test_a_cut_call_is_no_call(load, say):
    model = load(QWEN3)
    reply = say(model, f"{CALL}\n{CALL}", tools=WEATHER, max_new_tokens=2 * len(model.tokenize(CALL)) - 8)
    assert (called(reply), reply.text, reply.finish_reason) == ([("weather", {"city": "Zürich"})], "", "length")


def test_one_call_if_parallel_ones_are_off(load, say):
    assert len(say(load(QWEN3), f"{CALL}\n{CALL}", tools=WEATHER, parallel_tool_calls=False).tool_calls) == 1


@pytest.mark.parametrize("as_tokens", [True, False])
def test_a_schema_binds_only_the_answer(load, say, as_tokens):
    model, schema = load(QWEN3, as_tokens), record(n=DIGIT)
    reply = say(model, '<think>\nNot JSON.\n</think>\n\n{"n": 4}', json_schema=schema)
    assert (reply.reasoning_content, reply.text) == ("Not JSON.", '{"n": 4}')
    assert called(say(model, CALL, json_schema=schema, tools=WEATHER)) == [("weather", {"city": "Zürich"})]
    assert say(load(LLAMA), '{"n": 4}', json_schema=schema, tools=WEATHER).text == '{"n": 4}'


def test_an_answer_in_json_is_never_taken_for_a_call(load, say):
    call, options = '{"name": "weather", "parameters": {"city": "A"}}', {"json_schema": {}, "tools": WEATHER}
    assert say(load(LLAMA), call, **options).text == call
    assert called(say(load(LLAMA), f"<|python_tag|>{call}", **options)) == [("weather", {"city": "A"})]


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"anyOf": [record(a={"const": "n"}, b=DIGIT), record(a={"const": "s"}, b=WORD)]}, {"a": "s", "b": "1"}),
        (record(a={"enum": ["1", 2]}, b={"anyOf": [WORD, {"const": True}]}), {"a": "1", "b": "false"}),
        (record(a={}, b={"type": ["string", "integer"]}), {"a": "NaN", "b": "1.5"}),
    ],
)
def test_the_schema_says_what_bare_text_is(load, say, schema, arguments):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    text = f"<tool_call>\n<function=f>\n{values}</function>\n</tool_call>"
    assert called(say(load(QWEN_XML), text, tools=[tool("f", schema)], reasoning_effort="none")) == [("f", arguments)]


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize("as_tokens", [True, False])
def test_channels(load, say, as_tokens):
    model, final = load(GPT_OSS, as_tokens), f'{ANALYSIS}<|channel|>final<|message|>{{"n": 4}}'
    for options in ({}, {"tools": WEATHER}, {"json_schema": record(n=DIGIT)}, {"stop": ["assistant", "final"]}):
        reply = say(model, final, **options)
        assert (reply.reasoning_content, reply.text, reply.finish_reason) == ("Hm.", '{"n": 4}', "stop")
    for header in (
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        " to=functions.weather<|channel|>commentary json",
    ):
        for choice in ("auto", "required"):
            reply = say(model, f'{ANALYSIS}{header}<|message|>{{"city": "Köln"}}', tools=WEATHER, tool_choice=choice)
            assert (reply.reasoning_content, reply.text, called(reply)) == ("Hm.", "", [("weather", {"city": "Köln"})])
    for recipient in ("functions.invented", "browser.search"):
        assert called(say(model, f" to={recipient}<|message|>{{}}", tools=WEATHER[1:])) == [("time", {})]
    begun = [HISTORY[0], {"role": "assistant", "content": "It is"}]
    assert say(model, " so.", begun, continue_final_message=True).text == " so."


def test_channels_show_the_whole_history_and_take_every_effort(load):
    calls = [{"id": name, **named(name)} for name in ("weather", "time")]
    turn = {"role": "assistant", "content": "Both.", "reasoning_content": "Hm.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in ("time", "weather")]
    prompt = prompt_of(load(GPT_OSS, False), [HISTORY[0], turn, *results], tools=WEATHER, reasoning_effort="max")
    assert "Reasoning: high" in prompt
    assert prompt.partition("Weather?<|end|>")[2].replace("<|start|>", "").split("<|end|>") == [
        "assistant<|channel|>analysis<|message|>Hm.\n\nBoth.",
        *(
            f"assistant to=functions.{name}<|channel|>commentary json<|message|>{{}}<|call|>"
            f'functions.{name} to=assistant<|channel|>commentary<|message|>"{name.upper()}"'
            for name in ("weather", "time")
        ),
        "assistant",
    ]
    prompt = prompt_of(load(GPT_OSS, False), [HISTORY[0], turn, results[0]], tools=WEATHER)
    assert "functions.time to=assistant" in prompt
    told = [{"role": "system", "content": "One."}, HISTORY[0], {"role": "system", "content": "Two."}]
    assert "One.\n\nTwo." in prompt_of(load(GPT_OSS, False), told)
    assert prompt_of(load(GPT_OSS, False), "Hi", reasoning_effort="none").endswith(ANALYSIS.replace("Hm.", ""))


@pytest.mark.parametrize("name", [LFM2, OLDER_LFM2])
def test_calls_in_pythons_notation(load, say, name):
    text = """<|tool_call_start|>[weather(city='L\\'Aquila'), time(), weather(city="a\\nb")]<|tool_call_end|>"""
    expected = [("weather", {"city": "L'Aquila"}), ("time", {}), ("weather", {"city": "a\nb"})]
    for spelled in (text, text.replace("[", "\n[")):
        reply = say(load(name), spelled, tools=WEATHER)
        assert (reply.text, called(reply)) == ("", expected)
    assert "<|tool_call_start|>[weather()]<|tool_call_end|>" in prompt_of(load(name, False), HISTORY, tools=WEATHER)


@pytest.mark.parametrize("marker", ["<|tool_call|>", "<tool_call>"])
def test_granite_3_may_write_either_marker(load, say, marker):
    text = marker + '[{"name": "time", "arguments": {}}]'
    assert called(say(load("ibm-granite-granite-3.3-2B-Instruct", False), text, tools=WEATHER)) == [("time", {})]


def test_a_template_cannot_multiply_a_request_without_end(load):
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant") * 1000]
    with pytest.raises(pipelines.PipelinesError, match="over 33554432 characters"):
        load(FORMATS[-1]).generate(turns, chat_template_kwargs={"eos_token": "a" * 2**22})


def test_a_template_may_open_the_reasoning(load, say):
    reply = say(load(QWEN_XML), "Hm.\n</think>\n\nYes.")
    assert (reply.reasoning_content, reply.text) == ("Hm.", "Yes.")
    assert say(load(QWEN_XML), "Yes.", reasoning_effort="none").text == "Yes."
    assert say(load("Qwen-QwQ-32B"), "Yes.", reasoning_effort="none").text == "Yes."


def test_greedy_runs_under_grammars_give_the_tokens_of_single_steps(smol):
    prompts = ["Name three cities, as JSON.", "Count.", "Hi"]
    schema = {"type": "array", "items": record(name={"type": "string"}, size=DIGIT)}
    for options in ({"json_schema": schema}, {"tools": WEATHER, "tool_choice": "required"}):
        options |= {"temperature": 0, "max_new_tokens": 30}
        stepwise = smol.generate(prompts, logprobs=0, **options)  # Scores rule the quick way out.
        assert [each.token_ids for each in smol.generate(prompts, **options)] == [each.token_ids for each in stepwise]


def test_special_tokens_can_be_shown(model, say):
    assert [say(model, "a<s>b", skip_special_tokens=skip).text for skip in (True, False)] == ["ab", "a<s>b"]


HISTORY = [
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": None, "tool_calls": [{"id": "abcDEF123", **named("weather")}]},
    {"role": "tool", "tool_call_id": "abcDEF123", "content": "Rain"},
]


def prompt_of(model, messages, **options):
    return model.detokenize(
        model._builder.with_options(pipelines.options.GenerationOptions(**options))(messages).tokens
    )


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
    hard = record(a={"type": "string", "pattern": "^(?!x).*$"}, b={"type": "array", "uniqueItems": True})
    for name in (QWEN3, GEMMA):
        caplog.clear()
        load(name).generate("Hi", tools=[tool("f", hard)], max_new_tokens=1, chat_template_kwargs={name: 1})
        unused, unenforced = our_warnings(caplog)
        assert f"no use for 'chat_template_kwargs.{name}'" in unused
        assert unenforced.endswith("cannot be enforced: pattern, uniqueItems.")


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


@pytest.mark.slow
def test_a_hundred_sampled_calls_of_a_real_model_validate():
    model, finished = pipelines.load(GRANITE), 0
    for seed, each in enumerate(TOOLS):
        prompts = [f"Call the tool with some example values, case {case}." for case in range(10)]
        options = {"tools": [each], "tool_choice": named(f"f{seed}"), "temperature": 1.0, "max_new_tokens": 150}
        for reply in model.generate(prompts, seed=seed, **options):
            assert len(reply.tool_calls) == (reply.finish_reason == "tool_calls")
            for call in reply.tool_calls:
                jsonschema.validate(call.arguments, SCHEMAS[seed], format_checker=jsonschema.FormatChecker())
                finished += 1
    assert finished >= 90


@pytest.mark.slow
def test_smollm3_thinks_as_asked_and_calls_a_tool_afterwards():
    model = pipelines.load("HuggingFaceTB/SmolLM3-3B", quantization_encoding="q8_0", max_length=2048)
    options = {"tools": agents.TOOLS[1:], "temperature": 0, "max_new_tokens": 600}
    question = [{"role": "user", "content": "What is the temperature in Lisbon?"}]
    for effort in ("high", "none"):
        reply = model.generate(question, reasoning_effort=effort, **options)
        assert (bool(reply.reasoning_content), called(reply)) == (effort == "high", agents.STEPS[1:])
        assert "think>" not in reply.text
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": agents.RESULTS["get_temperature"]}
    answer = model.generate([*question, reply.message, result], reasoning_effort="none", **options)
    assert "23" in answer.text
    assert answer.usage.cached_tokens >= reply.usage.prompt_tokens

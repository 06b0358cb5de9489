"""Tool calls and reasoning, in Python."""

from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

import pipelines
from tests.support import GRANITE, agents
from tests.support.agents import (
    GEMMA,
    GPT_OSS,
    HISTORY,
    LFM2,
    LLAMA,
    OLDER_LFM2,
    QWEN3,
    QWEN_XML,
    TEMPLATES,
    WEATHER,
    called,
    named,
    prompt_of,
    record,
    tool,
)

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
    {"type": "object", "propertyNames": {"pattern": "^[a-z]{1,4}$"}, "additionalProperties": DIGIT, "maxProperties": 2},
]
TOOLS = [tool(f"f{number}", schema) for number, schema in enumerate(SCHEMAS)]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
FORMATS = [QWEN3, QWEN_XML, GEMMA, LLAMA, GPT_OSS, LFM2, *(name for name in TEMPLATES if "stral" in name)]


@pytest.mark.parametrize("count", [20, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "as_tokens"),
    [*((name, True) for name in FORMATS), (GEMMA, False), (QWEN_XML, False), (GPT_OSS, False), ("smol", False)],
)
def test_every_call_of_a_random_model_finishes_and_validates(load, model, name, as_tokens, count):
    model = model if name == "smol" else load(name, as_tokens)
    options = {"temperature": 2.0, "reasoning_effort": "none"}
    options |= {
        "tools": TOOLS[:3] if name in ("smol", LLAMA) else TOOLS,  # Their prompts must leave room.
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    if (name, as_tokens) == (GPT_OSS, False):  # Once in the analysis channel, it would never spell its way out.
        options["logit_bias"] = {model.tokenize("a")[0]: -50}
    options["max_new_tokens"] = None if name == "smol" else 3000
    with ThreadPoolExecutor(20) as pool:
        first = model.generate("Go.", seed=0, **options)  # The others find its prompt in the cache.
        replies = [first, *pool.map(lambda seed: model.generate("Go.", seed=seed, **options), range(1, count))]
    for reply in replies:
        assert reply.finish_reason == "tool_calls"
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
    assert "Weather?\n\nTwo." in prompt_of(load(GPT_OSS, False), told)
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

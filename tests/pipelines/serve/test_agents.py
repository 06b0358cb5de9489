"""Tools and reasoning through the official clients, on all three protocols."""

import json

import anthropic
import pydantic
import pytest

from tests.support import GRANITE
from tests.support.agents import RESULTS, STEPS, TASK, TOOLS
from tests.support.processes import serving

FLAT_TOOLS = [{"type": "function", **each["function"]} for each in TOOLS]
ANTHROPIC_TOOLS = [
    {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
    for each in FLAT_TOOLS
]
HI = [{"role": "user", "content": "Hi"}]


class City(pydantic.BaseModel):
    name: str


@pytest.fixture(scope="module")
def granite():
    with serving(GRANITE, "--draft", "none", key="secret") as running:
        yield running


@pytest.fixture(scope="module")
def thinker(parrot):
    with serving(parrot, key="secret") as running:
        yield running


def claude(server, key="secret"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=120)


def chat(server, streams, **fields):
    fields |= {"model": server.name, "temperature": 0}
    if not streams:
        return server.client.chat.completions.create(**fields)
    with server.client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        return stream.until_done().current_completion_snapshot


def respond(server, streams, **fields):
    fields |= {"model": server.name, "temperature": 0}
    strict = server.client.with_options(_extra_kwargs={"_strict_response_validation": True})
    if not streams:
        return strict.responses.create(**fields)
    events = list(strict.responses.create(**fields, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for index, item in enumerate(events[-1].response.output):
        deltas = [each.delta for each in events if each.type.endswith(".delta") and each.output_index == index]
        assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
    return events[-1].response


def message(server, streams, **fields):
    fields = {"model": server.name, "max_tokens": 100, "extra_body": {"temperature": 0}, **fields}
    if not streams:
        return claude(server).messages.create(**fields)
    with claude(server).messages.stream(**fields) as stream:
        return stream.get_final_message()


def chat_turn(server, streams, history):
    reply = chat(server, streams, messages=history, tools=TOOLS)
    said = reply.choices[0].message
    calls = said.tool_calls or []
    assert reply.choices[0].finish_reason == ("tool_calls" if calls else "stop")
    history.append(said)
    history += [{"role": "tool", "tool_call_id": call.id, "content": RESULTS[call.function.name]} for call in calls]
    counts = reply.usage.prompt_tokens_details.cached_tokens, reply.usage.total_tokens
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls], said.content, counts


def responses_turn(server, streams, history):
    reply = respond(server, streams, input=history, tools=FLAT_TOOLS)
    calls = [item for item in reply.output if item.type == "function_call"]
    history += reply.output
    history += [
        {"type": "function_call_output", "call_id": each.call_id, "output": RESULTS[each.name]} for each in calls
    ]
    counts = reply.usage.input_tokens_details.cached_tokens, reply.usage.total_tokens
    return [(call.name, json.loads(call.arguments)) for call in calls], reply.output_text, counts


def messages_turn(server, streams, history):
    counted = claude(server).messages.count_tokens(model=server.name, messages=history, tools=ANTHROPIC_TOOLS)
    reply = message(server, streams, messages=history, tools=ANTHROPIC_TOOLS)
    calls, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
    assert reply.stop_reason == ("tool_use" if calls else "end_turn")
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": RESULTS[call.name]} for call in calls]
    history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    counts = usage.cache_read_input_tokens, counted.input_tokens + usage.output_tokens
    return [(call.name, call.input) for call in calls], "" if calls else reply.content[0].text, counts


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("turn", [chat_turn, responses_turn, messages_turn])
@pytest.mark.heavy
def test_a_task_with_two_tools_runs_to_its_answer_from_the_cache(granite, turn, streams):
    history, earlier = [{"role": "user", "content": TASK}], 0
    for step in [*STEPS, None]:
        calls, text, (cached, total) = turn(granite, streams, history)
        assert calls == ([step] if step else [])
        assert cached >= earlier - 1  # A reply's last token is never run.
        earlier = total
    assert "23" in text and "Lisbon" in text


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.heavy
def test_a_cut_call_is_reported_as_cut(granite, streams):
    task = [{"role": "user", "content": TASK}]
    choice = chat(granite, streams, messages=task, tools=TOOLS, max_tokens=16).choices[0]
    assert choice.finish_reason == "length" and (streams or choice.message.tool_calls is None)
    reply = respond(granite, streams, input=TASK, tools=FLAT_TOOLS, max_output_tokens=16)
    assert (reply.status, reply.incomplete_details.reason, reply.output) == ("incomplete", "max_output_tokens", [])
    said = message(granite, streams, messages=task, tools=ANTHROPIC_TOOLS, max_tokens=16)
    assert said.stop_reason == "max_tokens" and (streams or said.content == [])


@pytest.mark.heavy
def test_forced_calls_and_structured_output(granite):
    choice = {"type": "function", "name": "get_temperature"}
    (call,) = respond(granite, False, input="Hi from Oslo", tools=FLAT_TOOLS, tool_choice=choice).output
    (block,) = message(
        granite, False, messages=HI, tools=ANTHROPIC_TOOLS, tool_choice=choice | {"type": "tool"}
    ).content
    assert (call.name, block.name) == ("get_temperature",) * 2
    question, usual = "What is the capital of France?", {"model": granite.name, "extra_body": {"temperature": 0}}
    with granite.client.responses.stream(input=question, text_format=City, **usual) as stream:
        assert stream.get_final_response().output_parsed == City(name="Paris")
    asked = [{"role": "user", "content": question}]
    assert claude(granite).messages.parse(
        messages=asked, output_format=City, max_tokens=30, **usual
    ).parsed_output == City(name="Paris")


@pytest.mark.parametrize("streams", [False, True])
def test_reasoning_comes_apart(thinker, streams):
    reply = chat(thinker, streams, messages=HI)
    assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == (
        "Let me see.",
        "It is so.",
    )
    assert reply.usage.completion_tokens_details.reasoning_tokens == 2
    thought, answer = respond(thinker, streams, input="Hi", reasoning={"effort": "low"}).output
    assert (thought.type, thought.content[0].text, answer.content[0].text) == ("reasoning", "Let me see.", "It is so.")
    said = message(thinker, streams, messages=HI, thinking={"type": "adaptive"}, stop_sequences=["x", " so"])
    assert (said.content[0].thinking, said.content[1].text) == ("Let me see.", "It is")
    assert (said.stop_reason, said.stop_sequence) == ("stop_sequence", " so")


def test_a_final_assistant_message_is_continued(thinker):
    begun = [*HI, {"role": "assistant", "content": "It is"}]
    assert message(thinker, False, messages=begun).content[0].text == " so."
    reply = chat(thinker, False, messages=begun, extra_body={"continue_final_message": True})
    assert reply.choices[0].message.content == " so."


def test_hosted_tools_are_skipped_and_reported(thinker):
    hosted = {"tools": [{"type": "web_search"}], "max_tokens": 1}
    for route, body in (
        ("chat/completions", hosted | {"messages": HI}),
        ("messages", hosted | {"messages": HI}),
        ("responses", {"tools": hosted["tools"], "input": "Hi"}),
    ):
        status, _, headers = thinker.http(f"/v1/{route}", body | {"chat_template_kwargs": {"tone": "dry"}})
        assert (status, headers["X-Ignored-Fields"]) == (200, "tools.web_search, chat_template_kwargs.tone")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores no responses"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "only text"),
        ({"input": [{"type": "function_call", "name": "f", "call_id": "1", "arguments": "[1]"}]}, "not a JSON object"),
        ({"metadata": {"a": "\ud800"}}, "lone surrogate"),
        ({"reasoning": {"effort": "extreme"}}, "reasoning_effort must be"),
        ({"input": [{"role": "user", "content": "a"}] * 10_001}, "the limit is 10000"),
    ],
)
def test_refusals_of_responses(thinker, fields, words):
    status, answer, _ = thinker.http("/v1/responses", {"input": "Hi"} | fields)
    assert (status, words in answer["error"]["message"]) == (400, True), answer


def test_messages_has_its_own_errors_and_key(thinker):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    usual = {"model": thinker.name, "messages": HI, "max_tokens": 5}
    for key, fields, status, kind, words in (
        ("wrong", {}, 401, "authentication_error", "x-api-key"),
        ("secret", {"model": "other"}, 404, "not_found_error", "this server has"),
        ("secret", {"messages": [{"role": "user", "content": [image]}]}, 400, "invalid_request_error", "only text"),
        ("secret", {"messages": [{"content": "a"}]}, 400, "invalid_request_error", "role is missing"),
        ("secret", {"system": "a" * 9000}, 400, "invalid_request_error", "prompt is too long"),
    ):
        with pytest.raises(anthropic.APIStatusError, match=words) as raised:
            claude(thinker, key).messages.create(**usual | fields)
        error = raised.value
        assert (error.status_code, error.body["type"], error.body["error"]["type"]) == (status, "error", kind)
    assert thinker.http("/v1/responses", {"input": "Hi"}, {"Authorization": "Bearer wrong"})[0] == 401

"""What coding agents send and expect, through the official clients."""

import json
import time

import anthropic
import pytest

from tests.support.agents import QWEN3, record, with_template
from tests.support.processes import send, serving_here

HI = [{"role": "user", "content": "Hi"}]
NOTHING = record() | {"additionalProperties": False}
CLOCK = {"type": "function", "name": "now", "parameters": NOTHING}
NAMESPACE = {"type": "namespace", "name": "clock", "description": "Tells the time.", "tools": [CLOCK]}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": '"é\n[ab]'}}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": NOTHING}


@pytest.fixture(scope="module")
def running(tiny_llama, tmp_path_factory):
    with serving_here(with_template(tiny_llama, tmp_path_factory.mktemp("agent") / "model", QWEN3)) as server:
        yield server


@pytest.fixture
def server(running, monkeypatch):
    """With the text of each prompt that it has run."""
    hosted, running.prompts = running.service.bases[0].hosted, []
    submit = hosted.submit

    def noting(ticket, requests):
        running.prompts.append(b"".join(map(hosted.model.tokenizer.piece, requests[0].tokens)).decode())
        submit(ticket, requests)

    monkeypatch.setattr(hosted, "submit", noting)
    return running


def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=120).messages


def message(server, **fields):
    return claude(server).create(**{"model": server.name, "messages": HI, "max_tokens": 1, **fields})


def respond(server, **fields):
    """The items and the events, which fit the client's types."""
    strict = server.client.with_options(_extra_kwargs={"_strict_response_validation": True})
    usual = {"model": server.name, "input": HI, "temperature": 0, "parallel_tool_calls": False, "stream": True}
    events = list(strict.responses.create(**usual | {"reasoning": {"effort": "none"}} | fields))
    return events[-1].response.output, events


def test_a_length_past_the_context_shrinks(server):
    long = [{"role": "user", "content": "a" * 8100}]
    usage = server.chat("a" * 8100, max_tokens=32000, extra_body={"ignore_eos": True}).usage
    assert usage.total_tokens == 8192
    said = message(server, messages=long, max_tokens=32000, extra_body={"temperature": 0})
    assert said.stop_reason == "model_context_window_exceeded"
    assert respond(server, input=long, max_output_tokens=32000)[1][-1].response.usage.total_tokens == 8192
    for route, body in (("completions", {"prompt": "a"}), ("chat/completions", {"messages": long, "min_tokens": 99})):
        assert server.http(f"/v1/{route}", body | {"max_tokens": 32000})[0] == 400


def test_runs_of_claude_code_share_all_but_their_tasks(server):
    for run in range(2):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: v={run};", "Be brief.")]
        turns = [{"role": "user", "content": f"Task {run}"}, {"role": "system", "content": "Skills: none."}]
        message(server, system=system, messages=turns)
    assert server.prompts[0].replace("Task 0", "Task 1") == server.prompts[1]
    assert server.prompts[0].startswith("<|im_start|>system\nBe brief.")
    assert "Skills: none." in server.prompts[0].partition("Task")[0]


def test_a_stream_starts_with_the_usage_that_it_ends_with(server):
    message(server, system="s" * 200)
    start, *_, delta, _ = message(server, system="s" * 200, stream=True)
    early, late = ((each.input_tokens, each.cache_read_input_tokens) for each in (start.message.usage, delta.usage))
    assert early == late and early[0] == 1


def test_a_deferred_tool_is_shown_where_it_is_referred_to(server):
    search, clock = ({"name": name, "input_schema": NOTHING} for name in ("search", "clock"))
    tools = [clock | {"defer_loading": True, "description": "Tells the time."}, search]
    message(server, tools=tools[1:])
    thought = {"type": "thinking", "thinking": "I need a clock.", "signature": ""}
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "clock"}]}
    turns = [
        *HI,
        {"role": "assistant", "content": [thought, {"type": "tool_use", "id": "1", "name": "search", "input": {}}]},
        {"role": "user", "content": [found, {"type": "text", "text": "<system-reminder>Hurry.</system-reminder>"}]},
    ]
    said = message(server, tools=tools, messages=turns, tool_choice={"type": "tool", "name": "clock"}, max_tokens=99)
    assert said.content[0].name == "clock"
    first, second = (prompt.partition("<|im_start|>assistant") for prompt in server.prompts)
    assert first[0] == second[0]
    assert all(text in second[2] for text in ("I need a clock.", "Tells the time.", "Hurry."))
    with pytest.raises(anthropic.BadRequestError, match="'clock', which is not among the tools"):
        message(server, tools=tools[1:], messages=turns)


def test_a_system_message_adds_and_removes_tools(server):
    old, new = ({"name": name, "input_schema": NOTHING} for name in ("old", "new"))
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": new}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
    ]
    turns = [*HI, {"role": "assistant", "content": "Yes?"}, *HI, {"role": "system", "content": changes}]
    for seed in range(4):
        choice = {"type": "any", "disable_parallel_tool_use": True}
        said = message(
            server, tools=[old], messages=turns, tool_choice=choice, max_tokens=99, extra_body={"seed": seed}
        )
        assert said.content[0].name == "new"
    listed, _, later = server.prompts[0].partition("Yes?")
    assert ('"old"' in listed, '"new"' in listed, '"new"' in later) == (True, False, True)


def test_a_call_names_its_namespace_and_comes_back(server):
    (call,), _ = respond(server, tools=[NAMESPACE], tool_choice="required")
    assert (call.type, call.namespace, call.name, json.loads(call.arguments)) == ("function_call", "clock", "now", {})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Noon"}
    respond(server, tools=[NAMESPACE], input=[*HI, call, result], max_output_tokens=1)
    assert (server.prompts[1].count('"clock.now"'), server.prompts[1].count("Tells the time.")) == (2, 1)


def test_a_custom_tool_takes_text(server):
    (call,), events = respond(server, tools=[CLOCK, PATCH], tool_choice={"type": "custom", "name": "patch"})
    assert (call.type, call.name, call.input[:-1]) == ("custom_tool_call", "patch", '"é\n')
    delta, done = (each for each in events if each.type.startswith("response.custom_tool_call_input"))
    assert delta.delta == done.input == call.input
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Patched"}
    respond(server, tools=[PATCH], input=[*HI, call, result], max_output_tokens=1)
    assert json.dumps({"input": call.input}, ensure_ascii=False) in server.prompts[1]
    lark = PATCH | {"format": {"type": "grammar", "syntax": "lark", "definition": "start: NUMBER"}}
    body = {"input": "Hi", "tools": [lark], "max_output_tokens": 1, "text": {"verbosity": "low"}}
    assert server.http("/v1/responses", body)[2]["X-Ignored-Fields"] == "text.verbosity, tools.format"
    assert "start: NUMBER" in server.prompts[2]


def test_a_client_searches_for_tools(server):
    deferred = NAMESPACE | {"tools": [CLOCK | {"defer_loading": True}]}
    (call,), _ = respond(server, tools=[SEARCH, deferred], tool_choice="required")
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {})
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [deferred]}
    choice = {"type": "function", "name": "now", "namespace": "clock"}
    status, reply, _ = server.http(
        "/v1/responses",
        {"tools": [SEARCH, deferred], "input": [*HI, call.to_dict(), found], "tool_choice": choice}
        | {"reasoning": {"effort": "none"}},
    )
    assert (status, reply["output"][0]["namespace"]) == (200, "clock")
    assert "clock.now" not in server.prompts[0] + server.prompts[1].partition("<|im_start|>assistant")[0]
    respond(server, tools=[deferred], max_output_tokens=1)
    assert "clock.now" in server.prompts[2]


def test_searches_may_find_a_tool_again_and_its_namespace_is_introduced_once(server):
    both = [CLOCK | {"name": "zone"}, CLOCK]
    found = [{"type": "additional_tools", "tools": [NAMESPACE | {"tools": tools}]} for tools in (both, both[1:])]
    assert server.http("/v1/responses", {"input": [*HI, *found], "max_output_tokens": 1})[0] == 200
    assert server.prompts[0].count("Tells the time.") == 1


@pytest.mark.parametrize(
    ("named", "name"), [({"type": "namespace", "name": "clock"}, "now"), (SEARCH, None), (PATCH, "patch")]
)
def test_a_choice_may_name_any_kind_of_tool_and_a_deferred_one(server, named, name):
    tools = [SEARCH, NAMESPACE | {"tools": [CLOCK | {"defer_loading": True}]}, PATCH]
    (call,), _ = respond(
        server, tools=tools, tool_choice={"type": "allowed_tools", "mode": "required", "tools": [named]}
    )
    assert getattr(call, "name", None) == name


@pytest.mark.parametrize(
    ("tools", "words"),
    [
        ([NAMESPACE, NAMESPACE], "two tools have the name clock.now"),
        ([NAMESPACE | {"tools": None}], "needs its tools"),
        ([NAMESPACE | {"tools": ["now"]}], "must be an object"),
        ([NAMESPACE | {"name": "a b"}], "a name such as a function has"),
        ([PATCH | {"format": {"type": "grammar"}}], "lark or regex"),
    ],
)
def test_a_broken_tool_is_refused(server, tools, words):
    status, answer, _ = server.http("/v1/responses", {"input": "Hi", "tools": tools})
    assert (status, words in answer["error"]["message"]) == (400, True), answer


def test_each_protocol_has_a_reasoning_budget(parrot):
    with serving_here(parrot) as server:
        said = server.chat("Hi", max_tokens=9, extra_body={"thinking_token_budget": 0}).choices[0].message
        assert "reasoning_content" not in said.to_dict()
        for budget, kinds in ((0, ["text"]), (5, ["thinking", "text"])):
            thinking = {"type": "enabled", "budget_tokens": budget}
            blocks = message(server, thinking=thinking, max_tokens=9, extra_body={"temperature": 0}).content
            assert [block.type for block in blocks] == kinds
            items, _ = respond(server, reasoning={}, max_output_tokens=9, extra_body={"thinking_token_budget": budget})
            assert len(items) == len(kinds)


@pytest.mark.parametrize(
    ("route", "body", "event"),
    [
        ("completions", {"prompt": "Hi", "max_tokens": 1}, b'"text":""'),
        ("chat/completions", {"messages": HI, "max_tokens": 1}, b'"delta":{"content":""}'),
        ("responses", {"input": "Hi", "max_output_tokens": 1}, b"event: response.in_progress"),
        ("messages", {"messages": HI, "max_tokens": 1}, b"event: ping"),
    ],
)
def test_a_stream_that_waits_sends_events(server, monkeypatch, route, body, event):
    monkeypatch.setattr("pipelines.serve.exchange.QUIET_SECONDS", 0.01)
    with server.service.bases[0].hosted.between_steps():
        response = send(server, body | {"stream": True}, path=f"/v1/{route}").getresponse()
        for _ in range(3):
            assert any(event in line for line in response)
    assert response.read().endswith(b"\n\n")


def test_the_clients_read_a_reply_whose_steps_are_slow(server, monkeypatch):
    hosted, usual = server.service.bases[0].hosted, {"model": server.name}
    turns = [{"role": "user", "content": "slow " * 300}]

    def replies():
        hosted.configure()
        with claude(server).stream(**usual, messages=turns, max_tokens=9, extra_body={"temperature": 0}) as stream:
            yield stream.get_final_message().model_dump(exclude={"id"}, warnings=False)
        with server.client.responses.stream(**usual, input=turns, max_output_tokens=9, temperature=0) as stream:
            yield "".join(each.delta for each in stream if each.type.endswith(".delta"))
        with server.client.chat.completions.stream(**usual, messages=turns, max_tokens=9, temperature=0) as stream:
            yield stream.until_done().current_completion_snapshot.choices[0].message.content

    quick, step = list(replies()), hosted.step
    monkeypatch.setattr("pipelines.serve.exchange.QUIET_SECONDS", 0.01)
    monkeypatch.setattr("pipelines.serve.protocols.anthropic_messages._PINGS_A_DELTA", 2)
    monkeypatch.setattr(hosted, "step", lambda: (time.sleep(0.05), step()))
    assert list(replies()) == quick

"""Fields that are refused, and fields that are ignored."""

import pytest

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "temperature": 0}


def chat(server, **fields):
    return server.http("/v1/chat/completions", HI | fields)


def test_an_unknown_field_is_ignored_named_and_logged_once(server):
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": {}}], "id": "1"}]
    _, plain, headers = chat(server)
    assert "X-Ignored-Fields" not in headers
    for _ in range(2):
        _, answer, headers = chat(server, messages=messages, cache_prompt=True, keep_alive="5m", store=True)
        assert answer["choices"] == plain["choices"]
        named = set(headers["X-Ignored-Fields"].split(", "))
        assert named == {"messages.content.cache_control", "messages.id", "cache_prompt", "keep_alive", "store"}
    assert server.log.count("keep_alive") == 1
    assert chat(server, stream=True, other=1)[2]["X-Ignored-Fields"] == "other"


def test_a_fields_name_stays_text(server):
    headers = chat(server, **{"a\r\nSet-Cookie: é": 1})[2]
    assert (headers["X-Ignored-Fields"], headers["Set-Cookie"]) == ("a%0D%0ASet-Cookie:%20%C3%A9", None)


def test_null_content_is_empty_and_idle_values_are_accepted(server):
    def turns(content):
        return [*HI["messages"], {"role": "assistant", "content": content, "tool_calls": []}, *HI["messages"]]

    idle = {"tools": [], "tool_choice": "auto", "typical_p": 1.0, "mirostat": 0, "add_generation_prompt": True}
    assert chat(server, messages=turns(None), **idle)[1]["choices"] == chat(server, messages=turns(""))[1]["choices"]


def test_what_a_schema_cannot_enforce_is_named_in_a_header(server):
    schema = {"type": "array", "items": {"type": "string", "format": "colour"}, "uniqueItems": True}
    headers = chat(server, response_format={"type": "json_schema", "json_schema": {"schema": schema}})[2]
    assert set(headers["X-Unenforced-Schema"].split(", ")) == {"format:colour"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"functions": [{"name": "f"}]}, "functions is not supported; use tools"),
        ({"tool_choice": "required"}, "tool_choice requires a call, but there is no tool to call"),
        ({"json_schema": {"type": "object"}}, "json_schema is not supported; use response_format"),
        ({"echo": True}, "echo is not supported; use /v1/completions"),
        ({"messages": [{"content": "a"}]}, "messages[0].role is missing"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content must be text or a list"),
        ({"messages": ["Hi"]}, "messages[0] must be an object"),
        ({"messages": []}, "messages is empty"),
        ({"messages": None}, "messages is missing"),
        ({"temperature": "hot"}, "temperature must be a number"),
        ({"n": 0}, "n must be at least 1"),
        ({"stop": 5}, "stop must be text or a list"),
        ({"stop": ["a", ""]}, "stop[1] is empty"),
        ({"logit_bias": {"cat": 1}}, "logit_bias must have token ids as its keys"),
        ({"response_format": {"type": "xml"}}, "response_format.type must be 'text', 'json_object' or 'json_schema'"),
    ],
)
def test_a_refusal_speaks_plainly(server, fields, message):
    status, answer, _ = chat(server, **fields)
    assert (status, answer["error"]["message"]) == (400, message)

"""Checks a conversation, and puts its tool calls and results into the form that a chat template takes."""

import hashlib
import json
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from dataprocessing.errors import InputError
from dataprocessing.replies.formats import CallFormat
from dataprocessing.tokenizer import check_text
from dataprocessing.tools import Tool

Message = dict[str, Any]


def read_messages(messages: Sequence[Any], *, short_ids: bool = False) -> list[Message]:
    """Arguments become objects, and a result gets the name of the tool that gave it."""
    read: list[Message] = []
    names: dict[str, str] = {}
    for given in messages:
        calls = given.get("tool_calls") if isinstance(given, Mapping) else None
        if not isinstance(given, Mapping) or "role" not in given or not (calls or "content" in given):
            raise InputError("each message needs a 'role' and a 'content'")
        message = {key: value for key, value in given.items() if value is not None and key != "tool_calls"}
        message.setdefault("content", "" if calls or given["role"] == "assistant" else None)
        for key in {"role", "content", "reasoning_content", "thinking", "tool_call_id"} & message.keys():
            check_text(message[key])
        if calls:
            if not isinstance(calls, list | tuple):
                raise InputError("a message's tool_calls must be a list")
            message["tool_calls"] = [_read_call(call, short_ids) for call in calls]
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        if "tool_call_id" in message:
            message["tool_call_id"] = _call_id(message["tool_call_id"], short_ids)
            if message["tool_call_id"] in names:
                message.setdefault("name", names[message["tool_call_id"]])
        read.append(message)
    return read


def _read_call(call: Any, short_ids: bool) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError('each tool call needs a "function" with a "name"')
    name, arguments = function["name"], function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise InputError(f"the arguments of an earlier call to {name} are not a JSON object; was the call cut off?")
    call_id = _call_id(str(call.get("id", "")), short_ids)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _call_id(given: str, short: bool) -> str:
    is_short = len(given) == 9 and given.isalnum()
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9] if short and not is_short else given


def with_calls_as_text(messages: Sequence[Message], calls: CallFormat) -> list[Message]:
    """For a template that would drop them. The format's notation is JSON or Python."""
    spell = _keywords if calls.notation == "python" else _json
    written = []
    for message in messages:
        if functions := [call["function"] for call in message.get("tool_calls", ())]:
            texts = [
                calls.head + each["name"] + calls.neck + spell(each["arguments"]) + calls.tail for each in functions
            ]
            gap = "\n" if calls.notation == "json" else ""
            opening = calls.marker + gap if calls.marker and not calls.bare else ""
            text = opening + calls.first + (calls.separator or "\n").join(texts) + calls.last
            message = {"role": message["role"], "content": f"{message['content']}\n{text}".lstrip("\n")}
        written.append(message)
    return written


def with_thinking(messages: Sequence[Message]) -> list[Message]:
    """For a template that has this name for reasoning."""
    return [
        {"thinking": each["reasoning_content"], **each} if each.get("reasoning_content") else each for each in messages
    ]


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """For a template that would drop all but the first."""
    roles = ("system", "developer")
    instructions = [message["content"] for message in messages if message["role"] in roles]
    first = [{"role": "system", "content": "\n\n".join(instructions)}] if instructions else []
    return first + [message for message in messages if message["role"] not in roles]


def with_one_call_a_message(messages: Sequence[Message]) -> list[Message]:
    """For gpt-oss's template, which shows only a message's first call, and takes only one text beside it."""
    written, remaining = [], deque(messages)
    while remaining:
        message = remaining.popleft()
        if "tool_calls" not in message:
            written.append(message)
            continue
        results = []
        while remaining and remaining[0]["role"] == "tool":
            results.append(remaining.popleft())
        said = "\n\n".join(filter(None, (message.get("thinking"), message["content"])))
        ids = {call["id"] for call in message["tool_calls"]}
        for call in message["tool_calls"]:
            written.append({"role": message["role"], "content": said, "tool_calls": [call]})
            said = ""
            others = ids - {call["id"]}
            own = (each for each in results if each.get("tool_call_id") not in others)
            if result := next(own, None):
                results.remove(result)
                written.append(result)
        written += results
    return written


def with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """For a template without a role for them. Results in a row become one user's message."""
    written: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            earlier = f"{written.pop()['content']}\n" if follows_result else ""
            message = {"role": "user", "content": earlier + message["content"]}
        written.append(message)
        follows_result = is_result
    return written


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """For a template that does not show them. Not every template takes a system message, so the user asks."""
    listed = "\n".join(_json(tool.declaration()["function"]) for tool in tools)
    request = f'Answer with a call to one of these functions, as {{"name": ..., "arguments": ...}}:\n{listed}\n\n'
    written = list(messages)
    for index, message in enumerate(written):
        if message["role"] == "user":
            written[index] = message | {"content": request + message["content"]}
            break
    return written


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _keywords(arguments: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{key}={_json(value) if isinstance(value, str | dict | list) else repr(value)}"
        for key, value in arguments.items()
    )

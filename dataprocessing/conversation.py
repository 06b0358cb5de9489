"""Checks a conversation, and puts its tool calls and results into the form that a chat template takes."""

import hashlib
import itertools
import json
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dataprocessing.errors import InputError
from dataprocessing.replies.formats import CallFormat
from dataprocessing.tokenizer import check_text

Message = dict[str, Any]


def read_messages(messages: Sequence[Any], *, short_ids: bool = False) -> list[Message]:
    """Arguments become objects, and each result gets its tool's name and its call's place in the order."""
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
        if message["role"] == "developer":
            message["role"] = "system"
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
    _pair_results(read)
    return read


def _pair_results(messages: list[Message]) -> None:
    """Most templates show no ids, so a model takes the first result for the first call's."""
    places: dict[str, tuple[int, int]] = {}
    turn: Message = {}
    for is_assistant, run in itertools.groupby(range(len(messages)), lambda at: messages[at]["role"] == "assistant"):
        if is_assistant:
            for at in run:
                turn = messages[at]
                places |= {call["id"]: (at, number) for number, call in enumerate(turn.get("tool_calls", ()))}
            continue
        slots = [at for at in run if messages[at]["role"] == "tool"]
        known = [at for at in slots if messages[at].get("tool_call_id") in places]
        results = sorted((messages[at] for at in known), key=lambda result: places[result["tool_call_id"]])
        for at, result in zip(known, results, strict=True):
            messages[at] = result
        if known == slots:  # A call without a result goes last.
            answered = {result["tool_call_id"] for result in results}
            turn.get("tool_calls", []).sort(key=lambda call: call["id"] not in answered)


def _read_call(call: Any, short_ids: bool) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError('each tool call needs a "function" with a "name"')
    name, arguments = function["name"], function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _read_arguments(arguments)
    if not isinstance(arguments, Mapping):
        raise InputError(f"the arguments of an earlier call to {name} are not a JSON object")
    call_id = _call_id(str(call.get("id", "")), short_ids)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _read_arguments(text: str) -> Any:
    """A stream has sent the beginning of a call that the length limit cut, so that may come back too."""
    from pydantic_core import from_json

    try:
        return from_json(text.strip() or "{}", allow_partial="trailing-strings")
    except (ValueError, TypeError):
        return None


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
    """For a template that takes only a first one. Later ones stay in their places, so earlier turns stay as they were.

    Each joins the user's turn or the result before it: as a turn of its own, it would make some templates drop the
    reasoning that precedes it. After a reply, it opens the user's next turn, or follows the next result.
    """
    turns: list[tuple[Message, list[str]]] = []
    held: list[str] = []  # Those that follow a reply
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "system" and turns:
            (held if turns[-1][0]["role"] == "assistant" else turns[-1][1]).append(text)
            continue
        if held and role == "assistant":
            turns.append(({"role": "user"}, held))
            held = []
        turns.append((message, [text, *held] if role == "tool" else [*held, text]))
        held = []
    if held:
        turns.append(({"role": "user"}, held))
    return [message | {"content": "\n\n".join(texts)} for message, texts in turns]


def with_one_call_a_message(messages: Sequence[Message]) -> list[Message]:
    """For gpt-oss's template, which shows only a message's first call, and takes only one text beside it."""
    written, remaining = [], deque(messages)
    while remaining:
        message = remaining.popleft()
        if "tool_calls" not in message:
            written.append(message)
            continue
        results: deque[Message] = deque()  # In the order of their calls
        while remaining and remaining[0]["role"] == "tool":
            results.append(remaining.popleft())
        said = "\n\n".join(filter(None, (message.get("thinking"), message["content"])))
        for call in message["tool_calls"]:
            written.append({"role": message["role"], "content": said, "tool_calls": [call]})
            said = ""
            if results:
                written.append(results.popleft())
        written += results
    return written


def with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """For a template without a role for them. Results in a row become one user's message."""
    written: list[Message] = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        turns = list(run)
        written += [{"role": "user", "content": "\n".join(each["content"] for each in turns)}] if is_result else turns
    return written


def with_dropped_ones_joined(messages: Sequence[Message], dropped: Collection[int]) -> list[Message]:
    """For instructions and results that a template would not show where they are.

    Instructions at the start join a first one that it does show. Any other becomes part of a user's turn.
    """
    start = sum(1 for _ in itertools.takewhile(lambda message: message["role"] == "system", messages))
    if 0 not in dropped and min(dropped) < start:
        return [*with_one_system_message(messages[:start]), *messages[start:]]
    written: list[Message] = []
    for is_users, run in itertools.groupby(
        range(len(messages)), lambda at: at in dropped or messages[at]["role"] == "user"
    ):
        turns = [messages[at] for at in run]
        is_joined = is_users and any(turn["role"] != "user" for turn in turns)
        written += [{"role": "user", "content": "\n\n".join(turn["content"] for turn in turns)}] if is_joined else turns
    return written


def with_every_turn_answered(messages: Sequence[Message]) -> list[Message]:
    """For a template that wants some text from the assistant between two turns of the user.

    A reply may have been empty, or the user may have spoken right after a call or its result.
    """
    written: list[Message] = []
    for message in messages:
        follows_call = bool(written) and ("tool_calls" in written[-1] or written[-1]["role"] == "tool")
        if message["role"] == "user" and follows_call:
            written.append({"role": "assistant", "content": " "})
        is_empty = message["role"] == "assistant" and not message["content"] and "tool_calls" not in message
        written.append(message | {"content": " "} if is_empty else message)
    return written


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """For a template that does not show them. Not every template takes a system message, so the user asks."""
    listed = "\n".join(_json(tool["function"]) for tool in tools)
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

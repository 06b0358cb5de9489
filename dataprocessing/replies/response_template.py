"""Reads replies by a checkpoint's own `response_template`, through transformers, where it differs from our formats."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from dataprocessing.errors import InputError
from dataprocessing.replies.cursor import Part
from dataprocessing.replies.formats import CallFormat, Thinking
from dataprocessing.tools import Toolset

_REASONING = ("reasoning_content", "reasoning", "thinking")
_CALLS = "tool_calls"


def is_covered(template: Mapping[str, Any], thinking: Thinking | None, calls: CallFormat | None) -> bool:
    """Whether each of its fields has the markers that the chat template showed us."""
    for name, field in template.get("fields", {}).items():
        markers = str([field.get(key) for key in ("open", "open_pattern", "close", "close_pattern")]).replace("\\", "")
        if name in _REASONING:
            known = thinking is not None and thinking.closing in markers
        elif name == _CALLS:
            known = calls is not None and (calls.bare or calls.marker in markers)
        else:
            known = field.keys().isdisjoint(("open", "open_pattern"))
        if not known:
            return False
    return True


def has_calls(template: Mapping[str, Any]) -> bool:
    return _CALLS in template.get("fields", ())


class TemplateParser:
    """No grammar holds these calls. Each is checked when it ends, and one that does not fit its schema stays text."""

    def __init__(self, template: Mapping[str, Any], prompt: str, toolset: Toolset) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._toolset = toolset
        try:
            self._parser = ResponseParser(template, prompt, tools=[tool.declaration() for tool in toolset.shown])
        except ValueError as error:
            raise InputError(f"the model's response_template cannot be used: {error}") from error
        self._field: str | None = None
        self._unjudged = ""  # The reply's text since a call opened
        self._calls = 0
        self._lost = False
        self._convert(self._parser.initial_events)  # These are of the prompt.

    @property
    def is_reasoning(self) -> bool:
        return self._field in _REASONING

    @property
    def is_calling(self) -> bool:
        return self._field == _CALLS

    def push(self, text: str) -> list[Part]:
        if self._lost:
            return [Part("text", text)]
        try:
            return self._convert(self._parser.feed(text))
        except (ValueError, KeyError):
            self._lost, self._field = True, None
            return [Part("text", self._unjudged + text)]

    def flush(self, *, is_cut: bool = False) -> list[Part]:
        if self._lost or (is_cut and self.is_calling):
            return []
        try:
            return self._convert(self._parser.finalize()[1])
        except (ValueError, KeyError):
            return [Part("text", self._unjudged)]

    def _convert(self, events: Sequence[Mapping[str, Any]]) -> list[Part]:
        parts = []
        for event in events:
            self._field = None if event["type"] == "region_close" else event["field"]
            if event["type"] == "region_close" and event["field"] == _CALLS:
                value = event["value"]
                parts += [part for call in (value if isinstance(value, list) else [value]) for part in self._call(call)]
                self._unjudged = ""
            elif event["type"] == "region_chunk" and self.is_calling:
                self._unjudged += event["text"]
            elif event["type"] == "region_chunk":
                parts.append(Part("reasoning" if self.is_reasoning else "text", event["text"]))
        return parts

    def _call(self, call: Any) -> list[Part]:
        schemas = {tool.name: tool.parameters for tool in self._toolset.allowed}
        has_room = self._toolset.parallel or not self._calls
        match call.get("function", call) if isinstance(call, dict) else None:
            case {"name": str(name), "arguments": dict(arguments)} if has_room and _fits(arguments, schemas.get(name)):
                self._calls += 1
                text = json.dumps(arguments, ensure_ascii=False)
                return [Part("call", name), Part("arguments", text), Part("call_end")]
        return [Part("text", json.dumps(call, ensure_ascii=False))]


def check_tools(toolset: Toolset) -> None:
    from jsonschema import Draft202012Validator, SchemaError

    for tool in toolset.allowed:
        try:
            Draft202012Validator.check_schema(tool.parameters, format_checker=None)
        except SchemaError as error:
            raise InputError(f"the parameters of {tool.name} are not a valid schema: {error.message}") from error


def _fits(arguments: dict[str, Any], schema: dict[str, Any] | None) -> bool:
    from dataprocessing.schemas.validation import SchemaCheck

    return schema is not None and not SchemaCheck(schema).fault(arguments)

"""Checks a finished answer or call for all that its grammar could not hold it to."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from dataprocessing.schemas.validation import SchemaCheck
from dataprocessing.tools import Tool
from pipelines.errors import InvalidReplyError, OptionError


class ReplyCheck:
    """Made with a request. Only the engine's thread uses it."""

    def __init__(self, schema: Mapping[str, Any] | None, pattern: str | None, tools: Sequence[Tool]) -> None:
        self._schema = None if schema is None else _read("json_schema", dict(schema))
        self._pattern = None if pattern is None else SchemaCheck({"pattern": pattern})
        self._tools = {tool.name: _read("tools", tool.schema) for tool in tools}

    def answer(self, text: str) -> None:
        if self._schema:
            _check_json(self._schema, text, "the model's answer")
        if self._pattern and self._pattern.fault(text):
            raise InvalidReplyError("the model's answer does not match the regular expression")

    def call(self, name: str, arguments: str) -> None:
        _check_json(self._tools[name], arguments, f"the model's call of {name}")


def _read(option: str, schema: dict[str, Any]) -> SchemaCheck:
    try:
        return SchemaCheck(schema)
    except ValueError as error:
        raise OptionError(option, f"is not supported: {error}") from error


def _check_json(check: SchemaCheck, text: str, subject: str) -> None:
    try:
        fault = check.fault(json.loads(text))
    except (ValueError, RecursionError):
        fault = "is not whole JSON; a stop string may have cut it"
    if fault:
        raise InvalidReplyError(f"{subject} {fault}")

"""Reads a call's arguments in each notation, and passes them on as JSON."""

import json
from collections.abc import Iterable

import msgspec
import regex

from dataprocessing.replies.cursor import Cursor, Reading
from dataprocessing.schema_branches import Schema, branches, type_of

GEMMA_QUOTE = '<|"|>'
_QUOTE = regex.escape(GEMMA_QUOTE)
_GEMMA_KEY = rf"(.*?):(?={_QUOTE}|[-\d{{\[]|true|false|null|None)"
_XML_VALUE_END = r"\n</parameter>\n(?=<parameter=[^\n]*>\n|</function>\n</tool_call>)"
"""A value may hold the closing tag, as long as the rest of a call does not follow it."""
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Templates print these with Python's `str`."""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _string(cursor: Cursor, end: str) -> Reading[None]:
    cursor.give('"')
    yield from cursor.give_until(end, lambda text: _quoted(text)[1:-1])
    cursor.give('"')


def read_json(cursor: Cursor, schema: Schema) -> Reading[None]:
    depth = 0
    while True:
        yield from cursor.give_until(r'(?=["{}])', str)
        mark = (yield from cursor.take("."))[0]
        cursor.give(mark)
        if mark == '"':
            yield from _rest_of_json_string(cursor)
        depth += (mark == "{") - (mark == "}")
        if not depth:
            return


def _rest_of_json_string(cursor: Cursor) -> Reading[None]:
    mark = ""
    while mark != '"':
        yield from cursor.give_until(r'(?=["\\])', str)
        mark = (yield from cursor.take(r'"|\\.'))[0]
        cursor.give(mark)


def read_xml(cursor: Cursor, schema: Schema) -> Reading[None]:
    """Values are bare text, so only the schema tells the string "1" from the number."""
    objects = [each for each in branches(schema, schema) if each["type"] == "object"]
    cursor.give("{")
    separator = ""
    while (key := (yield from cursor.take(r"<parameter=([^\n]*)>\n|</function>"))[1]) is not None:
        cursor.give(f"{separator}{_quoted(key)}: ")
        separator = ", "
        types = {each["type"] for described in _described(key, objects) for each in branches(described, schema)}
        if types == {"string"}:
            yield from _string(cursor, _XML_VALUE_END)
        else:
            cursor.give(_typed((yield from cursor.take(f"(.*?){_XML_VALUE_END}"))[1], types))
    cursor.give("}")


def _described(key: str, objects: Iterable[Schema]) -> list[Schema]:
    declared = [each["properties"][key] for each in objects if key in each.get("properties", ())]
    return declared or [each.get("additionalProperties", True) for each in objects]


def _typed(text: str, types: set[str]) -> str:
    as_json = _PYTHON_WORDS.get(text, text)
    if "string" not in types:
        return as_json
    try:
        found = type_of(msgspec.json.decode(as_json))
    except msgspec.DecodeError:
        return _quoted(text)
    fits = found in types or (found == "integer" and "number" in types)
    return as_json if fits and found != "string" else _quoted(text)


def read_gemma(cursor: Cursor, schema: Schema) -> Reading[None]:
    """JSON with bare keys, and with strings that have a token as their quote and no escapes."""
    start = (yield from cursor.take(rf"{_QUOTE}|[{{\[]|[-+.\w]+(?=[,}}\]])"))[0]
    if start == GEMMA_QUOTE:
        yield from _string(cursor, rf"{_QUOTE}(?=[,}}\]])")
    elif start in ("{", "["):
        cursor.give(start)
        while not (end := (yield from cursor.take(r"[}\]]|(?=.)"))[0]):
            if (yield from cursor.take(",?"))[0]:
                cursor.give(", ")
            if start == "{":
                cursor.give(f"{_quoted((yield from cursor.take(_GEMMA_KEY))[1])}: ")
            yield from read_gemma(cursor, schema)
        cursor.give(end)
    else:
        cursor.give(_PYTHON_WORDS.get(start, start))

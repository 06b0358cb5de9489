"""Reads a call's arguments in each notation, and passes them on as JSON."""

import itertools
import json
from typing import Any

import regex

from dataprocessing.replies.cursor import Cursor, Reading
from dataprocessing.schemas.branches import Schema, branches, member_schema

GEMMA_QUOTE = '<|"|>'
_QUOTE = regex.escape(GEMMA_QUOTE)
_GEMMA_KEY = rf"\s*(.*?):(?=\s*(?:{_QUOTE}|[-\d{{\[]|(?:[Tt]rue|[Ff]alse|null|None)\W))"
_XML_VALUE_END = r"\n</parameter>\n(?=<parameter=[^\n]*>\n|</function>\n</tool_call>)"
"""A value may hold the closing tag, as long as the rest of a call does not follow it."""
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Templates print these with Python's `str`."""


def _dumped(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _string(cursor: Cursor, end: str) -> Reading[None]:
    cursor.give('"')
    yield from cursor.give_until(end, lambda text: _dumped(text)[1:-1])
    cursor.give('"')


def read_json(cursor: Cursor, schema: Schema) -> Reading[None]:
    yield from cursor.take(r"\s*(?=\{)")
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
    held: dict[str, str] = {}  # In a union of objects, the last key may be the one that says which this is.
    cursor.give("{")
    separator = ""
    while (key := (yield from cursor.take(r"<parameter=([^\n]*)>\n|</function>"))[1]) is not None:
        if len(objects) > 1:
            held[key] = (yield from cursor.take(f"(.*?){_XML_VALUE_END}"))[1]
            continue
        cursor.give(f"{separator}{_dumped(key)}: ")
        separator = ", "
        if {each["type"] for each in branches(member_schema(objects[0], key), schema)} == {"string"}:
            yield from _string(cursor, _XML_VALUE_END)
        else:
            text = (yield from cursor.take(f"(.*?){_XML_VALUE_END}"))[1]
            cursor.give(_dumped(_bare_value(text, member_schema(objects[0], key), schema)))
    if held:
        readings = [{key: _bare_value(held[key], member_schema(each, key), schema) for key in held} for each in objects]
        cursor.give(_dumped(_first_fitting(readings, schema, schema))[1:-1])
    cursor.give("}")


def _bare_value(text: str, schema: Any, root: Schema) -> Any:
    """Text is a string only where it fits as nothing else."""
    try:  # NaN is no JSON, and `int` refuses it.
        value = json.loads(_PYTHON_WORDS.get(text, text), parse_constant=int)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    return text if isinstance(value, str) or text != text.strip() else _first_fitting([value, text], schema, root)


def _first_fitting(values: list[Any], schema: Any, root: Schema) -> Any:
    """If none fits, the first."""
    from dataprocessing.schemas.validation import SchemaCheck

    check = SchemaCheck(root)
    return next(itertools.chain((value for value in values if not check.fault(value, schema)), values))


def read_gemma(cursor: Cursor, schema: Schema) -> Reading[None]:
    """JSON with bare keys, and with strings that have a token as their quote and no escapes."""
    start = (yield from cursor.take(rf"\s*({_QUOTE}|[{{\[]|[-+.\w]+(?=[,}}\]\s]))"))[1]
    if start == GEMMA_QUOTE:
        yield from _string(cursor, rf"{_QUOTE}(?=\s*[,}}\]])")
    elif start in ("{", "["):
        cursor.give(start)
        while not (end := (yield from cursor.take(r"\s*([}\]]|(?=\S))"))[1]):
            if (yield from cursor.take(",?"))[0]:
                cursor.give(", ")
            if start == "{":
                cursor.give(f"{_dumped((yield from cursor.take(_GEMMA_KEY))[1])}: ")
            yield from read_gemma(cursor, schema)
        cursor.give(end)
    else:
        cursor.give(_PYTHON_WORDS.get(start, start))


def read_python(cursor: Cursor, schema: Schema) -> Reading[None]:
    """Keyword arguments up to the closing parenthesis. Values are Python's literals, or JSON's."""
    cursor.give("{")
    separator = ""
    while (key := (yield from cursor.take(r"\s*\)|\s*,?\s*([^=,)\s][^=]*?) ?="))[1]) is not None:
        cursor.give(f"{separator}{_dumped(key)}: ")
        separator = ", "
        yield from _python_value(cursor)
    cursor.give("}")


def _python_value(cursor: Cursor) -> Reading[None]:
    depth = 0
    while True:
        token = (yield from cursor.take(r"""\s*(["'\[\]{},:]|[-+.\w]+(?=[,)\]}\s]))"""))[1]
        if token in ('"', "'"):
            yield from _python_string(cursor, token)
        else:
            cursor.give(f"{token} " if token in ",:" else _PYTHON_WORDS.get(token, token))
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if not depth:
            return


def _python_string(cursor: Cursor, quote: str) -> Reading[None]:
    """Its escapes are JSON's and Python's."""
    cursor.give('"')
    while True:
        yield from cursor.give_until(rf"(?=[{quote}\\])", lambda text: _dumped(text)[1:-1])
        mark = (yield from cursor.take(rf"{quote}|\\(?:x..|U.{{8}}|[^xU])"))[0]
        if mark == quote:
            break
        if mark[1] in "xU":
            mark = _dumped(chr(int(mark[2:], 16)))[1:-1]
        cursor.give("'" if mark == "\\'" else mark)
    cursor.give('"')

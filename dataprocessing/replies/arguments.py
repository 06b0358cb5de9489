"""Reads a call's arguments in each notation, and passes them on as JSON."""

import json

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
        choices = [_choices(key, each, schema) for each in objects]
        if len(objects) == 1 and {each["type"] for each in choices[0]} == {"string"}:
            yield from _string(cursor, _XML_VALUE_END)
            continue
        text = (yield from cursor.take(f"(.*?){_XML_VALUE_END}"))[1]
        readings = [_as_json(text, each) for each in choices]
        value = next(filter(None, readings), _quoted(text))
        cursor.give(value)
        # In a union of objects, each value rules out those that it does not fit.
        objects = [each for each, reading in zip(objects, readings, strict=True) if reading == value] or objects
    cursor.give("}")


def _choices(key: str, parent: Schema, root: Schema) -> list[Schema]:
    properties = parent.get("properties")
    if properties and key not in (*properties, *parent.get("required", ())):
        return []
    return branches((properties or {}).get(key, parent.get("additionalProperties", True)), root)


def _as_json(text: str, choices: list[Schema]) -> str | None:
    """None if no choice is of its kind. Text is a string only where it is nothing else."""
    spelled = _PYTHON_WORDS.get(text, text)
    try:
        value = json.loads(spelled, parse_constant=int)  # NaN is no JSON, and `int` refuses it.
    except (ValueError, RecursionError):
        value = text
    kind = "integer" if isinstance(value, float) and value.is_integer() else type_of(value)
    kinds = {"string": (), "integer": ("integer", "number")}.get(kind, (kind,))
    if any(each["type"] in kinds and value in each.get("enum", [value]) for each in choices):
        return spelled
    is_string = any(each["type"] == "string" and text in each.get("enum", [text]) for each in choices)
    return _quoted(text) if is_string else None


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


def read_python(cursor: Cursor, schema: Schema) -> Reading[None]:
    """Keyword arguments up to the closing parenthesis. Values are Python's literals, or JSON's."""
    cursor.give("{")
    separator = ""
    while (key := (yield from cursor.take(r"\)|(?:, )?([^=]+)="))[1]) is not None:
        cursor.give(f"{separator}{_quoted(key)}: ")
        separator = ", "
        yield from _python_value(cursor)
    cursor.give("}")


def _python_value(cursor: Cursor) -> Reading[None]:
    depth = 0
    while True:
        token = (yield from cursor.take(r"""["'\[\]{},: ]|[-+.\w]+(?=[,)\]}])"""))[0]
        if token in ('"', "'"):
            yield from _python_string(cursor, token)
        else:
            cursor.give(_PYTHON_WORDS.get(token, token))
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if not depth:
            return


def _python_string(cursor: Cursor, quote: str) -> Reading[None]:
    """Its escapes are JSON's, and one for the single quote."""
    cursor.give('"')
    while True:
        yield from cursor.give_until(rf"(?=[{quote}\\])", lambda text: _quoted(text)[1:-1])
        mark = (yield from cursor.take(rf"{quote}|\\."))[0]
        if mark == quote:
            break
        cursor.give("'" if mark == "\\'" else mark)
    cursor.give('"')

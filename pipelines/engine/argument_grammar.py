"""Rules for a tool's arguments in the notations that are not JSON, of which llguidance knows nothing."""

import copy
import json
import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from llguidance import LLMatcher

from dataprocessing.replies.arguments import GEMMA_QUOTE
from dataprocessing.schema_branches import Schema, branches, pointer
from pipelines.engine.lark import Rules, either, regex, text, without
from pipelines.engine.schema import all_nodes

_NOT_ENFORCED = {
    *("allOf", "not", "if", "uniqueItems", "contains", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"),
}
_NUMERIC = ("type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_ANNOTATIONS = {"type", "title", "description", "default", "examples"}
_DATE = r"[1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"([1-9]\d(0[48]|[2468][048]|[13579][26])|2000)-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}
_FREE_KEY = r"[\w.-]{1,64}"
_XML_KEY = "<parameter={}>\n"
_XML_CLOSING = "\n</parameter>"
_XML_END = f"{_XML_CLOSING}\n"
_NEVER_CLOSING = {_XML_CLOSING: r"([^\n]|\n+[^<\n]|\n+<[^/\n])*\n*", GEMMA_QUOTE: "([^<]|<+[^<|])*", "'": r"[^'\\]*"}
"""Text without the start of a closing mark. An exact negation beside a count of characters overwhelms llguidance."""
_IN_SINGLE_QUOTES = r"""'([^'\\]|\\[\\'"nrt])*'"""
_WORDS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}
_JSON_STARTS = {"integer": r"[-\d]", "number": r"[-\d]", "array": r"\[", "object": r"\{"}


class _Arguments:
    def __init__(self, rules: Rules, root: Schema) -> None:
        self._rules, self._root = rules, root
        if any("oneOf" in node for node in all_nodes(root)):
            rules.unenforced.append("oneOf")

    def _note_unenforced(self, branch: Schema) -> None:
        self._rules.unenforced += sorted(key for key in _NOT_ENFORCED if branch.get(key, False) is not False)

    def _members(self, branch: Schema) -> list[tuple[str, Any, bool]]:
        """An object's keys, each with its schema and whether it is required. It gets no others if it has any."""
        required, others = branch.get("required", ()), branch.get("additionalProperties", True)
        schemas = branch.get("properties", {})
        schemas = schemas | {key: others for key in required if key not in schemas}
        return [(key, schema, key in required) for key, schema in schemas.items() if schema is not False]

    def _characters(self, branch: Schema, closing: str) -> str:
        """A string's content, as a terminal's expression."""
        length = f"{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}}"
        may_count = "maxLength" in branch or "pattern" in branch or branch.get("minLength", 0) > 1
        parts = [f"/(?s:.{length})/", regex(_NEVER_CLOSING[closing]) if may_count else without(closing)]
        if name := branch.get("format"):
            if name in _FORMATS:
                parts.append(regex(_FORMATS[name]))
            else:
                self._rules.unenforced.append(f"format:{name}")
        if pattern := branch.get("pattern"):
            start, end = ("" if found else "(?s:.*)" for found in (pattern[0] == "^", pattern[-1] == "$"))
            anchored = regex(f"{start}({pattern.removeprefix('^').removesuffix('$')}){end}")
            if LLMatcher.validate_grammar(f"start: {anchored}"):
                self._rules.unenforced.append("pattern")
            else:
                parts.append(anchored)
        return " & ".join(parts)

    def _standing_alone(self, branch: Schema) -> Schema:
        """With the whole schema inside it, if it refers to some part of that."""
        if '"$ref"' not in json.dumps(branch):
            return branch
        alone, root = copy.deepcopy(branch), copy.deepcopy(self._root)
        for node in {id(node): node for tree in (alone, root) for node in all_nodes(tree)}.values():
            if (path := pointer(node)) is not None:
                node["$ref"] = f"#/$defs/root{path}"
        return alone | {"$defs": {"root": root}}


class XmlArguments(_Arguments):
    """Each argument is `<parameter=KEY>`, a line break, bare text or JSON, and the closing tag."""

    def rule(self) -> str:
        return either(self._object(branch) for branch in branches(self._root, self._root))

    def _object(self, branch: Schema) -> str:
        self._note_unenforced(branch)
        if members := self._members(branch):
            return " ".join(
                f"({text(_XML_KEY.format(key))} {self._value(schema)}){'' if required else '?'}"
                for key, schema, required in members
            )
        if (others := branch.get("additionalProperties", True)) is False:
            return '""'
        return f"({regex(_XML_KEY.format(_FREE_KEY))} {self._value(others)})*"

    def _value(self, schema: Any) -> str:
        found = branches(schema, self._root)
        is_free = any(each["type"] == "string" and each.keys() <= _ANNOTATIONS for each in found)
        # Free text covers every value without limits. It must not start as one with limits does, or it is read as one.
        found = [each for each in found if each["type"] == "string" or not (is_free and each.keys() <= _ANNOTATIONS)]
        taken = sorted({_JSON_STARTS[each["type"]] for each in found if each["type"] in _JSON_STARTS})
        return self._rules.add(either(self._branch(each, taken) for each in found))

    def _branch(self, branch: Schema, taken: list[str]) -> str:
        kind = branch["type"]
        if "enum" in branch:
            values = (each if kind == "string" else json.dumps(each, ensure_ascii=False) for each in branch["enum"])
            return either(text(value + _XML_END) for value in values)
        if kind in _WORDS:
            return either(text(word + _XML_END) for word in _WORDS[kind])
        if kind != "string":
            return f"{self._rules.json(self._standing_alone(branch))} {text(_XML_END)}"
        self._note_unenforced(branch)
        characters = self._characters(branch, _XML_CLOSING)
        if taken:
            starts = "|".join(taken)
            characters += " & ~" + regex(rf"\s*({starts})(?s:.*)")
        return self._rules.add(f"({characters}) {text(_XML_END)}", terminal=True)


class _Literals(_Arguments, ABC):
    """A notation that spells objects and arrays much as JSON does."""

    _COMMA: ClassVar[str]
    _AFTER_KEY: ClassVar[str]

    def __init__(self, rules: Rules, root: Schema) -> None:
        super().__init__(rules, root)
        self._known: dict[str, str] = {}

    def _value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._known:
            self._known[key] = self._rules.add("")
            self._rules.define(self._known[key], either(map(self._branch, branches(schema, self._root))))
        return self._known[key]

    @abstractmethod
    def _branch(self, branch: Schema) -> str: ...

    def _object(self, branch: Schema) -> str:
        members, comma = self._members(branch), text(self._COMMA)
        others = branch.get("additionalProperties", True)
        if not members and others is not False:
            member = f"{regex(_FREE_KEY + self._AFTER_KEY)} {self._value(others)}"
            return f"({member} ({comma} {member})*)?"
        first = later = ""  # The rest of the object, before any member and after one
        for key, schema, required in reversed(members):
            member = f"{text(key + self._AFTER_KEY)} {self._value(schema)}"
            if required:
                first = f"{member} {later}"
            else:
                first = f"{member} {later} | {first}" if first else f"({member} {later})?"
            first = self._rules.add(first)
            later = self._rules.add(f"({comma} {member}){'' if required else '?'} {later}")
        return first

    def _array(self, branch: Schema) -> str:
        least, most, items = branch.get("minItems", 0), branch.get("maxItems"), branch.get("items", True)
        comma = text(self._COMMA)
        listed = items if isinstance(items, list) else branch.get("prefixItems")
        if listed:
            rest = branch.get("additionalItems", True) if listed is items else items
            return f" {comma} ".join(map(self._value, [*listed[:most], *[rest] * (least - len(listed))]))
        if most == 0 or items is False:
            return ""
        item = self._value(items)
        if most != 1:
            item += f" ({comma} {item}){{{max(least - 1, 0)},{most - 1 if most else ''}}}"
        return item if least else f"({item})?"


class GemmaArguments(_Literals):
    _COMMA, _AFTER_KEY = ",", ":"

    def rule(self) -> str:
        return self._value(self._root)

    def _members(self, branch: Schema) -> list[tuple[str, Any, bool]]:
        return sorted(super()._members(branch), key=lambda member: member[0].lower())  # As the template has them

    def _branch(self, branch: Schema) -> str:
        self._note_unenforced(branch)
        if "enum" in branch:
            return either(self._rules.spelled(_in_gemma(value)) for value in branch["enum"])
        match branch["type"]:
            case "object":
                return f'"{{" {self._object(branch)} "}}"'
            case "array":
                return f'"[" {self._array(branch)} "]"'
            case "string":
                return self._string(branch)
        return self._rules.json({key: branch[key] for key in _NUMERIC if key in branch})

    def _string(self, branch: Schema) -> str:
        characters, quote = self._characters(branch, GEMMA_QUOTE), self._rules.spelled(GEMMA_QUOTE)
        if GEMMA_QUOTE in self._rules.tokens:
            return f"{quote} {self._rules.add(characters, terminal=True)} {quote}"
        return self._rules.add(f"{quote} ({characters}) {quote}", terminal=True)


class PythonArguments(_Literals):
    """Keyword arguments. Strings take either quote, and an object within them is JSON."""

    _COMMA, _AFTER_KEY = ", ", "="

    def rule(self) -> str:
        found = branches(self._root, self._root)
        for branch in found:
            self._note_unenforced(branch)
            for key, _, _ in self._members(branch):
                if not re.fullmatch(r"[^=),][^=]*", key):
                    raise ValueError(f"{key!r} cannot be the name of a keyword argument")
        return either(self._object(branch) or '""' for branch in found)

    def _branch(self, branch: Schema) -> str:
        kind = branch["type"]
        if "enum" in branch:
            return either(text(spelling) for value in branch["enum"] for spelling in _in_python(value))
        if kind in _WORDS:
            return either(map(text, _WORDS[kind]))
        if kind == "array":
            self._note_unenforced(branch)
            return f'"[" {self._array(branch)} "]"'
        as_json = self._rules.json(self._standing_alone(branch))
        if kind != "string":
            return as_json
        if branch.keys() <= _ANNOTATIONS:
            return either([as_json, regex(_IN_SINGLE_QUOTES)])
        quote, plain = text("'"), regex(_NEVER_CLOSING["'"])  # An escape would count as two characters.
        characters = self._characters(branch, "'")
        return either([as_json, self._rules.add(f"{quote} ({characters} & {plain}) {quote}", terminal=True)])


def _in_python(value: Any) -> list[str]:
    """As JSON, and as Python where that takes no escapes."""
    spellings = [json.dumps(value, ensure_ascii=False), repr(value)]
    return spellings[:1] if "\\" in spellings[1] else list(dict.fromkeys(spellings))


def _in_gemma(value: Any) -> str:
    if isinstance(value, str):
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    if isinstance(value, list):
        return f"[{','.join(map(_in_gemma, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_in_gemma(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)

"""Rules for the values that fit a schema, in JSON. The other notations change its parts."""

import json
from collections import defaultdict
from typing import Any, ClassVar

from dataprocessing.replies.formats import SPACE
from dataprocessing.schemas.branches import Schema, branches, item_schema, member_schema
from pipelines.grammar.characters import JSON_QUOTING
from pipelines.grammar.lark import NOTHING, Rules, either, regex, repeated, text
from pipelines.grammar.numbers import listed_numbers, number
from pipelines.grammar.strings import Strings
from pipelines.grammar.unordered import TRACKED, Members, in_any_order

_ANNOTATIONS = ("title", "description", "default", "examples")
_OPENING_KEYWORDS = ("additionalProperties", "patternProperties", "unevaluatedProperties")
_NAMING_KEYWORDS = ("if", "dependentRequired", "dependentSchemas", "dependencies")
"""These may call for keys that `properties` lacks."""
_SPACE = regex(SPACE)


class JsonValues:
    """A method gives None where no value fits."""

    _WORDS: ClassVar[dict[object, tuple[str, ...]]] = {True: ("true",), False: ("false",), None: ("null",)}

    def __init__(self, rules: Rules, root: Schema) -> None:
        self._rules, self._root = rules, root
        self._known: dict[str, str | None] = {}
        self._strings = Strings(rules, JSON_QUOTING)
        self._comma = rules.terminal(f'{_SPACE} "," {_SPACE}')

    def rule(self) -> str:
        return either(filter(None, [self.value(self._root)]))

    def value(self, schema: Any) -> str | None:
        described = {k: v for k, v in schema.items() if k not in _ANNOTATIONS} if isinstance(schema, dict) else schema
        key = json.dumps(described)
        if key not in self._known:
            name = self._known[key] = self._rules.new_name()
            if forms := self._forms(branches(schema, self._root)):
                self._rules.define(name, either(forms))
            else:
                self._known[key] = None
        return self._known[key]

    def _forms(self, found: list[Schema]) -> list[str]:
        return [form for branch in found if (form := self.branch(branch))]

    def branch(self, branch: Schema) -> str | None:
        listed = branch.get("enum")
        match branch["type"]:
            case "string" if listed or branch.get("minLength", 0) <= branch.get("maxLength", float("inf")):
                return self._string(branch)
            case "boolean" | "null" as kind:
                values = listed or ([None] if kind == "null" else [True, False])
                return either(text(word) for value in values for word in self._WORDS[value])
            case "integer" | "number":
                return listed_numbers(self._rules, listed) if listed else number(self._rules, branch)
            case "array" | "object" if listed:
                return either(self._forms([_only(value) for value in listed]))
            case "array":
                return self._array(branch)
            case "object":
                return self._object(branch)
        return None

    def _string(self, branch: Schema) -> str:
        return self._rules.terminal(self._quoted(branch))

    def _quoted(self, branch: Schema) -> str:
        """An expression for a terminal."""
        return f'"\\"" {content(self._strings, branch)} "\\""'

    def _key(self, branch: Schema) -> str:
        """The keys that fit a string's schema, with what comes before their value. An expression for a terminal."""
        return f'{self._quoted(branch)} {_SPACE} ":" {_SPACE}'

    def _opening(self, mark: str) -> str:
        return self._rules.terminal(f"{text(mark)} {_SPACE}")

    def _closing(self, mark: str) -> str:
        return self._rules.terminal(f"{_SPACE} {text(mark)}")

    def _object(self, branch: Schema) -> str | None:
        members = self._members(branch, self._comma, self._closing("}"))
        return members and f"{self._opening('{')} {members}"

    def _members(self, branch: Schema, comma: str, closing: str, lead: str = "") -> str | None:
        required = dict.fromkeys(branch.get("required", ()))
        names = self._listed_keys(branch)
        values = {name: self.value(member_schema(branch, name)) for name in {**required, **names}}
        if not all(values[name] for name in required):
            return None
        named = [name for name, value in values.items() if value]
        # Past those that are tracked, the keys that have the same kind of value make one lexeme.
        alone, by_value = named[: max(TRACKED, len(required))], defaultdict(list)
        for name in named[len(alone) :]:
            by_value[values[name]].append(name)
        singles = [self._member(self._key({"enum": [name]}), values[name]) for name in alone]
        others = [self._member(self._key({"enum": keys}), value) for value, keys in by_value.items()]
        least, most = _counts(branch, "Properties")
        if _is_open(branch, names, least > len(named)):
            others += self._unlisted(branch, list(values))
        members = Members(singles[: len(required)], singles[len(required) :], others, least, most)
        return in_any_order(self._rules, members, comma, closing, lead)

    def _member(self, key: str, value: str | None) -> str:
        return f"{self._rules.terminal(key)} {value}"

    def _key_branches(self, branch: Schema) -> list[Schema]:
        """pydantic lists a dictionary's whole-number keys as numbers."""
        found = branches(branch.get("propertyNames", True), self._root)
        return [
            each | {"enum": list(map(str, each["enum"]))} if "enum" in each else each
            for each in found
            if each["type"] == "string" or ("enum" in each and each["type"] == "integer")
        ]

    def _listed_keys(self, branch: Schema) -> dict[str, None]:
        allowed = (key for each in self._key_branches(branch) for key in each.get("enum", ()))
        return dict.fromkeys([*branch.get("properties", ()), *allowed])

    def _unlisted(self, branch: Schema, listed: list[str]) -> list[str]:
        """The members that go by a pattern, and any further ones."""
        free = [self._key(each) for each in self._key_branches(branch) if "enum" not in each]
        if not free:
            return []
        keys = either(free) + (f" & ~({self._key({'enum': listed})})" if listed else "")
        patterns = {self._key({"patterns": [each]}): each for each in branch.get("patternProperties", ())}
        found = [(f"{keys} & ({key})", branch["patternProperties"][each]) for key, each in patterns.items()]
        # A pattern with a lookaround matches too much here, so what it matches may be a further key all the same.
        unmatched = "".join(f" & ~({key})" for key, each in patterns.items() if "(?" not in each.replace("(?:", ""))
        found.append((keys + unmatched, branch.get("additionalProperties", branch.get("unevaluatedProperties", True))))
        return [self._member(key, value) for key, schema in found if (value := self.value(schema))]

    def _array(self, branch: Schema) -> str | None:
        (least, most), closing = _counts(branch, "Items"), self._closing("]")
        if choices := self._distinct_choices(branch):
            items = in_any_order(self._rules, Members(optional=choices, least=least, most=most), self._comma, closing)
            return items and f"{self._opening('[')} {items}"
        leading: list[str] = []
        for index in range(len(branch.get("prefixItems", ())) + 1):  # The last stands for all the rest.
            if index == most or (item := self.value(item_schema(branch, index))) is None:
                most = index
                break
            leading.append(item)
        if most is not None and most < least:
            return None
        items = NOTHING
        if leading:
            further = max(least - len(leading), 0), most and most - len(leading)
            items = repeated(f"{self._comma} {leading[-1]}", *further)
        for index, item in reversed(list(enumerate(leading))):
            items = self._rules.add(f"({self._comma if index else ''} {item} {items}){'' if index < least else '?'}")
        return f"{self._opening('[')} {items} {closing}"

    def _distinct_choices(self, branch: Schema) -> list[str]:
        """For a set of a few listed values, a rule for each."""
        if not branch.get("uniqueItems") or "prefixItems" in branch:
            return []
        found = branches(branch.get("items", True), self._root)
        values = [value for each in found for value in each.get("enum", ())]
        if len(values) > TRACKED or not all("enum" in each for each in found):
            return []
        return list(dict.fromkeys(filter(None, (self.value({"const": value}) for value in values))))


def content(strings: Strings, branch: Schema) -> str:
    """What stands between a string's quotes."""
    return either(map(strings.literal, branch["enum"])) if "enum" in branch else strings.fitting(branch)


def _counts(branch: Schema, noun: str) -> tuple[int, int | None]:
    most = branch.get(f"max{noun}")
    return int(branch.get(f"min{noun}", 0)), None if most is None else int(most)


def _is_open(branch: Schema, listed: dict[str, None], needs_more: bool) -> bool:
    """An object that lists keys gets no others, unless the schema asks for them. A model would invent some."""
    return not listed or needs_more or not branch.keys().isdisjoint((*_OPENING_KEYWORDS, *_NAMING_KEYWORDS))


def _only(value: list[Any] | dict[str, Any]) -> Schema:
    """The branch that this value alone fits."""
    if isinstance(value, list):
        return {
            "type": "array",
            "prefixItems": [{"const": item} for item in value],
            "minItems": len(value),
            "items": False,
        }
    properties = {key: {"const": item} for key, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}

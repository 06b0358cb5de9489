"""Draws a JSON schema together with a value that fits it, and spells values in each notation."""

import json
import re
from decimal import Decimal

from hypothesis import strategies as st

KEYS = st.sampled_from(["a", "ab", "city", "Größe", "名前", "x-y", "a.b", "n_1", "é"])
AWKWARD = [*"\"'\\/\n\t{}[],:<>&= \x7f", "ü", "日本語", "👍🏽", "שלום", "<b>", "</", "\u2028", "true", "1", "a"]
TEXTS = st.lists(st.sampled_from(AWKWARD), max_size=4).map("".join)
INTEGERS = st.integers(-300, 300) | st.sampled_from([10**6, -2 * 10**9])
FLOATS = st.floats(-1e9, 1e9).filter(lambda x: x != 0) | st.sampled_from([1e-05, 2.5e-7, 0.5, 1.0, 12.75, -3e20])
PATTERNS = [
    (r"^\w+$", "Zürich"),
    (r"^[^@]+@[^@]+\.[a-z]{2,}$", "jörg/x@bücher.example"),
    (r"^(\d{3}|[äöü]+)$", "äö"),
    (r"^a|b$", 'a "quote"'),
    (r"(^x$)|(^.{2,3}$)", "👍🏽"),
    (r"ü", "Grüße\n"),
    (r"(?i)^straße$", "STRAßE"),
    (r"^(?!x)(?=.*\d).{2,}$", "é1"),
    (r"^(.)\1$", "жж"),
    (r"\bno\b", "say no!"),
    (r"^$", ""),
]
FORMATS = [
    ("date", "2024-02-29"),
    ("date-time", "2027-01-31T23:59:00.5+01:00"),
    ("time", "07:30:00Z"),
    ("duration", "P1DT2H"),
    ("email", "josé@bücher.example"),
    ("ipv4", "192.0.2.1"),
    ("ipv6", "2001:db8::1"),
    ("uri", "https://example.org/wiki/Zürich?a=1&b=2"),
    ("uuid", "123E4567-e89b-42d3-a456-426614174000"),
]


@st.composite
def _numbers(draw):
    kind = draw(st.sampled_from(["integer", "number"]))
    value = draw(INTEGERS if kind == "integer" else INTEGERS | FLOATS)
    schema = {"type": kind}
    for inclusive, exclusive, sign in (("minimum", "exclusiveMinimum", -1), ("maximum", "exclusiveMaximum", 1)):
        bound = draw(st.sampled_from([None, value, 0, round(value) + sign, round(value) + 1000 * sign, value * 1.5]))
        if bound is not None and (bound - value) * sign >= 0 and (bound == 0 or abs(bound) > 1e-9):
            schema[exclusive if bound != value and draw(st.booleans()) else inclusive] = bound
    return schema, value


@st.composite
def _strings(draw):
    value = draw(TEXTS)
    limits = {"minLength": max(len(value) - 1, 0), "maxLength": len(value) + draw(st.integers(0, 1))}
    return {"type": "string", **{key: limits[key] for key in limits if draw(st.booleans())}}, value


@st.composite
def _listed(draw, inner):
    values = [value for _, value in draw(st.lists(inner, min_size=1, max_size=3))]
    return {"enum": values} if len(values) > 1 else {"const": values[0]}, values[-1]


@st.composite
def _arrays(draw, inner):
    schemas, values = zip(*draw(st.lists(inner, min_size=1, max_size=3)), strict=True)
    items = draw(st.sampled_from([{"items": {"anyOf": [*schemas]}}, {"prefixItems": [*schemas, {}], "items": False}]))
    counts = draw(st.sampled_from([{}, {"minItems": len(values)}, {"maxItems": len(values)}]))
    return {"type": "array", **items, **counts}, list(values)


@st.composite
def objects(draw, inner):
    members = draw(st.dictionaries(KEYS, inner, max_size=4))
    properties = {key: schema for key, (schema, _) in members.items()}
    value = {key: value for key, (_, value) in members.items() if draw(st.integers(0, 3))}
    schema = {"type": "object", "properties": properties, "required": [key for key in value if draw(st.booleans())]}
    other, further = draw(inner)
    match draw(st.integers(0, 6)):
        case 0:
            schema["additionalProperties"], value["über"] = other, further
        case 1:
            schema["patternProperties"], value["über"] = {"^ü": other}, further
        case 2:
            schema, value["über"] = {"allOf": [schema, {"properties": {"über": other}}]}, further
        case 3:
            schema |= {"minProperties": len(value), "maxProperties": len(value)}
        case 4:
            schema = {"type": "object", "properties": {}}
    return schema, value


_LEAVES = st.one_of(
    _numbers(),
    _strings(),
    st.sampled_from([({"type": "string", "pattern": pattern}, text) for pattern, text in PATTERNS]),
    st.sampled_from([({"type": "string", "format": name}, text) for name, text in FORMATS]),
    st.sampled_from([({"type": "boolean"}, True), ({"type": ["boolean", "null"]}, None), ({"type": "array"}, [])]),
    st.just(({"type": "array", "items": {"enum": ["a", "é", 3]}, "uniqueItems": True}, [3, "é"])),
)
TYPED = st.recursive(_LEAVES, lambda inner: _arrays(inner) | objects(inner) | _listed(inner), max_leaves=5)
"""A schema and a value."""


class Speller:
    """Makes each choice of order, white space and escapes at random."""

    def __init__(self, random):
        self.pick = random.choice
        self._random = random

    def space(self):
        return self.pick(["", "", " ", "\n", "\n    ", "\r\n\t"])

    def shuffled(self, value):
        return self._random.sample(list(value.items()), len(value))

    def joined(self, opening, items, closing):
        return opening + self.space() + f",{self.space()}".join(items) + self.space() + closing

    def number(self, value):
        spellings = [json.dumps(value)]
        if isinstance(value, int):
            spellings.append(f"{value}.0")
        elif "e" not in spellings[0]:
            spellings.append(f"{value}0")
        return self.pick(spellings)

    def string(self, value):
        def character(each):
            escaped = json.dumps(each)[1:-1]
            upper = re.sub(r"(?<=\\u)\w{4}", lambda found: found[0].upper(), escaped)
            further = [f"\\u{ord(each):04x}"] if each in "<>&'=/\"" else []
            return self.pick([json.dumps(each, ensure_ascii=False)[1:-1], escaped.replace("/", "\\/"), upper, *further])

        return f'"{"".join(map(character, value))}"'

    def json(self, value):
        return self._value(value, self.json, self.string, self.string, json.dumps)

    def python(self, value):
        def string(text):
            return self.pick([repr, ascii, self.string])(text)

        return self._value(value, self.python, string, string, self.pick([repr, json.dumps]))

    def gemma(self, value):
        return self._value(value, self.gemma, lambda text: f'<|"|>{text}<|"|>', str, json.dumps)

    def keywords(self, arguments):
        return self.joined("", [f"{key}={self.python(value)}" for key, value in self.shuffled(arguments)], "")

    def xml(self, arguments):
        def bare(value):
            if isinstance(value, str) or (isinstance(value, bool | None) and self.pick([True, False])):
                return str(value)
            return self.json(value)

        return "".join(f"<parameter={key}>\n{bare(value)}\n</parameter>\n" for key, value in self.shuffled(arguments))

    def _value(self, value, inner, string, key, word):
        if isinstance(value, dict):
            members = [f"{key(name)}:{self.space()}{inner(each)}" for name, each in self.shuffled(value)]
            return self.joined("{", members, "}")
        if isinstance(value, list):
            return self.joined("[", map(inner, value), "]")
        if isinstance(value, bool | None):
            return word(value)
        return string(value) if isinstance(value, str) else self.number(value)


def scientific(value):
    return f"{Decimal(repr(value)).normalize():e}"

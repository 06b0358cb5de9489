"""A grammar forbids only what its schema forbids, and a value that it lets finish fits the schema."""

import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

from dataprocessing.replies.formats import call_format, thinking_format
from dataprocessing.replies.parser import MarkupParser
from dataprocessing.replies.sections import Markup
from dataprocessing.schemas.validation import SchemaCheck
from dataprocessing.tokenizer import Tokenizer
from dataprocessing.tools import Tool
from pipelines.grammar import trial
from pipelines.grammar.matcher import GrammarCompiler
from pipelines.grammar.replies import ReplyShape, write_grammar
from tests.support.agents import GEMMA, GPT_OSS, LFM2, LLAMA, OTHER_TEMPLATES, QWEN3, QWEN_XML, TEMPLATES, record
from tests.support.checkpoints import VOCABULARY, byte_tokenizer
from tests.support.packages import chat_template
from tests.support.schemas import FLOATS, TYPED, Speller, objects, scientific

END = 2
EXAMPLES = settings(max_examples=60, suppress_health_check=list(HealthCheck), phases=[Phase.generate])


def named_json(spell, arguments, key="arguments"):
    return spell.joined("{", [f'"name":{spell.space()}"f"', f'"{key}":{spell.space()}{spell.json(arguments)}'], "}")


CALLS = {
    QWEN3: lambda spell, given: f"<tool_call>\n{named_json(spell, given)}\n</tool_call>",
    LLAMA: lambda spell, given: named_json(spell, given, "parameters"),
    "mistralai-Mistral-Nemo-Instruct-2407": lambda spell, given: f"[TOOL_CALLS][{named_json(spell, given)}]",
    "Mistral-Small-3.2-24B-Instruct-2506": lambda spell, given: (
        f"[TOOL_CALLS]f[CALL_ID]abcDEF123[ARGS]{spell.json(given)}"
    ),
    "mistralai-Ministral-3-14B-Reasoning-2512": lambda spell, given: f"[TOOL_CALLS]f[ARGS]{spell.json(given)}",
    "ibm-granite-granite-3.3-2B-Instruct": lambda spell, given: f"<|tool_call|>[{named_json(spell, given)}]",
    GPT_OSS: lambda spell, given: f" to=functions.f<|channel|>commentary json<|message|>{spell.json(given)}",
    QWEN_XML: lambda spell, given: f"<tool_call>\n<function=f>\n{spell.xml(given)}</function>\n</tool_call>",
    GEMMA: lambda spell, given: f"<|tool_call>call:f{spell.gemma(given)}<tool_call|>",
    LFM2: lambda spell, given: f"<|tool_call_start|>[f({spell.keywords(given)})]<|tool_call_end|>",
}


class Walker:
    def __init__(self, folder, name=QWEN3, *, as_tokens=True):
        made = byte_tokenizer((TEMPLATES | OTHER_TEMPLATES).get(name, ()) if as_tokens else ())
        made.add_tokens(["<b>"])
        made.save(str(folder / "tokenizer.json"))
        self.tokenizer = Tokenizer(folder / "tokenizer.json", {})
        self.calls = call_format(chat_template(name).read_text())
        self._channels = thinking_format(chat_template(name).read_text()) if name == GPT_OSS else None
        self._compiler = GrammarCompiler(self.tokenizer, VOCABULARY + 1, [END], "tools")

    def markup(self, schema, *, bound=True):
        return Markup(calls=self.calls, thinking=self._channels, tools=(Tool("f", schema),), bound=bound)

    def grammar(self, **shape):
        return self._compiler.compile(ReplyShape(**shape), self.tokenizer.special_ids - {END}).copy()

    def refused(self, text, **shape):
        """The text up to the first token that is forbidden; None if all are allowed, and then the end."""
        grammar, tokens = self.grammar(**shape), [*self.tokenizer.encode(text), END]
        for at, token in enumerate(tokens):
            allowed = grammar.allowed()
            if not (allowed is None or allowed[token]) or not grammar.advance(token):
                return self.tokenizer.decode(tokens[: at + 1])
        return None

    def ramble(self, seed, **shape):
        """Random allowed tokens, with a liking for those that close something. None if it does not end."""
        grammar, tokens, chance = self.grammar(**shape), [], random.Random(seed)
        weights = np.array(
            [100.0 if piece[:1] in b"\"'<}])\n," else 1.0 for piece in self.tokenizer.pieces(VOCABULARY + 1)]
        )
        while len(tokens) < 1500:
            allowed = np.flatnonzero(grammar.allowed())
            if END in allowed:
                return self.tokenizer.decode(tokens)
            assert all(
                grammar.expects(each) == (each in allowed) for each in [*range(4), *chance.sample(range(301), 8)]
            )
            tokens += chance.choices(allowed.tolist(), weights[allowed])
            grammar.advance(tokens[-1])
        return None


@pytest.fixture(autouse=True)
def without_a_trial(monkeypatch):
    """A process for each schema would take most of the time."""

    def try_shape(shape, option):
        read = trial.msgspec.convert(json.loads(shape), ReplyShape)
        return trial.Verdict(write_grammar(read, read.tokens)[0], (), 0)

    monkeypatch.setattr("pipelines.grammar.matcher.try_shape", try_shape)


@pytest.fixture
def walker(tmp_path):
    return Walker(tmp_path)


def arguments_in(pieces, markup):
    parser = MarkupParser(markup)
    parts = [*(part for piece in pieces for part in parser.push(piece)), *parser.flush()]
    assert [part.kind for part in parts if part.kind != "arguments"] == ["call", "call_end"]
    return json.loads("".join(part.text for part in parts if part.kind == "arguments"))


def could_be_json(value):
    return isinstance(value, str) and (value[:1] in ("[", "{", "1") or value == "true")


def test_a_valid_answer_can_be_written_in_any_spelling(walker):
    @settings(EXAMPLES, max_examples=200)
    @given(TYPED, st.randoms())
    def check(typed, chance):
        schema, value = typed
        jsonschema.validate(value, schema)
        assert SchemaCheck(schema).fault(value) is None
        for text in (json.dumps(value), json.dumps(value, indent=2, ensure_ascii=False), Speller(chance).json(value)):
            assert walker.refused(text, schema=schema) is None

    check()


@pytest.mark.parametrize(("name", "as_tokens"), [*((name, True) for name in CALLS), (GEMMA, False), (QWEN_XML, False)])
def test_a_valid_call_can_be_written_in_any_spelling_and_is_read_back(tmp_path, name, as_tokens):
    walker = Walker(tmp_path, name, as_tokens=as_tokens)

    @settings(EXAMPLES, max_examples=20 if walker.calls.notation == "json" else 100)
    @given(objects(TYPED), st.randoms(), st.booleans())
    def check(typed, chance, bound):
        schema, arguments = typed
        if name == QWEN_XML:  # Bare text that fits as JSON too is read as JSON.
            assume(not any(map(could_be_json, arguments.values())))
        text, markup = CALLS[name](Speller(chance), arguments), walker.markup(schema, bound=bound)
        assert walker.refused(text, markup=markup) is None
        assert arguments_in([text], markup) == arguments_in(text, markup) == arguments

    check()


def is_exact(schema):
    return not any(part in json.dumps(schema) for part in ("(?!", r"\\1", r"\\b", r"\\w"))


@pytest.mark.parametrize("name", [QWEN3, QWEN_XML, GEMMA, LFM2])
def test_a_call_that_ends_fits_its_schema(tmp_path, name):
    walker, finished = Walker(tmp_path, name), []

    @EXAMPLES
    @given(objects(TYPED).map(lambda typed: typed[0]).filter(is_exact), st.integers(0, 1000))
    def check(schema, seed):
        markup = walker.markup(schema)
        if (text := walker.ramble(seed, markup=markup, parallel=False)) is not None:
            jsonschema.validate(arguments_in([text], markup), schema)
            finished.append(text)

    check()
    assert len(finished) >= 45


def test_a_number_is_allowed_exactly_within_its_bounds(walker):
    @settings(EXAMPLES, max_examples=150)
    @given(
        FLOATS,
        st.dictionaries(st.sampled_from(["minimum", "exclusiveMaximum"]), st.sampled_from([-20, 0, 1e-5, 0.5, 1, 13])),
    )
    def check(value, bounds):
        assume(bounds.get("minimum", -99) < bounds.get("exclusiveMaximum", 99))
        schema = {"type": "number", **bounds}
        for text in (repr(value), scientific(value), scientific(value).upper()):
            assert (walker.refused(text, schema=schema) is None) == jsonschema.Draft202012Validator(schema).is_valid(
                value
            )

    check()


def wide(count, **more):
    kinds = [{"type": "string"}, {"type": "boolean"}]
    properties = {f"key_{i}": kinds[i % 2] if i % 3 else {"type": "integer", "maximum": i} for i in range(count)}
    return {"type": "object", "properties": properties, **more}


@pytest.mark.parametrize("name", [QWEN3, QWEN_XML, GEMMA, LFM2])
@pytest.mark.parametrize(("count", "required"), [(1000, 0), (1000, 3), (100, 100)])
def test_a_wide_object_takes_its_keys_in_any_order(tmp_path, name, count, required):
    walker, spell = Walker(tmp_path, name), Speller(random.Random(0))
    markup = walker.markup(wide(count, required=[f"key_{i}" for i in range(required)]))
    arguments = {f"key_{i}": ["é", True][i % 2] if i % 3 else i for i in {*range(required), *range(0, count, 37)}}
    assert walker.refused(CALLS[name](spell, arguments), markup=markup) is None
    if required:
        del arguments[f"key_{required - 1}"]
        assert walker.refused(CALLS[name](spell, arguments), markup=markup)


@pytest.mark.parametrize(
    ("schema", "text", "refused_at"),
    [
        (record(a={}), '{"a": 1, "b": 2}', '{"a": 1,'),
        (record(a={}, b={}), '{"b": 1, "b": 2}', '{"b": 1, "b'),
        (record(a={}, b={}), '{"b": 1}', '{"b": 1}'),
        ({"type": "integer"}, "4.5", "4.5"),
        ({"type": "string"}, '"\\ud83d"', '"\\ud83d"'),
        ({"type": "string", "maxLength": 1}, '"\\ud83d\\udc4d\\u00fc"', '"\\ud83d\\udc4d\\'),
        ({"type": "string", "pattern": "^[ä-ö]$"}, '"\\u00fc"', '"\\u00fc'),
        ({"type": "string", "format": "date"}, '"2023-02-29"', '"2023-02-29'),
        ({"items": {"enum": [1, 2, 3]}, "uniqueItems": True}, "[2, 2]", "[2, 2"),
        ({"propertyNames": {"enum": ["x"]}}, '{"y": 1}', '{"y'),
        ({"type": "array"}, "[1,     2]", "[1,   "),
    ],
)
def test_what_is_forbidden(walker, schema, text, refused_at):
    assert walker.refused(text, schema=schema) == refused_at


TEXT = {"type": "string"}
NESTED_IDS = [
    {"definitions": {"s": TEXT}, **record(a={"$id": "#/properties/a", "$ref": "#/definitions/s"})},
    {"definitions": {"s": {"$id": "#s", **TEXT}}, **record(a={"$ref": "#s"})},
    {"$defs": {"s": {"$anchor": "s", **TEXT}}, "$id": "urn:example:root", **record(a={"$ref": "#s"})},
    {"$defs": {"s": False}, **record(a={"$id": "inner.json", "$defs": {"s": TEXT}, "$ref": "#/$defs/s"})},
    {"$id": "https://example.com/a", "$defs": {"a/b %": {"$id": "b", **TEXT}}, **record(a={"$ref": "b"})},
]


def patterned(pattern, **more):
    return {"type": "string", "pattern": pattern, **more}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        *((schema, {"a": "x"}, {"a": 1}) for schema in NESTED_IDS),
        ({"type": "object", "propertyNames": {"enum": [1, 2], "type": "integer"}}, {"1": "a"}, {"3": "a"}),
        ({"type": "object", "propertyNames": {"maxLength": 1}}, {"1": "a"}, {"12": "a"}),
        ({"anyOf": [{"not": {}}, TEXT]}, "a", 1),
        ({"type": "string", "nullable": True}, None, 1),
        ({"type": "boolean", "$id": 5}, True, 1),
        ({"const": {"$schema": "x", "$id": "y"}}, {"$schema": "x", "$id": "y"}, {}),
        (record(**{"$id": TEXT, "enum": TEXT | {"nullable": True}}), {"$id": "a", "enum": None}, {"enum": "a"}),
        ({"type": "string", "maxLength": 2**53 - 1}, "a", 1),
        (patterned(r"^\d\d:\d\d$", format="time"), "14:30", "14:30:00Z"),
        ({"type": "string", "format": "duration"}, "PT1.5S", "PT1.S"),
        (patterned("^(?i:yes|no)!a$"), "YES!a", "YES!A"),
        (patterned("(?s)^a.b$"), "a\nb", "ab"),
        (patterned("(?m)^b$"), "a\nb", "a"),
        (patterned("^[a-z]+$"), "abc", "abc\n"),
        (patterned(r"^a\d$"), "a3", "a٣"),
        (patterned(r"^[+-\d]+$"), "+1-555", "1,2"),
        (patterned(r"^\u{1F600}[\u{e9}\D]$"), "😀é", "😀1"),
        (patterned("^a[^]*$"), "a\n", "b"),
        (patterned(r"^(?<y>a)\k<y>$"), "aa", "ba"),
        (patterned("^/users/{id}$"), "/users/{id}", "/users/1"),
        *(({"type": "number", "multipleOf": 0.25}, each, 1.3) for each in (1.5, 4.0, 4, -0.75)),
        ({"type": "number", "multipleOf": 0.01, "minimum": 0.11, "maximum": 0.19}, 0.15, 0.2),
        ({"type": "number", "multipleOf": 5, "maximum": 20}, 15.0, 25),
        ({"type": "integer", "multipleOf": 1.5}, 3, 1.5),
    ],
)
def test_schemas_as_generators_write_them(walker, schema, valid, invalid):
    for value, fits in ((valid, True), (invalid, False)):
        assert (walker.refused(json.dumps(value), schema=schema) is None) == fits
        assert (SchemaCheck(schema).fault(value) is None) == fits


@pytest.mark.parametrize(
    ("other", "limits", "value"),
    [("integer", {"minLength": 3}, 5), ("number", {"pattern": "/"}, -1.5), ("array", {"minLength": 1}, "[WIP] fix")],
)
def test_in_xml_a_string_rules_out_no_other_member_of_a_union(tmp_path, other, limits, value):
    walker = Walker(tmp_path, QWEN_XML)
    markup = walker.markup(record(a={"anyOf": [{"type": other}, TEXT | limits]}))
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"
    assert (walker.refused(text, markup=markup), arguments_in([text], markup)) == (None, {"a": value})


def test_a_pattern_that_backtracks_without_end_is_given_up():
    assert "takes too long" in SchemaCheck({"pattern": "^(a|aa)+$"}).fault("a" * 200 + "b")

import enum
import itertools
import json
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

import pipelines


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    record(name={"type": "string"}, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(mood={"enum": ["happy", "sad", "así así"]}, sure={"type": "boolean"}),
    {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 2, "maxItems": 4},
    record(city=record(name={"type": "string"}, zip={"type": "string", "pattern": "^[0-9]{5}$"})),
    record(price={"type": "number", "minimum": 0, "maximum": 1000}, day={"type": "string", "format": "date"}),
    {"anyOf": [record(ok={"const": True}), record(error={"type": "string"})]},
    {
        **record(home={"$ref": "#/$defs/point"}),
        "$defs": {"point": record(x={"type": "integer"}, y={"type": "integer"})},
    },
    record(note={"type": ["string", "null"]}, tags={"type": "array", "items": {"enum": ["a", "b"]}}),
    {"type": "array", "prefixItems": [{"type": "string"}, {"type": "integer"}], "items": False, "minItems": 2},
    {"type": "object"},
]


@pytest.mark.parametrize("cases", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_sampled_outputs_validate(smol, cases):
    finished = 0
    for number, schema in enumerate(SCHEMAS):
        prompts = [
            f"Give one short example of this JSON schema, for case {i}: {json.dumps(schema)}" for i in range(cases)
        ]
        for each in smol.generate(prompts, json_schema=schema, temperature=0.8, seed=number, max_new_tokens=200):
            if each.finish_reason == "stop":
                jsonschema.validate(json.loads(each.text), schema)
                finished += 1
            else:
                assert (each.finish_reason, len(each.token_ids)) == ("length", 200)
    assert finished >= 0.9 * cases * len(SCHEMAS)


@pytest.mark.parametrize(
    "schema",
    [{"type": "nonsense"}, {"$ref": "#/missing"}, {"$ref": "#"}, {"enum": []}, ["object"]],
)
def test_a_bad_or_unsupported_schema_is_refused_before_generating(smol, schema):
    with pytest.raises(pipelines.PipelinesError, match="json_schema"):
        smol.stream("Hi", json_schema=schema)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    purrs: bool = True


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Size(enum.Enum):
    small = "small"
    large = "large"


Digit = Annotated[int, pydantic.Field(ge=0, le=8)]


def answers(model, schema, count=12):
    """A random model takes every liberty that a grammar leaves it. A liking for quotes ends its strings."""
    options = {"temperature": 2.0, "max_new_tokens": 400, "logit_bias": {model.tokenize('"')[0]: 6}}
    return [model.generate([5], json_schema=schema, seed=seed, **options).text for seed in range(count)]


@pytest.mark.parametrize(
    "kind",
    [Digit, Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], Path, pydantic.UUID4, bytes, dict[Size, Digit]],
)
def test_pydantics_types_validate_and_no_key_is_invented(model, caplog, kind):
    form = pydantic.create_model("Form", sure=bool, value=kind)
    for text in answers(model, form.model_json_schema()):
        form.model_validate_json(text, extra="forbid")
    assert not caplog.text


def test_a_set_of_listed_values_has_none_twice(model):
    form = pydantic.create_model("Form", value=Annotated[set[Size], pydantic.Field(min_length=1, max_length=2)])
    for text in answers(model, form.model_json_schema()):
        assert len(form.model_validate_json(text).value) == len(json.loads(text)["value"])


def test_an_object_with_a_thousand_optional_properties_runs(smol):
    kinds = ["string", "integer", "boolean", "number"]
    schema = {"type": "object", "properties": {f"field_{i}": {"type": kinds[i % 4]} for i in range(1000)}}
    wanted = 'Repeat this JSON exactly: {"field_997": 5, "field_12": "Zoë", "field_502": true}'
    for options in ({"temperature": 0}, {"temperature": 0.3, "seed": 1}):
        reply = smol.generate(wanted, json_schema=schema, max_new_tokens=300, **options)
        assert json.loads(reply.text)["field_997"] == 5


def having(name, **more):
    return {"type": "object", "properties": {name: {"const": 1}}, "required": [name], **more}


@pytest.mark.parametrize(
    ("schema", "keys"),
    [
        (having("a"), {"a"}),
        ({"allOf": [having("a"), {"$ref": "#/$defs/b"}], "$defs": {"b": having("b")}}, {"a", "b"}),
        ({"allOf": [{"$ref": "#/components/b"}], "components": {"b": having("b")}}, {"b"}),
        (
            {
                "allOf": [having("a"), {"$ref": "#b"}],
                "$defs": {"b": having("b", **{"$anchor": "b"})},
                "maxProperties": 2,
            },
            {"a", "b"},
        ),
        ({"properties": {"a": {}}, "const": {"a": 1, "b": 2}}, {"a", "b"}),
        (having("a", anyOf=[having("b"), having("c")]), {"a", "b", "c"}),
        ({"allOf": [{"$ref": "#/$defs/b"}], "$defs": {"b": having("b")}}, {"b"}),
    ],
)
def test_an_object_is_closed_around_all_its_parts(model, schema, keys):
    found = [json.loads(text) for text in answers(model, schema)]
    for each in found:
        jsonschema.validate(each, schema)
    assert {key for each in found for key in each} == keys


def test_objects_within_a_joined_schema(model):
    closed = {"properties": {"inner": having("a")}, "anyOf": [{"type": "object", "required": ["inner"]}]}
    assert all(json.loads(text) == {"inner": {"a": 1}} for text in answers(model, closed))
    twice = {"type": "array", "minItems": 1, "maxItems": 1, "items": having("a"), "allOf": [{"items": having("b")}]}
    brief = {"logit_bias": {model.tokenize("}")[0]: 50}}
    assert json.loads(model.generate([5], json_schema=twice, **brief).text) == [{"a": 1, "b": 1}]


def test_slow_masks_end_all_of_a_requests_sequences(model, monkeypatch):
    clock = itertools.count(step=0.7)
    monkeypatch.setattr("pipelines.grammar.matcher.time", SimpleNamespace(thread_time=lambda: next(clock)))
    with pytest.raises(pipelines.PipelinesError, match="too complex to follow"):
        model.generate([[5]] * 64, json_schema=having("a"))
    assert next(clock) < 5 * 0.7  # Two masks were made.
    monkeypatch.undo()
    assert json.loads(model.generate([5], json_schema=having("a")).text) == {"a": 1}


@pytest.mark.parametrize("opening", [{"additionalProperties": {"const": 2}}, {"minProperties": 2}])
def test_a_schema_may_open_its_object(model, say, opening):
    text = '{"a": 1, "b": 2}'
    assert say(model, text, json_schema=having("a", **opening)).text == text
    assert json.loads(say(model, text, json_schema=having("a")).text) == {"a": 1}


def chain(length, link):
    definitions = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**definitions, str(length): {"const": 1}}}


@pytest.mark.parametrize("link", [dict, lambda to: {"properties": {"a": to}}, lambda to: {"anyOf": [to, {"const": 2}]}])
def test_no_schema_crashes_the_process(model, link):
    with pytest.raises(pipelines.PipelinesError, match="too complex"):
        model.generate([5], json_schema=chain(3000, link))
    assert json.loads(model.generate([5], json_schema=chain(50, dict)).text) == 1

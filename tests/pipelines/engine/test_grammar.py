import json

import jsonschema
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
    [{"type": "nonsense"}, {"$ref": "#/missing"}, {"type": "array", "uniqueItems": True}, {"enum": []}, ["object"]],
)
def test_a_bad_or_unsupported_schema_is_refused_before_generating(smol, schema):
    with pytest.raises(pipelines.PipelinesError, match="json_schema"):
        smol.stream("Hi", json_schema=schema)

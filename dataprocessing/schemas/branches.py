"""Reads a JSON schema as a list of plain alternatives. Together they allow every value that it does, or more."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from dataprocessing.schemas.patterns import matches

Schema = dict[str, Any]
_TYPE_OF = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_COMPOSING = ("$ref", "allOf", "anyOf", "oneOf")
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")


def type_of(value: object) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPE_OF.get(type(value), "null")


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Schemas with one `type` each, no reference and no union. The root is `standardized`.

    One that lists its values has them under `enum`. A string's patterns are a list, under `patterns`.
    """
    found = []
    for plain in _expand(schema, root):
        for name in _types(plain):
            if "enum" not in plain:
                found.append(plain | {"type": name})
            elif fitting := [each for each in plain["enum"] if _common([type_of(each)], [name]) == [type_of(each)]]:
                found.append({"type": name, "enum": fitting})
    return found


def member_schema(branch: Schema, key: str) -> Any:
    """What an object's value under this key must fit."""
    listed = branch.get("properties", {})
    schemas = [listed[key]] if key in listed else []
    schemas += [schema for pattern, schema in branch.get("patternProperties", {}).items() if matches(pattern, key)]
    return _all_of(schemas) if schemas else branch.get("additionalProperties", True)


def item_schema(branch: Schema, index: int) -> Any:
    prefix = branch.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else branch.get("items", True)


def target_of(pointer: str, root: Schema) -> Any:
    found: Any = root
    with contextlib.suppress(LookupError, TypeError, ValueError):
        if pointer[:2] in ("#", "#/"):
            for step in unquote(pointer).split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
            return found
    raise ValueError(f"the reference {pointer} leads to no part of the schema")


def _types(plain: Schema) -> list[str]:
    types = plain.get("type", _ALL_TYPES)
    names = [types] if isinstance(types, str) else list(types)
    if unknown := [name for name in names if name not in (*_ALL_TYPES, "integer")]:
        raise ValueError(f"{unknown[0]!r} is not a type")
    return names


def _common(one: list[str], other: list[str]) -> list[str]:
    """Every integer is a number."""
    shared = [name for name in one if name in other]
    mixed = ("integer" in one and "number" in other) or ("number" in one and "integer" in other)
    return [*shared, "integer"] if mixed and "integer" not in shared else shared


def _expand(schema: Any, root: Schema) -> list[Schema]:
    if isinstance(schema, bool):
        return [{}] if schema else []
    if not isinstance(schema, dict):
        raise ValueError(f"{schema!r:.40} is not a schema")
    if schema.get("not") in ({}, True):  # zod's word for a value that is left out
        return []
    factors = [[_normalized(schema)]]
    if "$ref" in schema:
        factors.append(_expand(target_of(schema["$ref"], root), root))
    for part in schema.get("allOf", ()):
        factors.append(_expand(part, root))
    for union in ("anyOf", "oneOf"):
        if union in schema:
            factors.append(_variants(schema, [plain for part in schema[union] for plain in _expand(part, root)]))
    if len(factors) == 1:
        return factors[0]
    return [_merge(parts) for parts in itertools.product(*factors)]


def _normalized(schema: Schema) -> Schema:
    """Its own keywords, in the spelling of the latest draft."""
    plain = {key: value for key, value in schema.items() if key not in _COMPOSING}
    if "const" in plain:
        plain["enum"] = [plain.pop("const")]
    plain["patterns"] = [plain.pop("pattern")] if "pattern" in plain else []
    if isinstance(plain.get("items"), list):
        plain["prefixItems"], plain["items"] = plain["items"], plain.get("additionalItems", True)
    return plain


def _variants(parent: Schema, variants: list[Schema]) -> list[Schema]:
    match parent:
        case {"discriminator": {"propertyName": str(tag)}}:
            # A tag with a default is optional in the schema, but its reader cannot tell the variants apart without it.
            return [
                _merge((each, {"required": [tag]})) if tag in each.get("properties", ()) else each for each in variants
            ]
        case {"anyOf": _} if parent.keys() & {"properties", "required"}:
            # These are conditions on one object, which may meet several and have the keys of them all.
            keys = {key: True for each in variants for key in each.get("properties", ())}
            return [_merge((each, {"properties": keys})) for each in variants]
    return variants


def _all_of(schemas: Iterable[Any]) -> Any:
    parts: list[Any] = []
    for schema in schemas:
        is_join = isinstance(schema, dict) and schema.keys() == {"allOf"}
        parts += [part for part in (schema["allOf"] if is_join else [schema]) if part is not True and part not in parts]
    return {"allOf": parts} if len(parts) > 1 else next(iter(parts), True)


def _merge(parts: tuple[Schema, ...]) -> Schema:
    merged: Schema = {}
    for key in dict.fromkeys(key for part in parts for key in part):
        merged[key] = _joined(key, [part[key] for part in parts if key in part], parts)
    return merged


def _joined(key: str, values: list[Any], parts: tuple[Schema, ...]) -> Any:
    """One keyword of several schemas. Where they cannot be joined, the first counts."""
    match key:
        case "type":
            types = _types({key: values[0]})
            for other in values[1:]:
                types = _common(types, _types({key: other}))
            return types
        case "enum":
            return [value for value in values[0] if all(value in other for other in values[1:])]
        case "required" | "patterns":
            return list(dict.fromkeys(itertools.chain(*values)))
        case "properties":
            names = dict.fromkeys(itertools.chain(*values))
            return {name: _all_of(member_schema(part, name) for part in parts) for name in names}
        case "patternProperties":
            patterns = dict.fromkeys(itertools.chain(*values))
            return {pattern: _all_of(each.get(pattern, True) for each in values) for pattern in patterns}
        case "prefixItems":
            return [_all_of(item_schema(part, index) for part in parts) for index in range(max(map(len, values)))]
        case "items" | "additionalProperties" | "propertyNames":
            return _all_of(values)
    if key in _LOWER_BOUNDS:
        return max(values)
    return min(values) if key in _UPPER_BOUNDS else values[0]

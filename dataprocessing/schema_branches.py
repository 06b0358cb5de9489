"""Reads a JSON schema as a list of plain alternatives, for tool formats that are not JSON."""

import itertools
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
_TYPE_OF = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_COMPOSING = ("$ref", "allOf", "anyOf", "oneOf")


def pointer(node: Schema) -> str | None:
    """What follows the # of a reference within the schema."""
    reference = node.get("$ref")
    return reference[1:] if isinstance(reference, str) and reference[:2] in ("#", "#/") else None


def target(node: Schema, root: Schema) -> Schema | None:
    if (path := pointer(node)) is None:
        return None
    found: Any = root
    for step in unquote(path).split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else None


def type_of(value: object) -> str:
    return _TYPE_OF.get(type(value), "null")


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Schemas with one `type` each, no reference and no union. One that lists its values has them under `enum`."""
    found = []
    for plain in _expand(schema, root):
        types = _types(plain)
        values = [plain["const"]] if "const" in plain else plain.get("enum")
        for name in types:
            if values is None:
                found.append(plain | {"type": name})
            elif fitting := [value for value in values if _common([type_of(value)], [name]) == [type_of(value)]]:
                found.append({"type": name, "enum": fitting})
    return found


def _types(plain: Schema) -> list[str]:
    types = plain.get("type", _ALL_TYPES)
    return [types] if isinstance(types, str) else list(types)


def _common(one: list[str], other: list[str]) -> list[str]:
    """Every integer is a number."""
    shared = [name for name in one if name in other]
    mixed = ("integer" in one and "number" in other) or ("number" in one and "integer" in other)
    return [*shared, "integer"] if mixed and "integer" not in shared else shared


def _expand(schema: Any, root: Schema) -> list[Schema]:
    if not isinstance(schema, dict):
        return [{}] if schema else []
    factors = [[{key: value for key, value in schema.items() if key not in _COMPOSING}]]
    if "$ref" in schema:
        if (referred := target(schema, root)) is None:
            raise ValueError(f"the reference {schema['$ref']} is not a JSON pointer into the schema")
        factors.append(_expand(referred, root))
    factors += [_expand(part, root) for part in schema.get("allOf", ())]
    for union in ("anyOf", "oneOf"):
        if union in schema:
            factors.append([plain for part in schema[union] for plain in _expand(part, root)])
    return [_merge(parts) for parts in itertools.product(*factors)]


def _merge(parts: tuple[Schema, ...]) -> Schema:
    """Where parts disagree on a keyword that cannot be joined, the first counts, and `allOf` is left as a mark."""
    merged: Schema = {}
    for key, value in (item for part in parts for item in part.items()):
        if merged.setdefault(key, value) == value or key in ("title", "description", "default"):
            continue
        if key == "type":
            merged[key] = _common(_types(merged), _types({key: value}))
        elif key == "required":
            merged[key] = [*merged[key], *value]
        elif key == "properties":
            both = {name: {"allOf": [merged[key][name], value[name]]} for name in value if name in merged[key]}
            merged[key] = merged[key] | value | both
        else:
            merged["allOf"] = [{key: value}]
    return merged

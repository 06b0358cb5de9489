"""Rewrites a schema from any draft or generator into one form, which both its grammar and its check then read."""

import contextlib
from typing import Any
from urllib.parse import quote, urljoin

from dataprocessing.schemas.branches import Schema, target_of

_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")
_TIME_FORMATS = ("time", "date-time", "duration")
_UNREACHABLE = 2**31


def standardized(schema: Schema) -> Schema:
    """A copy without `$schema` and `$id`, in which each reference is a pointer from the root."""
    places = {"": "#"}  # The pointer of each id and anchor
    referring: list[tuple[Schema, str]] = []  # Each with its base URI

    def copy(node: Any, pointer: str, base: str) -> Any:
        if isinstance(node, list):
            return [copy(each, f"{pointer}/{index}", base) for index, each in enumerate(node)]
        if not isinstance(node, dict):
            return node
        if isinstance(name := node.get("$id"), str):
            base, _, anchor = _joined(base, name).partition("#")
            places.setdefault(f"{base}#{anchor}" if anchor else base, pointer)
        if "$anchor" in node:
            places[f"{base}#{node['$anchor']}"] = pointer
        made = _as_meant(node)
        for key, value in made.items():
            within = _within(pointer, key)
            if key in _BY_NAME and isinstance(value, dict):
                made[key] = {name: copy(each, _within(within, name), base) for name, each in value.items()}
            elif key not in _DATA:
                made[key] = copy(value, within, base)
        if isinstance(made.get("$ref"), str):
            referring.append((made, base))
        return made

    root: Schema = copy(schema, "#", "")
    for node, base in referring:
        document, _, fragment = _joined(base, node["$ref"]).partition("#")
        # One that leads nowhere stays as it is. Generators often mean it to start from the root.
        with contextlib.suppress(KeyError, ValueError):
            pointer = places[document] + fragment if fragment[:1] in ("", "/") else places[f"{document}#{fragment}"]
            target_of(pointer, root)
            node["$ref"] = pointer
    return root


def _joined(base: str, reference: str) -> str:
    return base + reference if reference.startswith("#") else urljoin(base, reference)


def _within(pointer: str, key: object) -> str:
    return f"{pointer}/{quote(str(key).replace('~', '~0').replace('/', '~1'), errors='replace')}"


def _as_meant(schema: Schema) -> Schema:
    """One schema's own keywords, as their writer means them."""
    # Where a schema names its draft, jsonschema would go back to its own keywords, which have no limit of time.
    made = {key: value for key, value in schema.items() if key not in ("$schema", "$id")}
    if made.get("nullable") is True and isinstance(kind := made.get("type"), str):  # OpenAPI 3.0
        made["type"] = [kind, "null"]
    if "pattern" in made and made.get("format") in _TIME_FORMATS:  # zod's may allow a time without a zone.
        del made["format"]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        is_switch = isinstance(made.get(exclusive), bool)  # Draft 4
        if is_switch and made.pop(exclusive) and bound in made:
            made[exclusive] = made.pop(bound)
    for key in ("maxLength", "maxItems", "maxProperties"):
        if isinstance(made.get(key), int | float) and made[key] >= _UNREACHABLE:
            del made[key]
    return made

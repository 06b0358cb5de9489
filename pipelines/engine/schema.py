"""Rewrites a JSON schema as its author meant it, and as llguidance can enforce it.

Each rewrite keeps or narrows what the schema allows, so the output is valid under the original.
"""

import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any

from dataprocessing.schema_branches import Schema, pointer, target

_DEFINITIONS = ("$defs", "definitions")
_MAPS = ("properties", "patternProperties", *_DEFINITIONS)
_SINGLES = ("items", "additionalProperties", "additionalItems")
_BRANCHES = ("allOf", "anyOf", "oneOf")
_OPENERS = ("additionalProperties", "patternProperties", "unevaluatedProperties")
_NAMING_KEYS = ("const", "enum", "if", "dependentRequired", "dependentSchemas", "dependencies")
"""These may call for keys that `properties` lacks."""
_OF_CONTENTS = ("properties", "required", "minProperties", "items", "prefixItems", *_OPENERS, *_NAMING_KEYS)
_OPEN_COPY = "as-written"
"""Under `$defs`, a copy of the schema in which no object is closed."""
_ANY_TEXT = ("path", "file-path", "directory-path", "binary", "password")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_PATTERNS = {f"uuid{version}": _UUID % version for version in range(1, 9)}
_PATTERNS["base64"] = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"


def rewrite(schema: Schema) -> Schema:
    """Takes over a tree that `json.loads` made."""
    for node in all_nodes(schema):
        _replace_format(node)
        _list_keys(node, schema)
        _require_tag(node, schema)
    as_written = copy.deepcopy(schema)
    joins = [_close(tree, as_written) for tree in _trees(schema)]
    if not any(joins):
        return schema
    nodes = all_nodes(as_written)
    by_name = any("$ref" in node and pointer(node) is None for node in nodes)
    if by_name or not isinstance(schema.setdefault("$defs", {}), dict):
        return as_written  # A reference by name cannot be turned to the open copy.
    for node in nodes:
        _refer_to_open_copy(node)
        for key in ("$id", "$schema", "$anchor"):  # Each name must stay that of one schema.
            node.pop(key, None)
    schema["$defs"][_OPEN_COPY] = as_written
    return schema


def _listed(node: Schema, key: str) -> list[Any]:
    return node[key] if isinstance(node.get(key), list) else []


def _properties(node: Schema) -> Schema:
    return node["properties"] if isinstance(node.get("properties"), dict) else {}


def _children(node: Schema) -> list[Schema]:
    found = [node.get(key) for key in _SINGLES]
    found += [child for key in (*_BRANCHES, "prefixItems", "items") for child in _listed(node, key)]
    found += [child for key in _MAPS if isinstance(node.get(key), dict) for child in node[key].values()]
    return [child for child in found if isinstance(child, dict)]


def _nodes(node: Schema) -> Iterator[Schema]:
    yield node
    for child in _children(node):
        yield from _nodes(child)


def _trees(schema: Schema) -> list[Schema]:
    """The schema, and what it refers to in places of no standard meaning, such as OpenAPI's `components`."""
    trees, seen = [schema], set(map(id, _nodes(schema)))
    for tree in trees:
        for node in _nodes(tree):
            if (referred := target(node, schema)) is not None and id(referred) not in seen:
                trees.append(referred)
                seen.update(map(id, _nodes(referred)))
    return trees


def all_nodes(schema: Schema) -> list[Schema]:
    return [node for tree in _trees(schema) for node in _nodes(tree)]


def _parts(node: Schema, root: Schema) -> list[Schema]:
    """The node, and every schema that describes the same value through a branch or a reference."""
    parts, seen = [node], {id(node)}
    for part in parts:
        for other in (target(part, root), *(branch for key in _BRANCHES for branch in _listed(part, key))):
            if isinstance(other, dict) and id(other) not in seen:
                seen.add(id(other))
                parts.append(other)
    return parts


def _replace_format(node: Schema) -> None:
    """pydantic's own formats."""
    name = node.get("format")
    if name in _ANY_TEXT:
        del node["format"]
    elif isinstance(name, str) and name in _PATTERNS and "pattern" not in node:
        node["pattern"] = _PATTERNS[node.pop("format")]


def _list_keys(node: Schema, root: Schema) -> None:
    """A dictionary whose keys are an enum is an object with those optional properties."""
    names = node.get("propertyNames")
    if not isinstance(names, dict) or node.keys() & {"properties", "patternProperties"}:
        return
    names = target(names, root) or names
    keys = [names["const"]] if "const" in names else _listed(names, "enum")
    only_lists = names.keys() <= {"enum", "const", "type", "title", "description"}
    if keys and only_lists and all(type(key) in (str, int) for key in keys):
        value = node.get("additionalProperties", True)
        node["properties"] = {str(key): copy.deepcopy(value) for key in keys}
        node["additionalProperties"] = False
        del node["propertyNames"]


def _require_tag(node: Schema, root: Schema) -> None:
    """A tag with a default is optional in the schema, but its reader cannot tell the variants apart without it."""
    discriminator = node.get("discriminator")
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    if not isinstance(tag, str):
        return
    del node["discriminator"]
    for variant in _parts(node, root):
        if tag in _properties(variant) and tag not in _listed(variant, "required"):
            variant["required"] = [*_listed(variant, "required"), tag]
    # Variants with tags of their own cannot overlap, so nothing is lost, and llguidance has nothing to warn of.
    tags = [
        _properties(target(each, root) or each).get(tag) for each in _listed(node, "oneOf") if isinstance(each, dict)
    ]
    values = {repr(each["const"]) for each in tags if isinstance(each, dict) and "const" in each}
    if "anyOf" not in node and len(values) == len(_listed(node, "oneOf")) > 0:
        node["anyOf"] = node.pop("oneOf")


def _close(node: Schema, as_written: Schema) -> bool:
    """Forbids further keys in objects with `properties`. Returns whether the copy that is left open is needed.

    Where several schemas describe one value, closing each would forbid the others' keys. They stay open, and
    the object is closed once, around the keys of them all.
    """
    own = not node.keys().isdisjoint(_OF_CONTENTS)
    joined = own + len(_listed(node, "allOf")) + len(node.keys() & {"$ref", "anyOf", "oneOf"}) > 1
    parts = _parts(node, as_written) if joined else [node]
    described = Counter(name for part in parts for name in _properties(part))
    required = [name for part in parts for name in _listed(part, "required") if isinstance(name, str)]
    keys = dict.fromkeys([*described, *required], True)
    closable = not any(_wants_other_keys(part, len(keys)) for part in parts)
    if joined:
        _close_below_join(node, as_written, {name for name, count in described.items() if count == 1 and closable})
    else:
        joins = [_close(child, as_written) for child in _children(node)]
        joined = any(joins)
    has_properties = any(isinstance(part.get("properties"), dict) for part in parts)
    if has_properties and closable and "additionalProperties" not in node:
        node["properties"] = keys | _properties(node)
        node["additionalProperties"] = False
    return joined


def _wants_other_keys(part: Schema, known: int) -> bool:
    opened = any(part.get(key, False) is not False for key in _OPENERS)
    too_few = isinstance(part.get("minProperties"), int) and part["minProperties"] > known
    return opened or too_few or not part.keys().isdisjoint(_NAMING_KEYS)


def _close_below_join(part: Schema, as_written: Schema, sole: set[str]) -> None:
    """Closes the properties that only one of the joined schemas describes, and definitions. The rest stays open."""
    _refer_to_open_copy(part)
    alone = [child for name, child in _properties(part).items() if name in sole]
    alone += [child for key in _DEFINITIONS if isinstance(part.get(key), dict) for child in part[key].values()]
    branches = [branch for key in _BRANCHES for branch in _listed(part, key)]
    alone_ids, branch_ids = set(map(id, alone)), set(map(id, branches))
    for child in _children(part):
        if id(child) in alone_ids:
            _close(child, as_written)
        elif id(child) in branch_ids:
            _close_below_join(child, as_written, sole)
        else:
            for node in _nodes(child):
                _refer_to_open_copy(node)


def _refer_to_open_copy(node: Schema) -> None:
    path = pointer(node)
    if path is not None and not path.startswith(f"/$defs/{_OPEN_COPY}"):
        node["$ref"] = f"#/$defs/{_OPEN_COPY}{path}"

"""Checks a value against a stranger's JSON schema, within a limit of time and without downloading anything."""

import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from dataprocessing.schemas.branches import Schema
from dataprocessing.schemas.dialects import standardized
from dataprocessing.schemas.patterns import FORMATS, matches

_SECONDS = 1.0
Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Schema], Errors]
_USUAL: dict[str, Keyword] = Draft202012Validator.VALIDATORS


def _keys(value: Any) -> list[str]:
    return list(value) if isinstance(value, dict) else []


def _pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Errors:
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError("")


def _format(validator: Any, name: str, value: Any, schema: Schema) -> Errors:
    return _pattern(validator, FORMATS.get(name, ""), value, schema)


def _pattern_properties(validator: Any, schemas: Schema, value: Any, schema: Schema) -> Errors:
    for key in _keys(value):
        for pattern in (pattern for pattern in schemas if matches(pattern, key)):
            yield from validator.descend(value[key], schemas[pattern], path=key)


def _additional_properties(validator: Any, others: Any, value: Any, schema: Schema) -> Errors:
    for key in _keys(value):
        is_matched = any(matches(pattern, key) for pattern in schema.get("patternProperties", ()))
        if not is_matched and key not in schema.get("properties", ()):
            yield from validator.descend(value[key], others, path=key)


def _property_names(validator: Any, names: Any, value: Any, schema: Schema) -> Errors:
    """pydantic lists a dictionary's whole-number keys as numbers."""
    fits = validator.evolve(schema=names).is_valid
    for key in _keys(value):
        if not fits(key) and not (key.removeprefix("-").isdecimal() and fits(int(key)) and not fits(None)):
            yield ValidationError("")


def _multiple_of(validator: Any, step: float, value: Any, schema: Schema) -> Errors:
    """In decimals, where 0.3 is a multiple of 0.1."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("")


def _items(validator: Any, items: Any, value: Any, schema: Schema) -> Errors:
    """Up to draft 7, a list of them was what `prefixItems` is now."""
    if isinstance(items, list):
        schema = {"prefixItems": items, "items": schema.get("additionalItems", True)}
        yield from _USUAL["prefixItems"](validator, items, value, schema)
    yield from _USUAL["items"](validator, schema["items"], value, schema)


_KEYWORDS: dict[str, Keyword] = _USUAL | {
    "pattern": _pattern,
    "format": _format,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "propertyNames": _property_names,
    "multipleOf": _multiple_of,
    "items": _items,
    "dependencies": Draft7Validator.VALIDATORS["dependencies"],
}


class SchemaCheck:
    """For one thread at a time. Takes a schema of any draft."""

    def __init__(self, schema: Schema) -> None:
        as_text = repr(schema)
        if "'unevaluatedProperties'" in as_text and "'patternProperties'" in as_text:
            raise ValueError("unevaluatedProperties cannot be checked beside patternProperties")
        timed = {name: self._timed(keyword) for name, keyword in _KEYWORDS.items()}
        self._validator = validators.extend(Draft202012Validator, timed)(standardized(schema), registry=Registry())
        self._deadline = 0.0

    def fault(self, value: Any, part: Any = None) -> str | None:
        """Why the value does not fit the schema, or this part of its standardized form.

        The answer ends a sentence about the value.
        """
        self._deadline = time.thread_time() + _SECONDS
        validator = self._validator if part is None else self._validator.evolve(schema=part)
        try:
            error = best_match(validator.iter_errors(value))
        except TimeoutError:
            return "takes too long to check against its schema"
        except Exception:  # A keyword's value is of the wrong kind, and the library may raise anything.
            return "cannot be checked, because its schema is not valid"
        return error and f"breaks its schema: {error.validator or 'false'} does not hold at {error.json_path}"

    def _timed(self, keyword: Keyword) -> Keyword:
        def check(*arguments: Any) -> Errors:
            if time.thread_time() > self._deadline:
                raise TimeoutError
            return keyword(*arguments)

        return check

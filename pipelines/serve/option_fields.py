"""Makes the fields of a request from declared options, and reads them back."""

import math
from typing import Any, Literal

from pydantic import BaseModel, Field, create_model

from pipelines.declarations import (
    ByToken,
    Choice,
    Json,
    JsonObject,
    Kind,
    Number,
    Options,
    Switch,
    Text,
    Texts,
    Variables,
    Whole,
)


def with_options(base: type[BaseModel], options: type[Options], route: str) -> Any:
    """A subclass with a field for each option that the route offers. A field that the base has already stays."""
    fields: dict[str, Any] = {}
    for name, option in options.declared():
        field = option.field or name
        if option.offered_by(route) and field not in base.model_fields:
            described = Field(option.default, description=option.help, **_bounds(option.kind))
            fields[field] = (_annotation(option.kind) | None, described)
    return create_model(base.__name__, __base__=base, **fields)


def given_options(options: type[Options], route: str, body: BaseModel) -> dict[str, Any]:
    """A request's values, under the options' own names. One that it leaves unset is None."""
    fields = {name: option.field or name for name, option in options.declared() if option.offered_by(route)}
    return {name: getattr(body, field) if field in body.model_fields_set else None for name, field in fields.items()}


def _annotation(kind: Kind) -> Any:
    match kind:
        case Switch():
            return bool
        case Whole():
            return int
        case Number():
            return float
        case Text():
            return str
        case Texts():
            return str | list[str]
        case Choice():
            words: Any = Literal[tuple(value for value in kind.values if isinstance(value, str))]
            return bool | words if True in kind.values else words
        case Json():
            return Any
        case ByToken() | JsonObject() | Variables():
            return dict[str, Any]
    raise TypeError(f"a request cannot give an option of the kind {type(kind).__name__}")


def _bounds(kind: Kind) -> dict[str, Any]:
    bounds = {"ge": kind.low, "le": kind.high} if isinstance(kind, Number) else {}
    return {name: bound for name, bound in bounds.items() if math.isfinite(bound)}

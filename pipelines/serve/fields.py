"""What the schemas of all protocols are made of, and the rule for fields that the server does not act on.

A field that we know would change the result is refused, unless its value asks for nothing. Any other is ignored, named
in a header, and logged once.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from pipelines.declarations import Options
from pipelines.options import CACHE_SALT_HELP
from pipelines.serve.http.errors import ApiError
from pipelines.serve.settings import MAX_ITEMS, MAX_MESSAGES, MAX_STOP_LENGTH

Ids = Annotated[list[int], Field(min_length=1, fail_fast=True)]
_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)]
Inputs = str | Items[str] | Ids | Items[Ids]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Length = Annotated[int, Field(ge=-1, description="The most tokens to generate; -1 for as many as fit.")]
WITHOUT_EFFECT: Any = Field(None, description="Accepted; it has no bearing on the result.")
ONLY_IN_CHAT = "use /v1/chat/completions"
NOTHING_STORED = "this server stores nothing, so send the whole conversation"
TEXT_ONLY = "only text is supported"
_CITING = ("citations", {"enabled": True})
_HOLDING_PARTS = ("content", "output", "summary", "tool_calls")


@dataclass(frozen=True)
class Unsupported:
    remedy: str
    idle: tuple[Any, ...]
    """The values that ask for nothing."""


def refuse(
    names: str, remedy: str = "leave it out", *, idle: tuple[Any, ...] = (False, "", [], {})
) -> dict[str, Unsupported]:
    """By default a zero asks for nothing, since it equals False."""
    return dict.fromkeys(names.split(), Unsupported(remedy, idle))


class Strict(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)
    unsupported: ClassVar[dict[str, Unsupported]] = {}

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class ForModel(Strict):
    model: str | None = Field(None, description="A served name. By default, the last model that fits the route.")
    user: str | None = Field(None, description="Different users share no cached prefix.")
    safety_identifier: str | None = Field(None, description="Has the same effect as user.")
    cache_salt: str | None = Field(None, description=CACHE_SALT_HELP)


def with_options(base: type[BaseModel], options: type[Options], route: str) -> Any:
    """A subclass with a field for each option that the route accepts. A field that the base has already stays."""
    fields: dict[str, Any] = {}
    for name, option in options.declared():
        field = option.field or name
        if option.accepted_by(route) and field not in base.model_fields:
            bounds = {"ge": option.kind.low, "le": option.kind.high}
            finite: dict[str, Any] = {key: bound for key, bound in bounds.items() if math.isfinite(bound)}
            described = Field(option.default, description=option.help, **finite)
            fields[field] = (option.kind.annotation | None, described)
    return create_model(base.__name__, __base__=base, **fields)


def given_options(options: type[Options], route: str, body: BaseModel) -> dict[str, Any]:
    """A request's values, under the options' own names. One that it leaves unset is None."""
    fields = {name: option.field or name for name, option in options.declared() if option.accepted_by(route)}
    return {name: getattr(body, field) if field in body.model_fields_set else None for name, field in fields.items()}


def ignored_fields(body: Strict, path: str = "") -> Iterator[str]:
    """One within another is named by its path, such as `messages.id`."""
    unsupported = type(body).unsupported
    declared = type(body).model_fields
    for name, value in body:
        if value is None:
            continue
        if name in unsupported:
            if value not in unsupported[name].idle:
                raise ApiError(400, f"{path}{name} is not supported; {unsupported[name].remedy}", param=path + name)
        elif name not in declared or (name == "store" and value) or (name, value) == _CITING:
            yield path + name
        elif isinstance(value, Strict):
            yield from ignored_fields(value, f"{path}{name}.")
        elif name in ("messages", "content", "documents", "input", "system") and isinstance(value, list):
            for item in value:
                if isinstance(item, Strict):
                    yield from ignored_fields(item, f"{path}{name}.")


def as_list(inputs: Any) -> list[Any]:
    return [inputs] if isinstance(inputs, str) or isinstance(inputs[0], int) else list(inputs)


def token_limit(length: int | None) -> int | None:
    return None if length == -1 else length


def within_message_limit(messages: Any) -> Any:
    """Runs before each is made an object."""
    if isinstance(messages, list) and (count := _count_parts(messages)) > MAX_MESSAGES:
        raise ValueError(f"has {count} messages or parts of them, but the limit is {MAX_MESSAGES}")
    return messages


def _count_parts(value: Any) -> int:
    if isinstance(value, list):
        return sum(_count_parts(item) or 1 for item in value)
    return sum(_count_parts(value.get(key)) for key in _HOLDING_PARTS) if isinstance(value, dict) else 0

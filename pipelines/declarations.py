"""How an option is declared. Its check, its flag and its request field all come from that one declaration."""

import dataclasses
import math
import numbers
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pipelines.checks import check_choice, check_kind, check_number, check_switch, checked_path, is_list
from pipelines.errors import OptionError

_SURROGATE = re.compile("[\ud800-\udfff]")


class Kind(ABC):
    """The values that an option takes."""

    @abstractmethod
    def check(self, name: str, value: Any) -> None:
        """The value is not None."""


class Switch(Kind):
    def check(self, name: str, value: Any) -> None:
        check_switch(name, value)


@dataclass(frozen=True)
class Number(Kind):
    low: float = -math.inf
    high: float = math.inf

    def check(self, name: str, value: Any) -> None:
        check_number(name, value, self.low, self.high)


class Whole(Number):
    def check(self, name: str, value: Any) -> None:
        check_number(name, value, self.low, self.high, whole=True)


@dataclass(frozen=True)
class Choice(Kind):
    values: Sequence[Any]

    def check(self, name: str, value: Any) -> None:
        check_choice(name, value, self.values)


@dataclass(frozen=True)
class Text(Kind):
    metavar: str | None = None

    def check(self, name: str, value: Any) -> None:
        check_kind(name, value, str, "text")


class Name(Text):
    """A word, a hub id or a path."""

    def check(self, name: str, value: Any) -> None:
        checked_path(name, value)


class Texts(Kind):
    """One text or several."""

    def check(self, name: str, value: Any) -> None:
        texts = [value] if isinstance(value, str) else value
        if not isinstance(texts, Sequence) or not all(isinstance(text, str) and text for text in texts):
            raise OptionError(name, "must be text that is not empty")
        if any(_SURROGATE.search(text) for text in texts):
            raise OptionError(name, "is not valid Unicode: it holds a lone surrogate")


class Folder(Kind):
    def check(self, name: str, value: Any) -> None:
        checked_path(name, value)


class File(Folder):
    pass


class Files(Kind):
    """One file or several, which may lie in a hub repository."""

    def check(self, name: str, value: Any) -> None:
        for path in value if is_list(value) else [value]:
            checked_path(name, path)


class JsonObject(Kind):
    """A flag names a file that holds it."""

    def check(self, name: str, value: Any) -> None:
        check_kind(name, value, Mapping, "a JSON object")


class Variables(Kind):
    """A flag gives one of them, as KEY=VALUE."""

    def check(self, name: str, value: Any) -> None:
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise OptionError(name, "must be a dict whose keys are text")


class NamedPaths(Variables):
    """A flag gives one of them, as NAME=PATH."""

    def check(self, name: str, value: Any) -> None:
        super().check(name, value)
        for path in value.values():
            checked_path(name, path)


@dataclass(frozen=True)
class Json(Kind):
    """A structure that its reader checks."""

    types: Any
    description: str

    def check(self, name: str, value: Any) -> None:
        check_kind(name, value, self.types, self.description)


@dataclass(frozen=True)
class ByToken(Kind):
    """A number for each of some token ids."""

    each: Number

    def check(self, name: str, value: Any) -> None:
        if isinstance(value, list | tuple) and not value:
            return
        check_kind(name, value, Mapping, "a dict from token ids to numbers")
        for number in value.values():
            check_kind(name, number, numbers.Real, "made of numbers", optional=False)
            self.each.check(name, number)


@dataclass(frozen=True)
class Option:
    kind: Kind
    help: str
    default: Any = None
    only: Collection[str] | None = None
    """The commands and routes that offer it; None for all that take options of its class. Python offers every one."""
    flags: str | None = None
    """Its flags, if they are not just its name."""
    field: str | None = None
    """Its name in a request, if that differs."""
    in_checkpoint: bool = False
    """A model's generation config may set it."""
    in_bundle: bool = False
    """It decides what a bundle holds; other options of loading are chosen each time that a bundle is run."""
    secret: bool = False

    def offered_by(self, place: str | None) -> bool:
        return self.only is None or place in self.only


def option(kind: Kind, help: str, **settings: Any) -> Any:
    """A field of an `Options` dataclass. The settings are those of `Option`."""
    declared = Option(kind, help, **settings)
    return dataclasses.field(default=declared.default, repr=not declared.secret, metadata={"option": declared})


@dataclass(frozen=True)
class Options:
    """A subclass checks in its own `__post_init__` only what involves several options, or is peculiar to one."""

    def __post_init__(self) -> None:
        for name, declared in self.declared():
            if (value := getattr(self, name)) is not None:
                declared.kind.check(name, value)

    def chosen(self) -> dict[str, Any]:
        """Those that are not at their defaults, in the order of their names."""
        defaults = {name: declared.default for name, declared in self.declared()}
        return {name: value for name, value in sorted(vars(self).items()) if value != defaults[name]}

    @classmethod
    def declared(cls) -> Iterator[tuple[str, Option]]:
        return ((field.name, field.metadata["option"]) for field in dataclasses.fields(cls))

    @classmethod
    def check(cls, name: str, value: Any) -> None:
        """For a method that takes one of these options alone."""
        if value is not None:
            dict(cls.declared())[name].kind.check(name, value)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """None counts as not given."""
        known = [name for name, _ in cls.declared()]
        for name in keywords:
            if name not in known:
                raise OptionError(name, f"is not an option; these are: {', '.join(known)}")
        return cls(**{name: value for name, value in keywords.items() if value is not None})

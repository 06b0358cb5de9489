"""How an option is declared. Its check, its flag and its request field all come from that one declaration.

pydantic would check them too, but importing it would slow every command's start.
"""

import dataclasses
import functools
import math
import numbers
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from pipelines.checks import as_bytes, as_tuple, check_choice, check_kind, check_number, check_switch, checked_path
from pipelines.errors import OptionError

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Kind:
    """The values that an option takes."""

    name: str
    """`cli/flags.py` has a form of flag for each."""
    check: Callable[[str, Any], object]
    """Takes the option's name, and a value that is not None."""
    annotation: Any = None
    """Of its field in a request, if a request can give it."""
    low: float = -math.inf
    high: float = math.inf
    choices: Sequence[Any] = ()


def whole(low: float = -math.inf, high: float = math.inf) -> Kind:
    return Kind("whole", functools.partial(check_number, low=low, high=high, whole=True), int, low, high)


def number(low: float = -math.inf, high: float = math.inf) -> Kind:
    return Kind("number", functools.partial(check_number, low=low, high=high), float, low, high)


def one_of(*choices: Any) -> Kind:
    words: Any = Literal[tuple(each for each in choices if isinstance(each, str))]
    annotation = bool | words if True in choices else words
    return Kind("choice", functools.partial(check_choice, choices=choices), annotation, choices=choices)


def structure(types: Any, described: str) -> Kind:
    """JSON that its reader checks."""
    return Kind("json", functools.partial(check_kind, kind=types, described=described), Any)


def _check_texts(name: str, value: Any) -> None:
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) and text for text in texts):
        raise OptionError(name, "must be text that is not empty")
    if any(_SURROGATE.search(text) for text in texts):
        raise OptionError(name, "is not valid Unicode: it holds a lone surrogate")


def _check_paths(name: str, value: Any) -> None:
    for path in as_tuple(value):
        checked_path(name, path)


def _check_variables(name: str, value: Any) -> None:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise OptionError(name, "must be a dict whose keys are text")


def _check_named_paths(name: str, value: Any) -> None:
    _check_variables(name, value)
    _check_paths(name, list(value.values()))


def _check_biases(name: str, value: Any) -> None:
    if isinstance(value, list | tuple) and not value:
        return
    check_kind(name, value, Mapping, "a dict from token ids to numbers")
    for bias in value.values():
        check_kind(name, bias, numbers.Real, "made of numbers", optional=False)
        check_number(name, bias, -100, 100)


SWITCH = Kind("switch", check_switch, bool)
TEXT = Kind("text", functools.partial(check_kind, kind=str, described="text"), str)
TEXTS = Kind("texts", _check_texts, str | list[str])
SIZE = Kind("size", as_bytes)
NAME_OR_PATH = Kind("text", checked_path)
FOLDER_PATH = Kind("folder", checked_path)
FILE_PATH = Kind("file", checked_path)
FILE_PATHS = Kind("files", _check_paths)
NAMED_PATHS = Kind("named paths", _check_named_paths)
VARIABLES = Kind("variables", _check_variables, dict[str, Any])
JSON_OBJECT = Kind("json file", functools.partial(check_kind, kind=Mapping, described="a JSON object"), dict[str, Any])
BIASES = Kind("json", _check_biases, dict[str, Any])


@dataclass(frozen=True)
class Option:
    kind: Kind
    help: str
    default: Any = None
    only: Collection[str] | None = None
    """The commands and routes that accept it; None for all that take options of its class. Python takes any."""
    flags: str | None = None
    """Its flags, if they are not just its name."""
    metavar: str | None = None
    field: str | None = None
    """Its name in a request, if that differs."""
    in_checkpoint: bool = False
    """A model's generation config may set it."""
    in_bundle: bool = False
    """It decides what a bundle holds; other options of loading are chosen each time that a bundle is run."""
    secret: bool = False

    def accepted_by(self, place: str | None) -> bool:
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

"""One item of an input file, and the choice of the column that holds its text."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import regex

from dataprocessing.errors import InputError

USUAL_COLUMNS = ("prompt", "text")
_COLUMN_NAME = regex.compile(r"(?!.*([\p{Han}\p{Hiragana}]{5}|\p{Thai}{16}))([^\W\d][\w.-]*( [\w.-]+)?)?")
"""A word or two. In a script without spaces, a long run is a sentence."""


@dataclass(frozen=True)
class Row:
    text: str = ""
    id: object = None
    place: str | None = None
    """Its file and line."""
    problem: str | None = None
    """Why it has no text. The other rows go on."""
    follows_blank: bool = False
    """A blank row, which was skipped, stands before it."""
    cells: Mapping[Any, str] = field(default_factory=dict)
    """All that it holds, by the keys of its file's `columns`."""
    messages: list[dict[str, Any]] | None = None
    """A conversation, in place of the text."""


def as_cell(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _plain(name: str) -> str:
    return name.strip().casefold()


def is_column_name(cell: str) -> bool:
    """Whether it is empty, or as short and plain as a header's cells are."""
    return bool(_COLUMN_NAME.fullmatch(cell.strip()))


def matching(names: Sequence[str], column: str | None) -> list[int]:
    """The names that could be the wanted column, in any letter case."""
    if column in names:
        return [i for i, name in enumerate(names) if name == column]
    wanted = USUAL_COLUMNS if column is None else (_plain(column),)
    return [i for i, name in enumerate(names) if _plain(name) in wanted]


def text_column(names: Sequence[str], column: str | None) -> int:
    found = matching(names, column)
    if len(found) == 1:
        return found[0]
    named = [i for i, name in enumerate(names) if name.strip()]
    if not found and column is None and len(named) == 1 and id_column(names) is None:
        return named[0]
    listed = ", ".join(repr(names[i]) for i in found or named)
    if found:
        raise InputError(
            f"more than one column could hold the text ({listed}); choose one with --column, or rename one"
        )
    if column:
        raise InputError(f"no column is named {column!r}; choose one of {listed}")
    raise InputError(f"no column is named {' or '.join(USUAL_COLUMNS)}; choose one of {listed} with --column")


def id_column(names: Sequence[str]) -> int | None:
    return next(iter(matching(names, "id")), None)

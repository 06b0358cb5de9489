"""Reads the items of a text, JSON, JSON Lines, CSV or TSV file, one at a time."""

import csv
import itertools
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from dataprocessing.errors import InputError
from dataprocessing.files.decoding import TextFile
from dataprocessing.files.rows import USUAL_COLUMNS, Row, as_cell, id_column, is_column_name, matching, text_column
from dataprocessing.files.tables import SEPARATORS, Table
from dataprocessing.files.template import Template

_FORMAT_OF = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}
_ARRAY_START = re.compile(r'\[\s*(\{\s*(".*)?|".*"\s*[,\]])?$')
_log = logging.getLogger("pipelines")


class InputFile:
    """Opening reads the file through, so that a fault which spoils all of it is known at once."""

    def __init__(
        self,
        path: Path,
        name: str,
        *,
        kind: str | None = None,
        column: str | None = None,
        encoding: str | None = None,
        template: Template | None = None,
        conversations: bool = False,
    ) -> None:
        """With `conversations`, a JSON object may have `messages` in place of a text."""
        self._name, self._column = name, column
        self._template, self._conversations = template, conversations
        self._path, self._encoding = path, encoding
        self._lines = TextFile(path, name, encoding).lines
        self._kind = kind or _FORMAT_OF.get(Path(name).suffix.lower()) or self._check_plain()
        if self._kind == "text" and column is not None:
            raise InputError(f"{name} is read as plain lines, which have no columns; set --input-format")
        if self._kind == "text" and template and not set(template.names) <= set(USUAL_COLUMNS):
            raise InputError(f"{name} is read as plain lines, which a template calls {{text}}; or set --input-format")
        tabular = self._kind in ("csv", "tsv")
        self._table = Table(self._lines, name, column, template, tabs=self._kind == "tsv") if tabular else None
        self.columns: dict[Any, str] = dict(enumerate(self._table.header)) if self._table else {}
        """Each one's name, by its key in a row's cells."""
        self.separator = self._table.separator if self._table else None
        self.count, usable, first, gap = 0, 0, None, None
        for row in self:
            if row.follows_blank and first:
                gap = gap or row.place
            first = first or row
            self.count += 1
            if not self._table:
                self.columns |= {key: key for key in row.cells}
            if row.problem is None:
                usable += 1
        if not usable:
            raise InputError(f"{first.place}: {first.problem}" if first else f"{name} holds no rows")
        if gap:
            _log.warning("%s: blank rows, such as the one before this, are skipped and get no index.", gap)

    def other_column(self, column: str) -> "InputFile":
        """The same rows, with this column's texts."""
        other = InputFile(self._path, self._name, kind=self._kind, column=column, encoding=self._encoding)
        if other.count != self.count:
            raise InputError(f"{self._name} does not name {column!r} in the same header as its first text")
        return other

    def __iter__(self) -> Iterator[Row]:
        if self._table:
            return iter(self._table)
        first, *others = self._first_lines(2) or [""]
        if self._kind != "text" and first.startswith("[") and not (others and _is_json(first)):
            return self._array_rows()
        return self._line_rows()

    def _first_lines(self, count: int) -> list[str]:
        return list(itertools.islice(filter(None, map(str.strip, self._lines())), count))

    def _line_rows(self) -> Iterator[Row]:
        previous = 0
        for number, line in enumerate(self._lines(), 1):
            place = f"{self._name}, line {number}"
            if not line.strip():
                continue
            if self._kind == "text":
                yield replace(self._text_row(line.removesuffix("\n"), place), follows_blank=number > previous + 1)
            elif line.strip() == "{" and not previous:
                raise InputError(f"{place}: this is one JSON object; give an array of items, or one on each line")
            else:
                yield self._json_row(line, place)
            previous = number

    def _array_rows(self) -> Iterator[Row]:
        text = "".join(self._lines())
        try:
            items = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self._name} starts like a JSON array, but is not valid JSON: {error}") from None
        for index, item in enumerate(items):
            yield self._item_row(item, f"{self._name}, item {index}")

    def _check_plain(self) -> str:
        """A name that says nothing means plain lines, unless the first ones are plainly JSON or a table."""
        lines = self._first_lines(6)
        first = "".join(lines[:1])
        heads = [line[:2000] for line in lines]
        kind = None
        if (first.startswith("{") and _is_json(first)) or _ARRAY_START.match(first[:2000] + first[2000:][-2:]):
            kind = "jsonl"
        for separator in SEPARATORS:
            rows = [next(csv.reader([line], delimiter=separator)) for line in heads]
            table = "tsv" if separator == "\t" else "csv"
            if _has_usual_header(rows) or _is_table(rows):
                kind = kind or table
        if kind:
            raise InputError(f"{self._name} starts like a {kind} file; set --input-format to {kind}, or to text")
        return "text"

    def _json_row(self, line: str, place: str) -> Row:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            return Row(place=place, problem=f"not valid JSON ({getattr(error, 'msg', 'too deep or too long')})")
        return self._item_row(record, place)

    def _text_row(self, text: str, place: str) -> Row:
        filled = self._template.fill([text] * len(self._template.names)) if self._template else text
        return Row(filled, place=place, cells={"text": text})

    def _item_row(self, record: Any, place: str) -> Row:
        wanted = set(self._template.names) if self._template else set()
        if isinstance(record, str) and self._column is None and wanted <= set(USUAL_COLUMNS):
            return self._text_row(record, place)
        if not isinstance(record, dict):
            return Row(place=place, problem="expected a JSON object" + ("" if wanted else " or string"))
        names = list(record)
        row_id = None if (at := id_column(names)) is None else record[names[at]]
        row = Row(id=row_id, place=place, cells={name: as_cell(value) for name, value in record.items()})
        try:
            return self._with_text(row, record)
        except InputError as error:
            return replace(row, problem=str(error))

    def _with_text(self, row: Row, record: dict[str, Any]) -> Row:
        names = list(record)
        if self._template:
            values = [row.cells[names[index]] for index in self._template.columns(names)]
            if not "".join(values).strip():
                raise InputError(f"its {self._template.names[0]!r} is empty")
            return replace(row, text=self._template.fill(values))
        has_messages = self._conversations and "messages" in names and not matching(names, self._column)
        name = "messages" if has_messages and self._column is None else names[text_column(names, self._column)]
        value = record[name]
        if self._conversations and isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
            if record.get("tools"):
                raise InputError("it has tools, which a file job cannot call; use the server or Python")
            return replace(row, messages=[_with_plain_content(message) for message in value])
        if not isinstance(value, str) or not value.strip():
            wanted = "a list of messages" if has_messages else "a text"
            raise InputError(f"its {name!r} is empty or not {wanted}")
        return replace(row, text=value)


def _with_plain_content(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's format may give a text in parts."""
    match message:
        case {"content": list(parts)}:
            if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
                raise InputError("a message has a part that is not text")
            return message | {"content": "\n".join(part["text"] for part in parts)}
    return message


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _is_header(rows: list[list[str]], number: int) -> bool:
    """Whether a row holds only short names, and the next is as wide."""
    cells = rows[number]
    same_width = [len(row) for row in rows[number + 1 : number + 2]] == [len(cells)]
    return same_width and all(is_column_name(cell) for cell in cells)


def _is_table(rows: list[list[str]]) -> bool:
    """Prose seldom has as many commas on every line."""
    is_grid = len(rows) > 2 and len(rows[0]) > 1 and all(len(row) == len(rows[0]) for row in rows)
    return is_grid and _is_header(rows, 0)


def _has_usual_header(rows: list[list[str]]) -> bool:
    for number, cells in enumerate(rows):
        names = {cell.strip().casefold() for cell in cells}
        if len(cells) == 1:
            found = number == 0 and names <= {*USUAL_COLUMNS} and len(rows) > 1
        else:
            plainly_first = number == 0 and not any(cell.startswith(" ") for cell in cells)
            found = bool(names & {*USUAL_COLUMNS, "id"}) and (plainly_first or _is_header(rows, number))
        if found:
            return True
    return False

"""Reads the items of a text, JSON Lines, CSV or TSV file, one at a time."""

import json
from collections.abc import Iterator
from pathlib import Path

from dataprocessing.errors import InputError
from dataprocessing.files import decoding
from dataprocessing.files.rows import Row, id_column, text_column
from dataprocessing.files.tables import Table

_FORMAT_OF = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}


class InputFile:
    """Opening reads the file through, so that a fault which spoils all of it is known at once."""

    def __init__(
        self, path: Path, name: str, *, kind: str | None = None, column: str | None = None, encoding: str | None = None
    ) -> None:
        self._path, self._name, self._column = path, name, column
        self._encoding = decoding.detect_encoding(path, name, encoding)
        self._kind = kind or _FORMAT_OF.get(Path(name).suffix.lower()) or self._guess()
        if self._kind == "text" and column is not None:
            raise InputError(f"{name} is read as plain lines, which have no columns; set --input-format")
        tabular = self._kind in ("csv", "tsv")
        self._table = Table(self._lines, name, column, tabs=self._kind == "tsv") if tabular else None
        self.count, usable, first = 0, 0, None
        for row in self:
            self.count, usable, first = self.count + 1, usable + (row.problem is None), first or row
        if not usable:
            raise InputError(f"{first.place}: {first.problem}" if first else f"{name} holds no rows")

    def __iter__(self) -> Iterator[Row]:
        if self._table:
            yield from self._table
            return
        for number, line in enumerate(self._lines(), 1):
            place = f"{self._name}, line {number}"
            if not line.strip():
                continue
            if self._kind == "text":
                yield Row(line.removesuffix("\n"), place=place)
            elif line.strip() in ("[", "{", "[{"):
                raise InputError(f"{place}: this is one JSON document; JSON Lines has one whole object on each line")
            else:
                yield self._json_row(line, place)

    def _lines(self) -> Iterator[str]:
        return decoding.lines(self._path, self._encoding)

    def _guess(self) -> str:
        """A name that says nothing means plain lines, unless the first one is plainly a header or a record."""
        first = next((line.strip() for line in self._lines() if line.strip()), "")
        header = "\t" in first and {"prompt", "text"} & {cell.strip().casefold() for cell in first.split("\t")}
        record = first.startswith('{"') and self._json_row(first, "").problem is None
        if header or record:
            kind = "tsv" if header else "jsonl"
            raise InputError(f"{self._name} starts like a {kind} file; set --input-format to {kind}, or to text")
        return "text"

    def _json_row(self, line: str, place: str) -> Row:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            return Row(place=place, problem=f"not valid JSON ({getattr(error, 'msg', 'too deep or too long')})")
        if isinstance(record, str) and self._column is None:
            return Row(record, place=place)
        if not isinstance(record, dict):
            return Row(place=place, problem="expected a JSON object")
        names = list(record)
        row_id = None if (at := id_column(names)) is None else record[names[at]]
        try:
            index = text_column(names, self._column)
        except InputError as error:
            return Row(id=row_id, place=place, problem=str(error))
        text = record[names[index]]
        if not isinstance(text, str) or not text.strip():
            return Row(id=row_id, place=place, problem=f"its {names[index]!r} is empty or not a text")
        return Row(text, row_id, place)

"""CSV and TSV: finds the separator and the header, then reads the rows."""

import contextlib
import csv
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from dataprocessing.errors import InputError
from dataprocessing.files.rows import Row, id_column, is_column_name, matching, text_column
from dataprocessing.files.template import Template

SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
"""For one column: a spreadsheet quotes only its own separator, and the file does not show which that was."""
_SAMPLE = 50
_log = logging.getLogger("pipelines")
Record = tuple[int, list[str]]


class _TableError(InputError):
    """Its message starts with a line, and lacks the file's name."""


@dataclass(frozen=True)
class _Dialect:
    separator: str
    quoted: bool = True
    spaced: bool = False

    def records(self, lines: Iterable[str], *, blanks: bool = False) -> Iterator[Record]:
        """Each with its first line."""
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=True,
        )
        line = 1
        try:
            for cells in reader:
                names_separator = line == 1 and re.fullmatch("sep=.?", "".join(cells))
                if (blanks or _filled(cells)) and not names_separator:
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise _TableError(f"line {line}: a quotation mark is not closed, or text follows one ({error})") from None

    def sample(self, lines: Iterable[str]) -> list[Record]:
        found: list[Record] = []
        with contextlib.suppress(_TableError):
            for record in itertools.islice(self.records(lines), _SAMPLE):
                found.append(record)
        return found


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


class Table:
    def __init__(
        self,
        lines: Callable[[], Iterator[str]],
        name: str,
        column: str | None,
        template: Template | None,
        *,
        tabs: bool,
    ) -> None:
        csv.field_size_limit(2**31 - 1)
        self._lines, self._name, self._template = lines, name, template
        column = template.names[0] if template else column
        try:
            self._dialect, (self._start, self._header) = self._find_header(column, tabs)
            self._read = self._choose(column)
        except _TableError as error:
            raise InputError(f"{name}, {error}") from None
        self._id = id_column(self._header)
        if len(self._header) == 1:
            self._dialect = replace(self._dialect, separator=_NO_SEPARATOR)
        elif all(cell.startswith(" ") for cell in self._header[1:]):
            self._dialect = replace(self._dialect, spaced=True)
        if tabs and not self._quotes_are_sound():  # Only spreadsheets quote a TSV's cells.
            self._dialect = replace(self._dialect, quoted=False)

    @property
    def header(self) -> list[str]:
        return [name.lstrip(" ") for name in self._header] if self._dialect.spaced else self._header

    @property
    def separator(self) -> str:
        return self._dialect.separator

    def __iter__(self) -> Iterator[Row]:
        width, follows_blank = len(self._header), False
        try:
            for line, cells in self._dialect.records(self._lines(), blanks=True):
                if line <= self._start or (width > 1 and cells == self._header):
                    continue
                # An empty line has no cell. `""` is how a writer keeps the place of a lone column's empty one.
                blank = not _filled(cells) and not (width == 1 and cells == [""])
                if not blank:
                    yield replace(self._row(cells, f"{self._name}, line {line}"), follows_blank=follows_blank)
                follows_blank = blank
        except _TableError as error:
            raise InputError(f"{self._name}, {error}") from None

    def _row(self, cells: list[str], place: str) -> Row:
        header = self._header
        row_id = cells[self._id] if self._id is not None and self._id < len(cells) else None
        row = Row(id=row_id, place=place, cells=dict(enumerate(self._fitted(cells))))
        named = max(i for i, name in enumerate(header) if name.strip()) + 1
        # A separator in an unquoted text spills it into a cell that has no name.
        shifted = len(cells) > len(header) and min(self._read) + 1 < named
        if _filled(cells[named:]) or shifted or len(cells) <= max(self._read):
            return replace(row, problem=f"it has {len(cells)} cells, but the header has {named}; is a quote missing?")
        values = [cells[index] for index in self._read]
        if not _filled(values):
            return replace(row, problem=f"its {header[self._read[0]].strip()!r} is empty")
        return replace(row, text=self._template.fill(values) if self._template else values[0])

    def _fitted(self, cells: list[str]) -> list[str]:
        """What lies beyond the header joins the last column, so that none of it is lost."""
        last = len(self._header) - 1
        return [*cells[:last], self.separator.join(cells[last:])] if _filled(cells[last + 1 :]) else cells

    def _choose(self, column: str | None) -> list[int]:
        """The columns that make the text."""
        try:
            if self._template:
                return self._template.columns(self._header)
            index = text_column(self._header, column)
        except InputError as error:
            raise _TableError(f"line {self._start}: {error}") from None
        if not matching(self._header, column):
            name = self._header[index]
            if not is_column_name(name):
                raise _TableError(
                    f"line {self._start}: {name[:40]!r} may be the header or the first text; "
                    "name a header with --column, or add one"
                )
            _log.warning("%s: taking line %d, %r, as the header.", self._name, self._start, name[:40])
        return [index]

    def _find_header(self, column: str | None, tabs: bool) -> tuple[_Dialect, Record]:
        separators = "\t,;|" if tabs else SEPARATORS
        samples = {each: each.sample(self._lines()) for each in map(_Dialect, separators)}
        named = [(dialect, header) for dialect, sample in samples.items() for header in _headers(sample, column)]
        if named:
            dialect, header = max(named, key=lambda pair: len(pair[1][1]))
            above = [line for line, _ in samples[dialect] if line < header[0]]
            plainly_header = len(header[1]) > 1 and not any(cell.startswith(" ") for cell in header[1])
            if column is None and len(above) > 1 and above[-1] + 1 == header[0] and not plainly_header:
                raise _TableError(f"line {header[0]}: this may be the header or a row; name the header with --column")
            if above:
                _log.warning("%s: the header is on line %d; what stands above it is skipped.", self._name, header[0])
            return dialect, header
        # With no name to go by, a separator is one that gives most records the same number of cells.
        for dialect, sample in samples.items():
            widths = [len(cells) for _, cells in sample]
            if widths and (width := max(widths, key=widths.count)) > 1 and _is_grid(widths, width):
                return dialect, max(sample, key=lambda record: _filled(record[1]))
        dialect = _Dialect(_NO_SEPARATOR, quoted=not tabs or bool(_Dialect(_NO_SEPARATOR).sample(self._lines())))
        first = list(itertools.islice(dialect.records(self._lines()), 2))
        if not first:
            raise _TableError("line 1: the file is empty")
        if column is None and len(first) == 2 and first[1][0] > first[0][0] + 1:
            raise _TableError(f"line {first[0][0]}: this may be a title or the header; name the header with --column")
        return dialect, first[0]

    def _quotes_are_sound(self) -> bool:
        """A stray quotation mark fails to parse, or swallows whole rows with their tabs."""
        try:
            records = self._dialect.records(self._lines())
            return not any("\n" in cell and "\t" in cell for _, cells in records for cell in cells)
        except _TableError:
            return False


def _is_grid(widths: list[int], width: int) -> bool:
    """All records have this width, from the first that has; before it come at most a few titles."""
    first = widths.index(width)
    return set(widths[first:]) == {width} and (first == 0 or first + 1 < len(widths) - first)


def _headers(sample: list[Record], column: str | None) -> Iterator[Record]:
    """Records that name the column and have only titles above them: lines with fewer filled cells."""
    found = False
    for i, (line, cells) in enumerate(sample):
        if not matching(cells, column):
            continue
        if all(_filled(above) < max(_filled(cells), 2) for _, above in sample[:i]):
            # A title may itself be the word; then the true header has more columns, and so have its rows.
            below = [len(each) for _, each in sample[i + 1 :]]
            if not found or (len(cells) > 1 and set(below) == {len(cells)}):
                yield line, cells
            found = True

"""Writes a table that a spreadsheet opens as it is: with its accents, and with no cell that runs as a formula."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r" *[+-][0-9]+([.,][0-9]+)*([eE][+-]?[0-9]+)? ?%? *")


def write_table(path: Path, rows: Iterable[Sequence[str]], separator: str) -> None:
    # Excel takes a file for UTF-8 only by its byte order mark.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        # A spreadsheet may split at other separators too, but not within quotation marks.
        writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL)
        writer.writerows(map(_as_text, row) for row in rows)


def _as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell

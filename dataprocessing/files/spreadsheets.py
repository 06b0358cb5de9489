"""Writes a table that a spreadsheet opens as it is: with its accents, and with no cell that runs as a formula."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

import regex

_FORMULA = regex.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_INNER_FORMULA = regex.compile(r'"*(\s*[=＝]|[+\-@＋－＠])')
_AMOUNT = r"[+-]\p{Sc}?\d[\d\p{Zs}.,'’]*+([eE][+-]?\d+)?[%°\p{Sc}\p{Zs}\p{L}]*"
_TELEPHONE = r"\+(?=(\D*\d){7})[\d\p{Zs}\p{Pd}()./]*+(\p{L}(?!\()|\p{Zs}\+|[\d\p{Zs}\p{Pd}().,;:/#])*"
_HARMLESS = regex.compile(rf" *+({_AMOUNT}|{_TELEPHONE})")
_NO_FORMULA = regex.compile(r"-{2,}\s*$|-+>|[+-][\d.eE+-]*[)\]}]")
"""A rule, an arrow, or a bracket that closes nothing, as in a smiley or at the end of a list of numbers."""
_BULLET = regex.compile(r"[+-] +\S")
_CALL = regex.compile(r"\w\(|\|[^|!]*+!|[\w)]\s*[&+*/^=<>-]\s*$")
"""Without a function, a link to a program or a way into the next cell, an item of a list runs nothing."""


def write_table(path: Path, rows: Iterable[Sequence[str]], separator: str) -> None:
    # Excel takes a file for UTF-8 only by its byte order mark.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL)
        writer.writerows([_as_text(cell, separator) for cell in row] for row in rows)


def _as_text(cell: str, separator: str) -> str:
    """A spreadsheet that expects another separator splits a cell there and at its line ends, whatever the quotes."""
    starts_formula = _FORMULA.match(cell) and cell.strip("+- ") and not _HARMLESS.fullmatch(cell)
    for other in ",;\t\r\n".replace(separator, ""):
        first, *rest = cell.split(other)
        cell = other.join([first, *(f"'{part}" if _would_run(part, other) else part for part in rest)])
    return f"'{cell}" if starts_formula else cell


def _would_run(part: str, after: str) -> bool:
    part = part.partition("\n")[0].removesuffix("\r")
    is_list_item = after in "\r\n" and _BULLET.match(part) and not _CALL.search(part)
    is_harmless = is_list_item or _HARMLESS.fullmatch(part) or _NO_FORMULA.match(part)
    return bool(_INNER_FORMULA.match(part)) and not is_harmless

"""Turns a user's file into lines of text."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dataprocessing.errors import InputError

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

_ENCODINGS = ["utf_32", "utf_16", "utf_16_le", "utf_16_be", "utf_8", "cp1252"]
"""In order of preference. The first two need a byte order mark."""
_GIBBERISH = 0.8
"""On charset-normalizer's scale of disorder."""
_REMEDY = "save it as UTF-8, or name its encoding with --encoding"
_log = logging.getLogger("pipelines")


class TextFile:
    """May be read several times, and refuses to go on if it has changed in between."""

    def __init__(self, path: Path, name: str, encoding: str | None = None) -> None:
        self._path, self._name = path, name
        self._stamp = self._current_stamp()
        self._encoding = encoding or _detect(path.read_bytes(), name)

    def lines(self) -> Iterator[str]:
        """With every kind of line ending read as a newline, and without byte order marks or DOS's end-of-file mark."""
        try:
            with self._path.open(encoding=self._encoding) as file:
                for number, line in enumerate(file, 1):
                    self._check_unchanged()
                    if "\0" in line:
                        raise InputError(f"{self._name} is not a text file: line {number} holds a NUL; {_REMEDY}")
                    yield line.removeprefix("\ufeff").removesuffix("\x1a")
        except LookupError:
            raise InputError(f"{self._encoding!r} is not the name of a text encoding") from None
        except UnicodeError as error:
            self._check_unchanged()
            raise InputError(f"{self._name} is not valid {self._encoding} ({error}); {_REMEDY}") from None
        self._check_unchanged()

    def _current_stamp(self) -> tuple[int, ...]:
        status = self._path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if not self._path.exists() or self._current_stamp() != self._stamp:
            raise InputError(f"{self._name} changed while it was being read; run the command again once it is final")


def _detect(content: bytes, name: str) -> str:
    from charset_normalizer import from_bytes

    matches = from_bytes(content, steps=32, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    found = [encoding for match in matches for encoding in match.could_be_from_charset if _is_credible(encoding, match)]
    if not found:
        raise InputError(f"{name} is not a text file in UTF-8, UTF-16 or Windows-1252; {_REMEDY}")
    encoding = min(found, key=_ENCODINGS.index)
    if encoding == "cp1252":
        _log.warning("%s is not UTF-8; reading it as Windows-1252. --encoding names another.", name)
    return encoding


def _is_credible(encoding: str, match: "CharsetMatch") -> bool:
    """Two of the encodings can read almost any bytes."""
    if encoding == "cp1252":
        return match.chaos < _GIBBERISH and match.raw.decode(errors="ignore").isascii()  # Or part of it is UTF-8.
    if encoding in ("utf_16_le", "utf_16_be"):
        return "\n" in str(match) or "\r" in str(match) or max(str(match), default="") <= "\xff"
    return True


def read_text(path: Path, name: str, encoding: str | None = None) -> str:
    return "".join(TextFile(path, name, encoding).lines())

"""Turns a user's file into lines of text."""

import json
from collections.abc import Iterator
from pathlib import Path

from dataprocessing.errors import InputError

_REMEDY = "save it as UTF-8, or name its encoding with --encoding, such as cp1252 for Western European Windows"


class TextFile:
    """May be read several times, and refuses to go on if it has changed in between."""

    def __init__(self, path: Path, name: str, encoding: str | None = None) -> None:
        self._path, self._name = path, name
        self._stamp = self._current_stamp()
        with path.open("rb") as file:  # Only Unicode can be told from a file's bytes; code pages cannot.
            self._encoding = encoding or json.detect_encoding(file.read(4))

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


def read_text(path: Path, name: str, encoding: str | None = None) -> str:
    return "".join(TextFile(path, name, encoding).lines())

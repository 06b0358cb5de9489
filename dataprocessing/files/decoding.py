"""Works out a file's text encoding."""

import codecs
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from dataprocessing.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has few accented letters in a row, and no quotation marks or symbols inside its words.
_NOT_WESTERN = re.compile("[^\x00-\x7f\xa0]{5}|[a-z][ƒ†‡ˆ‰˜‚„ŠŒŽŸ¤¥¦¨¬¯¸¡¢¿][a-z]|[a-z][À-ÖØ-Þ][a-z]")
_REMEDY = "save it as UTF-8, or name its encoding with --encoding"
_log = logging.getLogger("pipelines")


def lines(path: Path, encoding: str) -> Iterator[str]:
    """With every kind of line ending read as a newline, and without byte order marks or DOS's end-of-file mark."""
    with path.open(encoding=encoding) as file:
        for line in file:
            yield line.removeprefix("\ufeff").removesuffix("\x1a")


def detect_encoding(path: Path, name: str, given: str | None = None) -> str:
    """Reads the whole file, so that a fault in its last line is known before any work starts."""
    with path.open("rb") as file:
        start = file.read(4096)
    encoding = given or next((each for mark, each in _MARKS if start.startswith(mark)), None) or _unmarked_utf16(start)
    if encoding is None:
        encoding = _utf8_or_western(path, name)
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise InputError(f"{name} is not a text file: line {number} holds a NUL; save it as text or CSV")
                if _UNDECODED.search(line):
                    raise InputError(f"{name}, line {number}: not valid {encoding}; {_REMEDY}")
    except LookupError:
        raise InputError(f"{encoding!r} is not the name of a text encoding") from None
    except UnicodeError as error:
        raise InputError(f"{name} is cut short or is not valid {encoding} ({error}); {_REMEDY}") from None
    return encoding


def _unmarked_utf16(start: bytes) -> str | None:
    even, odd = start[::2].count(0), start[1::2].count(0)
    if odd > len(start) // 32 and even <= odd // 8:
        return "utf-16-le"
    return "utf-16-be" if even > len(start) // 32 and odd <= even // 8 else None


def _utf8_or_western(path: Path, name: str) -> str:
    good = bad = foreign = None
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if "\0" in line:
                return "utf-8"  # The caller names it as binary.
            if line.isascii():
                continue
            good = good or (number if _DECODED.search(line) else None)
            if _UNDECODED.search(line):
                bad = bad or number
                western = line.encode(errors="surrogateescape").decode("cp1252", "surrogateescape")
                foreign = foreign or (number if _NOT_WESTERN.search(western) else None)
    if not bad:
        return "utf-8"
    if good:
        raise InputError(f"{name} mixes encodings: line {good} is UTF-8, but line {bad} is not; {_REMEDY}")
    if foreign:
        raise InputError(f"{name}, line {foreign}: not UTF-8, and it does not look like Windows-1252; {_REMEDY}")
    _log.warning("%s is not UTF-8 (line %d); reading it as Windows-1252. --encoding names another.", name, bad)
    return "cp1252"


def read_text(path: Path, name: str, encoding: str | None = None) -> str:
    return "".join(lines(path, detect_encoding(path, name, encoding)))

"""Writes text to a terminal as text, and errors in the words of the command line."""

import re
import sys

from pipelines.errors import OptionError

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FLAGS = {"prefix_cache": "--no-prefix-cache"}


def printable(text: str) -> str:
    """A terminal would obey control characters."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def write(text: str) -> None:
    """To standard output: exactly, as UTF-8, unless that is a terminal."""
    if sys.stdout.isatty():
        sys.stdout.buffer.write(printable(text).encode(sys.stdout.encoding, "backslashreplace"))
    else:
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def explain(error: Exception) -> str:
    if isinstance(error, OptionError):
        return f"{_FLAGS.get(error.option, '--' + error.option.replace('_', '-'))} {error.problem}"
    return str(error)

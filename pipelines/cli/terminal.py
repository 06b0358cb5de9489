"""Writes text to a terminal as text, and errors in the words of the command line."""

import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from pipelines.errors import OptionError

if TYPE_CHECKING:
    from pipelines.runtime.results import Delta

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FLAGS = {"prefix_cache": "--no-prefix-cache", "chat_template_kwargs": "--template-arg"}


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


class ReplyWriter:
    """Shows one reply as it grows. Reasoning goes to standard error, dimmed, so that a pipe gets only the answer."""

    def __init__(self) -> None:
        self._is_reasoning = False

    def update(self, news: "Iterable[Delta]", *, ended: bool) -> None:
        for delta in news:
            if delta.kind == "reasoning":
                click.secho(printable(delta.text), nl=False, err=True, dim=True)
                self._is_reasoning = True
            elif delta.kind == "text":
                self._end_reasoning()
                write(delta.text)
        if ended:
            self._end_reasoning()

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            note("\n")
            self._is_reasoning = False


def explain(error: Exception) -> str:
    if isinstance(error, OptionError):
        return f"{_FLAGS.get(error.option, '--' + error.option.replace('_', '-'))} {error.problem}"
    return str(error)

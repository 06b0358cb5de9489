"""Writes text to a terminal as text, and errors in the words of the command line."""

import re
import sys

import click

from pipelines.errors import OptionError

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
        self._reasoning = self._text = 0

    def update(self, reasoning: str, text: str, *, ended: bool) -> None:
        if new := reasoning[self._reasoning :]:
            click.secho(printable(new), nl=False, err=True, dim=True)
        if reasoning and not self._text and (text or ended):
            note("\n")
        write(text[self._text :])
        self._reasoning, self._text = len(reasoning), len(text)


def explain(error: Exception) -> str:
    if isinstance(error, OptionError):
        return f"{_FLAGS.get(error.option, '--' + error.option.replace('_', '-'))} {error.problem}"
    return str(error)

"""Splits a reply of gpt-oss, which is a series of messages: a header, `<|message|>`, a body, and perhaps `<|end|>`.

The channel `analysis` is reasoning. A message that is addressed to anyone is a call, and the reply's last. Any
other is part of the answer.
"""

import regex

from dataprocessing.replies.formats import CHANNEL, CONSTRAIN, END, MESSAGE, NEXT_MESSAGE
from dataprocessing.replies.sections import Markup, Piece, Section, Splitter


def _optional(marker: str) -> str:
    return f"(?:{regex.escape(marker)}[^<]*)?"


_FIELDS = "".join(map(_optional, ("to=", CHANNEL, CONSTRAIN)))
_HEADER = regex.compile(rf"\s*(?:{regex.escape(NEXT_MESSAGE)}\s*)?{_FIELDS}{regex.escape(MESSAGE)}")
_END = regex.compile(regex.escape(END))


class ChannelSplitter:
    """Does what `Splitter` does. Its section is `start` within each header."""

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self.section: Section = "start"
        self._held = ""
        self._written: frozenset[Section] = frozenset()
        self._gap = ""  # Goes before this message's text, if its section has some already.

    @property
    def may_reason(self) -> bool:
        return self.section != "calls"

    @property
    def is_at_calls(self) -> bool:
        """In one, or in a header, which may begin one."""
        return self.section in ("calls", "start")

    def push(self, text: str) -> list[Piece]:
        self._held += text
        pieces: list[Piece] = []
        while self.section != "start" or self._read_header():
            # A grammar holds calls and a bound answer, in which the marker can only be part of a string.
            is_last = self.section == "calls" or (self.section == "answer" and self._markup.bound)
            end = None if is_last else _END.search(self._held, partial=True)
            pieces += self._release(end.start() if end else len(self._held))
            if not end or end.partial:
                break
            self.section, self._held = "start", self._held.removeprefix(END)
        return pieces

    def flush(self) -> list[Piece]:
        if self.section == "start":  # A header that was cut off is no text.
            self.section = "answer"
            self._held = "" if self._held.lstrip().startswith(("<|", "to=")) else self._held
        return self._release(len(self._held))

    def _read_header(self) -> bool:
        """Says whether the body has begun. Text that cannot be a header is an answer."""
        header, calls = _HEADER.match(self._held, partial=True), self._markup.calls
        if header and calls and calls.marker in header[0]:
            self.section, self._held, self._gap = "calls", self._held[self._held.index(calls.marker) :], ""
            return True
        if header and header.partial:
            return False
        self.section = "reasoning" if header and f"{CHANNEL}analysis" in header[0] else "answer"
        self._held = self._held[header.end() :] if header else self._held.removeprefix(NEXT_MESSAGE)
        self._gap = "\n\n" if self.section in self._written else ""
        return True

    def _release(self, count: int) -> list[Piece]:
        if not count:
            return []
        text, self._held, self._gap = self._gap + self._held[:count], self._held[count:], ""
        self._written |= {self.section}
        return [(self.section, text)]


def splitter_for(markup: Markup) -> Splitter | ChannelSplitter:
    return ChannelSplitter(markup) if markup.has_channels else Splitter(markup)

"""Finds where a reply's reasoning ends, and where its calls begin."""

import functools
from dataclasses import dataclass
from typing import Literal

import regex

from dataprocessing.replies.formats import SPACE, CallFormat, Thinking
from dataprocessing.tools import NAME, Tool

Section = Literal["start", "reasoning", "answer", "calls"]
Piece = tuple[Section, str]
GAP = r"[ \n]{0,4}"
"""The whitespace that may follow a marker."""
_SPACE = " \t\r\n"


@dataclass(frozen=True, kw_only=True)
class Markup:
    """What one reply may hold beside its answer."""

    thinking: Thinking | None = None
    starts_in_reasoning: bool = False
    calls: CallFormat | None = None
    tools: tuple[Tool, ...] = ()
    bound: bool = False
    """A grammar holds the whole answer, so calls can only be at its start."""

    @property
    def has_channels(self) -> bool:
        return self.thinking is not None and self.thinking.has_channels

    @property
    def markers(self) -> list[str]:
        found = list(self.thinking.markers) if self.thinking else []
        if self.calls:
            found += [*self.calls.openings, *self.calls.markers]
        return [marker for marker in found if marker]

    @functools.cached_property
    def call_start(self) -> regex.Pattern:
        """More than the marker, which a reply may only mention."""
        assert self.calls
        calls = self.calls
        marker = f"(?:{'|'.join(map(regex.escape, calls.openings))}){GAP}"
        if calls.bare:  # Any other JSON is an answer.
            starts = "|".join(calls.pattern(head + tool.name + '"') for head in calls.heads for tool in self.tools)
            return regex.compile(f"(?:{marker})?(?:{starts})" if calls.marker else starts)
        lead = (calls.first + calls.head).partition('"')[0]
        return regex.compile(
            marker + calls.pattern(lead).removesuffix(SPACE) if lead else regex.escape(calls.marker) + NAME
        )


class Splitter:
    """Holds text back while it may be markup, or the whitespace around some. A shallow copy is independent."""

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self.section: Section = "start" if markup.thinking else "answer"
        self._trims = False  # Whitespace is dropped until the section has other text.
        if markup.starts_in_reasoning:
            self.section, self._trims = "reasoning", True
        self._held = ""
        self._answered = False
        self._fenced = False
        self._line = ""

    @property
    def may_reason(self) -> bool:
        """Now or later."""
        return self.section in ("start", "reasoning")

    @property
    def is_at_calls(self) -> bool:
        """In them, or past the marker that may begin them."""
        calls = self._markup.calls
        return self.section == "calls" or bool(
            calls and calls.marker and any(each in self._held for each in calls.openings)
        )

    def push(self, text: str) -> list[Piece]:
        """The text that has become final, by section."""
        self._held += text
        pieces: list[Piece] = []
        if self.section == "start":
            self._start()
        if self.section == "reasoning":
            pieces.append(("reasoning", self._reasoning()))
        if self.section == "answer":
            pieces.append(("answer", self._answer()))
        if self.section == "calls":
            pieces.append(("calls", self._take(len(self._held))))
        return [piece for piece in pieces if piece[1]]

    def flush(self) -> list[Piece]:
        section: Section = "answer" if self.section == "start" else self.section
        return [(section, self._take(len(self._held)))] if self._held else []

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _trim(self) -> None:
        if self._trims:
            self._held = self._held.lstrip(_SPACE)
            self._trims = not self._held

    def _start(self) -> None:
        assert self._markup.thinking
        opening, text = self._markup.thinking.opening, self._held.lstrip(_SPACE)
        if text.startswith(opening):
            self.section, self._held, self._trims = "reasoning", text.removeprefix(opening), True
        elif not opening.startswith(text):
            self.section = "answer"

    def _reasoning(self) -> str:
        assert self._markup.thinking
        self._trim()
        closing = self._markup.thinking.closing
        match = regex.search(regex.escape(closing), self._held, partial=True)
        final = self._take(len(self._held[: match.start() if match else None].rstrip(_SPACE)))
        if match and not match.partial:
            self.section, self._held, self._trims = "answer", self._held.partition(closing)[2], True
        return final

    def _answer(self) -> str:
        self._trim()
        match = self._find_calls() if self._markup.calls else None
        if not match:
            return self._release(len(self._held))
        final = self._release(len(self._held[: match.start()].rstrip(_SPACE)))
        if not match.partial:
            self.section, self._held = "calls", self._held.lstrip(_SPACE)
        return final

    def _find_calls(self) -> regex.Match | None:
        assert self._markup.calls
        pattern, held = self._markup.call_start, self._held
        if self._markup.bound or self._markup.calls.bare:
            return None if self._answered else pattern.match(held, len(held) - len(held.lstrip(_SPACE)), partial=True)
        position = 0
        while (match := pattern.search(held, position, partial=True)) and match[0]:
            fenced, line = self._code_after(held[: match.start()])
            if not fenced and line.count("`") % 2 == 0:  # Markup within Markdown's code is an example.
                break
            position = match.start() + 1
        return match or pattern.match(held, len(held), partial=True)

    def _code_after(self, text: str) -> tuple[bool, str]:
        """Whether a fenced block of code would be open after this text, and the last line."""
        *ended, line = (self._line + text).split("\n")
        fences = sum(each.count("```") for each in ended)
        return self._fenced != bool(fences % 2), line

    def _release(self, count: int) -> str:
        text = self._take(count)
        self._answered |= bool(text)
        self._fenced, self._line = self._code_after(text)
        return text

"""Turns a reply's text into its parts, however the text is cut into pieces."""

from collections.abc import Iterable
from typing import Protocol

import regex

from dataprocessing.replies.arguments import read_gemma, read_json, read_python, read_xml
from dataprocessing.replies.channels import splitter_for
from dataprocessing.replies.cursor import Cursor, Part, Reading
from dataprocessing.replies.sections import Markup, Piece
from dataprocessing.tools import NAME

_READERS = {"json": read_json, "xml": read_xml, "gemma": read_gemma, "python": read_python}


class ReplyParser(Protocol):
    @property
    def is_reasoning(self) -> bool: ...

    @property
    def is_calling(self) -> bool: ...

    def push(self, text: str) -> list[Part]:
        """The parts that this text makes final."""

    def flush(self, *, is_cut: bool = False) -> list[Part]:
        """At the reply's end. A call that was cut off gets no `call_end`."""


class MarkupParser:
    """For the formats that we know. A grammar has held the calls, so they are well formed as far as they go."""

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._splitter = splitter_for(markup)
        self._cursor = Cursor()
        self._calls = self._read_calls()

    @property
    def is_reasoning(self) -> bool:
        return self._splitter.section == "reasoning"

    @property
    def is_calling(self) -> bool:
        return self._splitter.is_at_calls

    def push(self, text: str) -> list[Part]:
        return self._parts(self._splitter.push(text))

    def flush(self, *, is_cut: bool = False) -> list[Part]:
        return self._parts(self._splitter.flush())

    def _parts(self, pieces: Iterable[Piece]) -> list[Part]:
        cursor = self._cursor
        for section, text in pieces:
            if section == "calls":
                cursor.unread += text
                next(self._calls)
            else:
                cursor.parts.append(Part("reasoning" if section == "reasoning" else "text", text))
        parts, cursor.parts = cursor.parts, []
        return parts

    def _read_calls(self) -> Reading[None]:
        calls, cursor = self._markup.calls, self._cursor
        assert calls
        schemas = {tool.name: tool.schema for tool in self._markup.tools}
        before = "|".join(map(calls.pattern, calls.before_name))
        call_id = rf"(?:{regex.escape(calls.id_marker)}\w+)?" if calls.id_marker else ""
        after = "|".join(map(calls.pattern, calls.necks)) or r"(?=\{)"
        while True:
            name = (yield from cursor.take(f".*?(?:{before})({NAME}){call_id}(?:{after})"))[1]
            cursor.parts.append(Part("call", name))
            yield from _READERS[calls.notation](cursor, schemas[name])
            cursor.parts.append(Part("call_end"))

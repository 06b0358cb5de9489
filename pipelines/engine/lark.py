"""Collects the rules of a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import regex_to_lark

from dataprocessing.schema_branches import Schema

JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""Given a free choice of whitespace, a small model never stops making it. Templates write JSON in this way too."""


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False).replace("\x7f", "\\u007f")


def without(literal: str) -> str:
    """Matches any text that does not hold this."""
    return f"~(/(?s:.*)/ {text(literal)} /(?s:.*)/)"


def either(alternatives: Iterable[str]) -> str:
    joined = " | ".join(alternatives)
    if not joined:
        raise ValueError("no value fits one of its schemas")
    return f"({joined})"


class Rules:
    def __init__(self, tokens: Mapping[str, int], *, lenient: bool) -> None:
        self.tokens = tokens
        """The markers that llguidance can only match as tokens, not as text."""
        self.unenforced: list[str] = []
        self._lenient = lenient
        self._bodies: dict[str, str] = {}

    def add(self, body: str, *, terminal: bool = False) -> str:
        """Gives the new rule's name. A terminal is matched as one regular expression."""
        name = f"{'T' if terminal else 'r'}{len(self._bodies)}"
        self._bodies[name] = body
        return name

    def define(self, name: str, body: str) -> None:
        """For a rule that had to be named first, since it may contain itself."""
        self._bodies[name] = body

    def spelled(self, literal: str) -> str:
        """The text, with each marker in it as its token."""
        pieces = re.split(f"({'|'.join(map(re.escape, self.tokens))})", literal) if self.tokens else [literal]
        return " ".join(
            f"<[{self.tokens[piece]}]>" if piece in self.tokens else text(piece) for piece in pieces if piece
        )

    def json(self, schema: Schema) -> str:
        return self.add(f"%json {json.dumps(schema | {'x-guidance': JSON_STYLE | {'lenient': self._lenient}})}")

    def grammar(self, start: str) -> str:
        return "\n".join(f"{name}: {body}" for name, body in {"start": start, **self._bodies}.items())

"""Collects the rules of a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Iterable, Mapping

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

NOTHING = '""'
"""Matches the empty text."""
ANY_TEXT = "/(?s:.*)/"
_LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    step_max_items=1_000_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=5_000_000,
    verbose_errors=False,
)
"""Wide enough for any object in a schema of the allowed size. Compiling and masks are limited by their time."""


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False).replace("\x7f", "\\u007f")


def without(literal: str) -> str:
    """Matches any text that does not hold this."""
    return f"{ANY_TEXT} & ~({ANY_TEXT} {text(literal)} {ANY_TEXT})"


def either(alternatives: Iterable[str]) -> str:
    joined = " | ".join(dict.fromkeys(alternatives))
    if not joined:
        raise ValueError("no value fits it")
    return f"({joined})"


def repeated(item: str, least: int, most: int | None) -> str:
    return NOTHING if most == 0 else f"({item}){{{least},{'' if most is None else most}}}"


class Rules:
    """llguidance cuts a text into lexemes, each as long as it can be, and never goes back to try a shorter one."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.tokens = tokens
        """The markers that llguidance can only match as tokens, not as text."""
        self.unknown_formats: list[str] = []
        self._bodies: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def add(self, body: str) -> str:
        """Gives the rule's name."""
        return self._add("r", body)

    def terminal(self, body: str) -> str:
        """One lexeme, or a part of one."""
        return self._add("T", body)

    def lazy(self, body: str) -> str:
        """A lexeme that ends as soon as it can."""
        return self._add("lazy", body, "[lazy]")

    def new_name(self, kind: str = "r") -> str:
        """For a rule that is defined later, since it may contain itself."""
        self._count += 1
        return f"{kind}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._bodies[name] = body

    def pieces(self, literal: str) -> list[str]:
        """The text, cut before and after each marker that is a token."""
        pieces = re.split(f"({'|'.join(map(re.escape, self.tokens))})", literal) if self.tokens else [literal]
        return list(filter(None, pieces))

    def marker(self, literal: str) -> str:
        """The text, with each marker in it as its token."""
        return " ".join(
            f"<[{self.tokens[each]}]>" if each in self.tokens else text(each) for each in self.pieces(literal)
        )

    def grammar(self, start: str) -> str:
        # Forcing would allow only one way to cut a fixed text into tokens, which need not be the model's.
        lines = (f"{name}: {body}" for name, body in {"start": start, **self._bodies}.items())
        return "\n".join(['%llguidance {"no_forcing": true}', *lines])

    def _add(self, kind: str, body: str, attributes: str = "") -> str:
        if (kind, body) not in self._names:
            name = self._names[kind, body] = self.new_name(kind)
            self.define(name + attributes, body)
        return self._names[kind, body]

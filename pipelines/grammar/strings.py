"""Terminals for what a string holds: a given text, or any within a schema's lengths, patterns and format.

llguidance matches a pattern against the string as it is written, escapes and all. So each pattern is taken apart
here, and each of its characters is replaced by all its spellings.
"""

import functools
import itertools
import json
from dataclasses import dataclass

import regex
from llguidance import LLTokenizer

from dataprocessing.schemas.branches import Schema
from dataprocessing.schemas.patterns import ANY_TEXT_FORMATS, FORMATS
from pipelines.grammar.characters import ANY, NEVER_ESCAPED, Quoting, Ranges, within
from pipelines.grammar.lark import NOTHING, Rules, either, new_matcher, repeated, text

_LONGEST_RESPELLED = 256
"""A longer constant has only two spellings: with its letters beyond ASCII as they are, or with all of them escaped."""
_TOKEN = regex.compile(
    r"""
        \[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*\] | \\[pPN]\{[^}]*\} | \\[pP]\w | \\x\w{2} | \\u\w{4} | \\U\w{8}
        | \\g<\w+> | \(\?P=\w+\) | \\. | \((?:\?(?:[:=!>]|<[=!]|P?<\w+>|))? | .
    """,
    regex.VERBOSE | regex.DOTALL,
)
_QUANTIFIER = regex.compile(r"([*+?]|\{\d+,?\d*\}|\{,\d+\})[?+]?")
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\Z", r"\z")
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_BACKREFERENCE = regex.compile(r"\\[1-9g]|\(\?P=")


@dataclass(frozen=True)
class _Item:
    atom: "str | list[list[_Item]]"
    """One character's pattern, an anchor, or a group's alternatives."""
    quantifier: str = ""


def _parse(pattern: str, at: int = 0) -> tuple[list[list[_Item]], int]:
    """The alternatives up to the end of a group, without lookarounds and word boundaries."""
    alternatives: list[list[_Item]] = [[]]
    while token := _TOKEN.match(pattern, at):
        atom, at = token[0], token.end()
        if atom == ")":
            break
        if atom == "|":
            alternatives.append([])
            continue
        if atom == "(?":
            raise NotImplementedError("flags, or a condition")
        group = None
        if atom[0] == "(" and not _BACKREFERENCE.match(atom):
            group, at = _parse(pattern, at)
        quantifier = _QUANTIFIER.match(pattern, at)
        at = quantifier.end() if quantifier else at
        if atom not in (*_LOOKAROUNDS, r"\b", r"\B"):
            alternatives[-1].append(_Item(group or atom, quantifier[1].replace("{,", "{0,") if quantifier else ""))
    return alternatives, at


@functools.cache
def _every_character() -> str:
    return "".join(map(chr, range(0x110000)))


@functools.cache
def _ranges(atom: str, flags: int) -> Ranges:
    if len(atom) == 1 and atom != "." and not flags:
        return ((ord(atom), ord(atom)),)
    # In JSON Schema, \d is 0 to 9.
    atom = regex.sub(
        r"\\.", lambda found: "0-9" if found[0] == r"\d" else found[0], f"[{atom}]" if atom == r"\d" else atom
    )
    runs = tuple((run.start(), run.end() - 1) for run in regex.finditer(f"(?:{atom})++", _every_character(), flags))
    return tuple(each for first, last in ANY for each in within(runs, first, last))


class Strings:
    """Each method gives an expression to use within a terminal."""

    def __init__(self, rules: Rules, quoting: Quoting) -> None:
        self._rules, self._quoting = rules, quoting

    def literal(self, value: str) -> str:
        if not self._quoting.must_escape or not value:
            return text(value)
        if len(value) > _LONGEST_RESPELLED:
            spellings = (json.dumps(value, ensure_ascii=only_ascii)[1:-1] for only_ascii in (False, True))
            return either(
                text(each.replace("'", "\\'") if "'" in self._quoting.must_escape else each) for each in spellings
            )
        parts = []
        for is_plain, run in itertools.groupby(value, NEVER_ESCAPED.__contains__):
            part = "".join(run)
            parts += [text(part)] if is_plain else [self._character(((ord(each),) * 2,)) for each in part]
        return " ".join(parts)

    def fitting(self, branch: Schema) -> str:
        """What is too hard for llguidance is left to the final check: first the lengths, and then the patterns."""
        patterns = list(branch.get("patterns", ()))
        if (name := branch.get("format")) in FORMATS:
            patterns.append(FORMATS[name])
        elif name and name not in ANY_TEXT_FORMATS:
            self._rules.unknown_formats.append(name)
        lengths = int(branch.get("minLength", 0)), None if "maxLength" not in branch else int(branch["maxLength"])
        for wanted in ((tuple(patterns), lengths), (tuple(patterns[-1:]), (0, None))):
            if patterns and _compiles(self._quoting, *wanted):
                return self.limited(*wanted)
        return self.limited((), lengths)

    def limited(self, patterns: tuple[str, ...], lengths: tuple[int, int | None]) -> str:
        parts = [self._matching(pattern) for pattern in patterns]
        if lengths != (0, None) or not parts:
            parts.append(repeated(self._character(ANY), *lengths))
        return self._rules.terminal(" & ".join(f"({part})" for part in parts))

    def _matching(self, pattern: str) -> str:
        """Every text in which the pattern finds a match. With a lookaround or a backreference, others too."""
        try:
            regex.compile(pattern)
        except regex.error as error:
            raise ValueError(f"the pattern {pattern!r:.60} is not valid: {error}") from error
        flags = regex.IGNORECASE if pattern.startswith("(?i)") else 0
        try:
            alternatives, _ = _parse(pattern.removeprefix("(?i)"))
        except NotImplementedError:
            return self._anything()
        return self._group(alternatives, flags, opens=True, closes=True)

    def _group(self, alternatives: list[list[_Item]], flags: int, *, opens: bool, closes: bool) -> str:
        """Any text may come before a group that `opens` the pattern, and after one that `closes` it."""
        return self._rules.terminal(either(self._sequence(each, flags, opens, closes) for each in alternatives))

    def _sequence(self, items: list[_Item], flags: int, opens: bool, closes: bool) -> str:
        opens = opens and not (items and items[0].atom in _STARTS)
        closes = closes and not (items and items[-1].atom in _ENDS)
        items = [item for item in items if item.atom not in (*_STARTS, *_ENDS)] or [_Item([[]], "?")]
        parts = []
        for number, item in enumerate(items, 1):
            before, after = opens and number == 1, closes and number == len(items)
            if isinstance(item.atom, list) and not item.quantifier:  # It may have the anchors.
                parts.append(self._group(item.atom, flags, opens=before, closes=after))
            else:
                parts += [self._anything()] * before + [self._item(item, flags)] + [self._anything()] * after
        return " ".join(parts)

    def _item(self, item: _Item, flags: int) -> str:
        if item.atom == [[]] or item.quantifier in ("{0}", "{0,0}"):
            return NOTHING
        if isinstance(item.atom, list):
            return self._group(item.atom, flags, opens=False, closes=False) + item.quantifier
        if _BACKREFERENCE.match(item.atom):
            return self._anything()
        return self._character(_ranges(item.atom, flags) or ANY) + item.quantifier

    def _anything(self) -> str:
        return f"{self._character(ANY)}*"

    def _character(self, ranges: Ranges) -> str:
        return self._rules.terminal(f"/{self._quoting.pattern(ranges)}/")


@functools.cache
def _compiles(quoting: Quoting, patterns: tuple[str, ...], lengths: tuple[int, int | None]) -> bool:
    rules = Rules({})
    quoted = rules.terminal(f'"<" {Strings(rules, quoting).limited(patterns, lengths)} ">"')
    matcher = new_matcher(LLTokenizer("byte"), rules.grammar(quoted))
    matcher.consume_token(ord("<"))
    matcher.compute_logit_bias()
    return not matcher.is_error()

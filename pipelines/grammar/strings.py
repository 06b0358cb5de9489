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
from dataprocessing.schemas.patterns import ANY_TEXT_FORMATS, CHARACTER_CLASS, FORMATS, is_multiline, translated
from pipelines.grammar.characters import ANY, NEVER_ESCAPED, Quoting, Ranges, within
from pipelines.grammar.lark import NOTHING, Rules, either, new_matcher, repeated, text

_LONGEST_RESPELLED = 256
"""A longer constant has only two spellings: with its letters beyond ASCII as they are, or with all of them escaped."""
_FLAGS = regex.compile(r"\(\?([aimsu]*)(?:-([ims]+))?([:)])")
_TOKEN = regex.compile(
    CHARACTER_CLASS
    + r"""
        | \\[pPN]\{[^}]*\} | \\[pP]\w | \\x\w{2} | \\u\w{4} | \\U\w{8} | \\g<\w+> | \(\?P=\w+\) | \\.
        | \((?:\?(?:[aimsu]*(?:-[ims]+)?[:)]|[=!>]|<[=!]|P?<\w+>|))? | .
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
    flags: str = ""


def _parse(pattern: str, at: int = 0, flags: str = "") -> tuple[list[list[_Item]], int]:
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
            raise ValueError(f"the pattern {pattern!r:.60} has a flag or a kind of group that is not supported")
        if atom in ("^", "$") and is_multiline(pattern):
            continue
        group, inner = None, flags
        if change := _FLAGS.fullmatch(atom):
            inner = "".join(sorted(set(flags + change[1]) - set(change[2] or "")))
            if change[3] == ")":
                flags = inner
                continue
        if atom[0] == "(" and not _BACKREFERENCE.match(atom):
            group, at = _parse(pattern, at, inner)
        quantifier = _QUANTIFIER.match(pattern, at)
        at = quantifier.end() if quantifier else at
        if atom not in (*_LOOKAROUNDS, r"\b", r"\B"):
            count = quantifier[1].replace("{,", "{0,") if quantifier else ""
            alternatives[-1].append(_Item(group or atom, count, flags))
    return alternatives, at


@functools.cache
def _every_character() -> str:
    return "".join(map(chr, range(0x110000)))


@functools.cache
def _ranges(atom: str, flags: str) -> Ranges:
    if len(atom) == 1 and atom != "." and not flags:
        return ((ord(atom), ord(atom)),)
    runs = tuple((run.start(), run.end() - 1) for run in regex.finditer(f"(?{flags}:{atom})++", _every_character()))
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
            regex.compile(source := translated(pattern))
        except regex.error as error:
            raise ValueError(f"the pattern {pattern!r:.60} is not valid: {error}") from error
        return self._group(_parse(source)[0], opens=True, closes=True)

    def _group(self, alternatives: list[list[_Item]], *, opens: bool, closes: bool) -> str:
        """Any text may come before a group that `opens` the pattern, and after one that `closes` it."""
        return self._rules.terminal(either(self._sequence(each, opens, closes) for each in alternatives))

    def _sequence(self, items: list[_Item], opens: bool, closes: bool) -> str:
        opens = opens and not (items and items[0].atom in _STARTS)
        closes = closes and not (items and items[-1].atom in _ENDS)
        items = [item for item in items if item.atom not in (*_STARTS, *_ENDS)] or [_Item([[]], "?")]
        parts = []
        for number, item in enumerate(items, 1):
            before, after = opens and number == 1, closes and number == len(items)
            if isinstance(item.atom, list) and not item.quantifier:  # It may have the anchors.
                parts.append(self._group(item.atom, opens=before, closes=after))
            else:
                parts += [self._anything()] * before + [self._item(item)] + [self._anything()] * after
        return " ".join(parts)

    def _item(self, item: _Item) -> str:
        if item.atom == [[]] or item.quantifier in ("{0}", "{0,0}"):
            return NOTHING
        if isinstance(item.atom, list):
            return self._group(item.atom, opens=False, closes=False) + item.quantifier
        if _BACKREFERENCE.match(item.atom):
            return self._anything()
        return self._character(_ranges(item.atom, item.flags) or ANY) + item.quantifier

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

"""Writes the grammar of a reply: its reasoning, and then JSON, a choice, a pattern's match, or calls of tools."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dataprocessing.replies.formats import CHANNEL, FINAL_HEADERS, NEXT_MESSAGE, CallFormat, Thinking
from dataprocessing.replies.sections import GAP, Markup
from dataprocessing.schemas.branches import Schema
from dataprocessing.schemas.dialects import standardized
from dataprocessing.tools import Tool
from pipelines.grammar.characters import VERBATIM
from pipelines.grammar.lark import Rules, either, regex, text, without
from pipelines.grammar.notations import NOTATIONS
from pipelines.grammar.strings import Strings
from pipelines.grammar.values import JsonValues

_CALL_ID = "[A-Za-z0-9]{9}"
_MALFORMED = (TypeError, AttributeError, LookupError, ArithmeticError)
"""What a keyword raises whose value is of the wrong kind."""


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    schema: Schema | None = None
    choices: tuple[str, ...] = ()
    regex: str | None = None
    starts_with_space: bool = False
    """The tokenizer starts a text with a space that does not show. The model expects to write it."""
    markup: Markup = field(default_factory=Markup)
    parallel: bool = True
    tokens: dict[str, int] = field(default_factory=dict)
    """The markers that are special tokens."""


def write_grammar(shape: ReplyShape, tokens: Mapping[str, int]) -> tuple[str, list[str]]:
    """Also gives the string formats that are not known. Raises `ValueError` for a schema that cannot be read."""
    markup, rules = shape.markup, Rules(tokens)
    answers = []
    final = either(map(rules.marker, FINAL_HEADERS)) if markup.has_channels else ""
    space = text(" " * shape.starts_with_space)
    if shape.schema is not None:
        answers.append(f"{final} {space}? {_value(JsonValues(rules, standardized(shape.schema)))}")
    if shape.choices:
        answers.append(f"{final} {rules.terminal(f'{space} {either(map(text, shape.choices))}')}")
    if shape.regex is not None:
        matching = Strings(rules, VERBATIM).fitting({"patterns": [shape.regex]})
        answers.append(f"{final} {rules.terminal(f'{space} {matching}')}")
    if markup.calls:
        # An unbound reply has written this much of the header by the time that the grammar takes over.
        has_header = markup.has_channels and markup.bound
        header = either(map(rules.marker, (" ", f"{CHANNEL}commentary "))) if has_header else ""
        answers.append(f"{header} {_calls(rules, markup.calls, markup.tools, parallel=shape.parallel)}")
    start = either(answers)
    if markup.thinking and markup.bound:
        start = f"{_reasoning(rules, markup.thinking, is_open=markup.starts_in_reasoning)} {start}"
    return rules.grammar(start), rules.unknown_formats


def _reasoning(rules: Rules, thinking: Thinking, *, is_open: bool) -> str:
    words, closing = without(thinking.closing), rules.marker(thinking.closing)
    if thinking.closing in rules.tokens:
        rest = f"{rules.terminal(words)} {closing}"
    else:
        rest = rules.terminal(f"({words}) {closing}")
    rest += f" {rules.marker(NEXT_MESSAGE) if thinking.has_channels else regex(GAP)}"
    return rest if is_open else f"({rules.marker(thinking.opening)} {rest})?"


def _value(values: JsonValues) -> str:
    try:
        return values.rule()
    except _MALFORMED as error:
        raise ValueError(f"a keyword has a value of the wrong kind ({error})") from error


def _markup(rules: Rules, calls: CallFormat, literal: str) -> str:
    pieces = rules.pieces(literal)
    return " ".join(rules.marker(each) if each in rules.tokens else regex(calls.pattern(each)) for each in pieces)


def _calls(rules: Rules, calls: CallFormat, tools: tuple[Tool, ...], *, parallel: bool) -> str:
    call = rules.add(f"{either(_call(rules, calls, tool) for tool in tools)} {_markup(rules, calls, calls.tail)}")
    opening = ""
    if calls.marker:
        # A model may have written the marker as plain text before the grammar took over.
        opening = either(spell(each) for each in calls.openings for spell in (rules.marker, text))
        opening = f"({opening} {regex(GAP) if calls.head or calls.first else ''}){'?' if calls.bare else ''}"
    more = f"({_markup(rules, calls, calls.separator)} {call})*" if parallel and calls.separator else ""
    return f"{opening} {_markup(rules, calls, calls.first)} {call} {more} {_markup(rules, calls, calls.last)}"


def _call(rules: Rules, calls: CallFormat, tool: Tool) -> str:
    if calls.id_marker:
        naming = f"{rules.marker(tool.name + calls.id_marker)} {regex(_CALL_ID)} {rules.marker(calls.neck)}"
    else:
        naming = either(_markup(rules, calls, head + tool.name + neck) for head in calls.heads for neck in calls.necks)
    try:
        return f"{naming} {_value(NOTATIONS[calls.notation](rules, tool.schema))}"
    except ValueError as error:
        raise ValueError(f"in the parameters of {tool.name}, {error}") from error

"""Writes the grammar of a reply: its reasoning, and then JSON that fits a schema, a choice, or calls of tools."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from llguidance import LLMatcher

from dataprocessing.replies.formats import CHANNEL, FINAL_HEADERS, NEXT_MESSAGE, CallFormat, Thinking
from dataprocessing.replies.sections import GAP, Markup
from dataprocessing.schema_branches import Schema
from dataprocessing.tools import Tool
from pipelines.engine.argument_grammar import GemmaArguments, PythonArguments, XmlArguments
from pipelines.engine.lark import JSON_STYLE, Rules, either, regex, text, without
from pipelines.engine.schema import all_nodes, rewrite

_CALL_ID = "[A-Za-z0-9]{9}"
_NOTATIONS: dict[str, type[XmlArguments | GemmaArguments | PythonArguments]] = {
    "xml": XmlArguments,
    "gemma": GemmaArguments,
    "python": PythonArguments,
}


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    schema: Schema | None = None
    choices: tuple[str, ...] = ()
    markup: Markup = field(default_factory=Markup)
    parallel: bool = True
    tokens: dict[str, int] = field(default_factory=dict)
    """The markers that are special tokens."""


def write_grammar(shape: ReplyShape, tokens: Mapping[str, int], *, lenient: bool) -> tuple[str, list[str]]:
    """Also gives the keywords that it does not enforce, apart from those that llguidance warns of."""
    markup, rules = shape.markup, Rules(tokens, lenient=lenient)
    answers = []
    final = either(map(rules.spelled, FINAL_HEADERS)) if markup.has_channels else ""
    if shape.schema is not None:
        schema = rewrite(copy.deepcopy(shape.schema))
        if not (markup.calls or markup.thinking):
            overrides = JSON_STYLE | {"lenient": lenient}
            return LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=overrides), []
        answers.append(f"{final} {rules.json(schema)}")
    if shape.choices:
        answers.append(f"{final} {rules.add(either(map(text, shape.choices)), terminal=True)}")
    if markup.calls:
        # An unbound reply has written this much of the header by the time that the grammar takes over.
        has_header = markup.has_channels and markup.bound
        header = either(map(rules.spelled, (" ", f"{CHANNEL}commentary "))) if has_header else ""
        answers.append(f"{header} {_calls(rules, markup.calls, markup.tools, parallel=shape.parallel)}")
    start = either(answers)
    if markup.thinking and markup.bound:
        start = f"{_reasoning(rules, markup.thinking, is_open=markup.starts_in_reasoning)} {start}"
    return rules.grammar(start), rules.unenforced


def _reasoning(rules: Rules, thinking: Thinking, *, is_open: bool) -> str:
    words, closing = f"/(?s:.*)/ & {without(thinking.closing)}", rules.spelled(thinking.closing)
    if thinking.closing in rules.tokens:
        rest = f"{rules.add(words, terminal=True)} {closing}"
    else:
        rest = rules.add(f"({words}) {closing}", terminal=True)
    rest += f" {rules.spelled(NEXT_MESSAGE) if thinking.has_channels else regex(GAP)}"
    return rest if is_open else f"({rules.spelled(thinking.opening)} {rest})?"


def _calls(rules: Rules, calls: CallFormat, tools: tuple[Tool, ...], *, parallel: bool) -> str:
    call = rules.add(f"{either(_call(rules, calls, tool) for tool in tools)} {rules.spelled(calls.tail)}")
    opening = ""
    if calls.marker:
        # A model may have spelled the marker out before the grammar took over.
        opening = either(dict.fromkeys(spell(each) for each in calls.openings for spell in (rules.spelled, text)))
        opening = f"({opening} {regex(GAP) if calls.head or calls.first else ''}){'?' if calls.bare else ''}"
    more = f"({rules.spelled(calls.separator)} {call})*" if parallel and calls.separator else ""
    return f"{opening} {rules.spelled(calls.first)} {call} {more} {rules.spelled(calls.last)}"


def _call(rules: Rules, calls: CallFormat, tool: Tool) -> str:
    if calls.id_marker:
        naming = f"{rules.spelled(tool.name + calls.id_marker)} {regex(_CALL_ID)} {rules.spelled(calls.neck)}"
    else:
        naming = either(rules.spelled(head + tool.name + neck) for head in calls.heads for neck in calls.necks)
    try:
        schema = rewrite({**copy.deepcopy(tool.parameters), "type": "object"})
        _drop_hard_patterns(schema, rules)
        if calls.notation == "json":
            return f"{naming} {rules.json(schema)}"
        return f"{naming} {_NOTATIONS[calls.notation](rules, schema).rule()}"
    except (ValueError, TypeError, AttributeError, KeyError) as error:  # A keyword's value is of the wrong kind.
        raise ValueError(f"the parameters of {tool.name} cannot be read: {error}") from error


def _drop_hard_patterns(schema: Schema, rules: Rules) -> None:
    """Users seldom wrote their tools' schemas, so one look-ahead should not cost them all their tools."""
    for node in all_nodes(schema):
        if isinstance(pattern := node.get("pattern"), str):
            alone = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
            if LLMatcher.validate_grammar(alone):
                del node["pattern"]
                rules.unenforced.append("pattern")

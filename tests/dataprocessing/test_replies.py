"""Replies that transformers renders with published templates are read back as what they were made from."""

import itertools
import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from dataprocessing.replies.formats import call_format, thinking_format
from dataprocessing.replies.parser import MarkupParser
from dataprocessing.replies.sections import Markup
from dataprocessing.tools import Tool
from tests.support.agents import GEMMA, GPT_OSS, LFM2, LLAMA, QWEN3, QWEN_XML, TEMPLATES, record
from tests.support.packages import chat_template

MARKUP = [
    *{marker for markers in TEMPLATES.values() for marker in markers},
    *("\n</parameter>\n", "<parameter=code>\n", "</function>", "<function=run>", '{"name": "run"', "call:run{"),
]
AWKWARD = [
    '"',
    "'",
    "\\",
    '\\"',
    "\n",
    "\n\n",
    "    ",
    "\t",
    "{",
    "}",
    "[",
    "]",
    ",",
    ":",
    "日本語",
    "👍🏽",
    "1",
    "null",
]
TEXTS = st.lists(st.sampled_from(AWKWARD + sorted(MARKUP)) | st.text(max_size=3), max_size=6).map("".join)
NUMBERS = st.integers(-(10**9), 10**9) | st.floats(-1e9, 1e9)
VALUES = st.recursive(
    TEXTS | NUMBERS | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "b_c", "é"]), inner, max_size=2),
    max_leaves=4,
)
ARGUMENTS = st.fixed_dictionaries(
    {}, optional={"code": TEXTS, "count": NUMBERS, "dry": st.booleans(), "rows": st.lists(VALUES, max_size=2)}
)
KINDS = {"code": "string", "count": "number", "dry": "boolean", "rows": "array"}
SCHEMA = record(**{key: {"type": kind, "description": key} for key, kind in KINDS.items()})
TOOLS = (Tool("run", SCHEMA), Tool("run-all", SCHEMA))
CALLS = st.lists(st.tuples(st.sampled_from(["run", "run-all"]), ARGUMENTS), min_size=1, max_size=2)


def rendered(name, calls, **fields):
    """The text that the template has in the assistant's turn."""
    spelled = [{"id": "abcDEF123", "type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
    question, reply = {"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": spelled}

    def render(*messages, **settings):
        source, tools = chat_template(name).read_text(), [tool.declaration() for tool in TOOLS]
        settings |= {"bos_token": "<s>", "eos_token": "</s>", "enable_thinking": True}
        return render_jinja_template([list(messages)], tools, chat_template=source, **settings)[0][0]

    prompt, whole = render(question, add_generation_prompt=True), render(question, reply | fields)
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt), prompt.endswith("<think>\n")


def parse(name, pieces, *, starts_in_reasoning=False):
    source = chat_template(name).read_text()
    formats = {"thinking": thinking_format(source), "calls": call_format(source)}
    parser = MarkupParser(Markup(**formats, tools=TOOLS, starts_in_reasoning=starts_in_reasoning))
    parts = [*itertools.chain(*map(parser.push, pieces)), *parser.flush()]
    joined = {kind: "".join(part.text for part in parts if part.kind == kind) for kind in ("reasoning", "text")}
    calls = []
    for kind, text in parts:
        if kind == "call":
            called, arguments = text, ""
        elif kind == "arguments":
            arguments += text
        elif kind == "call_end":
            calls.append((called, json.loads(arguments)))
    return joined["reasoning"], joined["text"], calls


def cuttings(text):
    """Whole, by characters, and in two at each place."""
    return [[text], list(text), *([text[:at], text[at:]] for at in range(1, len(text)))]


def is_ambiguous(name, calls):
    """These notations have no escapes, so a string cannot hold its own end along with what may follow that."""
    if name == GEMMA:
        return any(json.dumps(f'<|"|>{after}')[1:-1] in json.dumps(calls) for after in ",}]")
    ends = ("\n</parameter>\n<parameter=", "\n</parameter>\n</function>\n</tool_call>")
    is_xml = name in (QWEN_XML, "Qwen3-Coder")
    return is_xml and any(end in f"{arguments.get('code')}\n" for _, arguments in calls for end in ends)


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=20)
@given(calls=CALLS, cuts=st.lists(st.integers(0, 300)))
def test_calls_parse_back_however_the_stream_is_cut(name, calls, cuts):
    calls = calls[:1] if name == LLAMA else calls
    assume(not is_ambiguous(name, calls))
    text, is_open = rendered(name, calls)
    at_random = [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    for pieces in [*cuttings(text), at_random]:
        assert parse(name, pieces, starts_in_reasoning=is_open) == ("", "", calls)


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_piece_of_markup_can_be_an_argument(name):
    for markup in MARKUP:
        calls = [("run", {"code": f"  a{markup} b\n"})]
        text, is_open = rendered(name, calls)
        assert parse(name, text, starts_in_reasoning=is_open) == ("", "", calls)


@pytest.mark.parametrize(("name", "answer"), [(QWEN3, "One moment."), (QWEN_XML, "One moment."), (GEMMA, "")])
def test_reasoning_comes_apart(name, answer):
    calls, thought = [("run", {"count": 2})], 'I could write <tool_call>\n{"name": "run"}.\n\nSo: 2.'
    text, is_open = rendered(name, calls, reasoning_content=thought, content=answer)
    for pieces in cuttings(text):
        assert parse(name, pieces, starts_in_reasoning=is_open) == (thought, answer, calls)


@pytest.mark.parametrize("name", TEMPLATES)
def test_talk_of_the_markup_stays_text(name):
    source, (call, _) = chat_template(name).read_text(), rendered(name, [("run", {})])
    marker = call_format(source).marker
    call = call[call.find(marker) :] if marker in call else call
    for text in (f"The tag {marker} opens a call, <think> a thought. ", f"So:\n```\n{call}\n```\n", f"As `{call[:30]}"):
        for pieces in cuttings(text):
            assert parse(name, pieces) == ("", text, [])


def test_other_json_is_an_answer_to_llama():
    assert parse(LLAMA, '{"name": "Rome", "age": 3}') == ("", '{"name": "Rome", "age": 3}', [])
    assert parse(LLAMA, '<|python_tag|>{"type": "function", "name": "run", "parameters": {}}')[2] == [("run", {})]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_that_is_cut_never_ends(name):
    text, is_open = rendered(name, [("run", {"code": "print(1)"})])
    for end in range(text.index("(1)") + 3):
        assert parse(name, [text[:end]], starts_in_reasoning=is_open)[2] == []


def test_a_call_in_channels_as_the_template_writes_it():
    @settings(max_examples=20)
    @given(CALLS)
    def check(calls):
        text, _ = rendered(GPT_OSS, calls[:1], thinking="So.")
        for pieces in cuttings(text.removesuffix("<|call|>")):
            assert parse(GPT_OSS, pieces) == ("So.", "", calls[:1])

    check()


THOUGHT = "<|channel|>analysis<|message|>Use to=functions.run <|end<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "answer", "calls"),
    [
        ("<|channel|>final<|message|>It is <b>so</b>.", "It is <b>so</b>.", []),
        ("<|channel|>final <|constrain|>json<|message|>{}", "{}", []),
        ("<|channel|>fin", "", []),
        ("Without a header", "Without a header", []),
        (
            '<|channel|>commentary to=functions.run-all <|constrain|>json<|message|>{"code": "<|end|>"}',
            "",
            [("run-all", {"code": "<|end|>"})],
        ),
        (
            "<|channel|>commentary<|message|>A plan.<|end|>"
            "<|start|>assistant<|channel|>commentary<|message|>More.<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.run<|message|>{}",
            "A plan.\n\nMore.",
            [("run", {})],
        ),
        ('<|channel|>commentary to=functions.run json<|message|>{"code": "', "", []),
    ],
)
def test_channels(text, answer, calls):
    for pieces in cuttings(THOUGHT + text):
        assert parse(GPT_OSS, pieces) == ("Use to=functions.run <|end", answer, calls)


@settings(max_examples=30)
@given(CALLS, st.sampled_from([repr, json.dumps]))
def test_calls_in_pythons_notation(calls, spell):
    assume(not any(escape in spell(calls) for escape in ("\\x", "\\U")))  # The grammar allows only JSON's escapes.
    written = (f"{name}({', '.join(f'{key}={spell(value)}' for key, value in given.items())})" for name, given in calls)
    for pieces in cuttings(f"So.<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"):
        assert parse(LFM2, pieces) == ("", "So.", calls)


def test_calls_in_pythons_notation_as_the_template_writes_them():
    calls = [("run", {"code": 'a, b="c")', "dry": True, "rows": [1.5, None, {"a": "b"}]}), ("run-all", {})]
    for pieces in cuttings(rendered(LFM2, calls, thinking="Hm.")[0]):
        assert parse(LFM2, pieces) == ("Hm.", "", calls)

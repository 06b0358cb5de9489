"""How each family of chat templates marks reasoning and tool calls. Grammars and parsers both come from these rows."""

import re
from dataclasses import dataclass, replace
from typing import Literal

Notation = Literal["json", "xml", "gemma", "python"]
SPACE = r"(?:[ \t]{0,2}|(?:\r?\n){1,2}[ \t]{0,64})"
"""What may stand around JSON's punctuation. Without a bound, a small model never stops making white space."""
_LOOSE_PLACES = re.compile(r'\s++(?!\w)|(?<=[{\[])(?=["{]|$)|(?<![A-Z])(?=[}\]])|(?<=")(?=[:,])')


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str
    markers: tuple[str, ...]
    """The parts of those that a tokenizer may have as single tokens."""
    has_channels: bool = False
    """A reply is several messages, each with a header that says what it is; see `channels.py`."""
    spacing: tuple[str, str] = ("", "")
    """What a model writes before and after the closing."""


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A reply's calls are: `marker`, `first`, the calls with `separator` between them, and `last`.

    A call is: `head`, the tool's name, perhaps an id, `neck`, the arguments, and `tail`.
    """

    marker: str = ""
    other_marker: str = ""
    first: str = ""
    head: str = ""
    other_head: str = ""
    id_marker: str = ""
    neck: str
    other_necks: tuple[str, ...] = ()
    notation: Notation = "json"
    tail: str = ""
    separator: str | None = None
    """None if a reply has only one call."""
    last: str = ""
    markers: tuple[str, ...] = ()
    """The further parts that a tokenizer may have as single tokens."""
    endings: tuple[str, ...] = ()
    """Tokens that end a turn with calls."""
    bare: bool = False
    """The marker is optional, so calls can only start the answer."""
    short_ids: bool = False
    """The template takes only call ids of nine letters and digits."""

    @property
    def openings(self) -> tuple[str, ...]:
        return (self.marker, self.other_marker) if self.other_marker else (self.marker,)

    @property
    def heads(self) -> tuple[str, ...]:
        return (self.head, self.other_head) if self.other_head else (self.head,)

    @property
    def necks(self) -> tuple[str, ...]:
        return self.neck, *self.other_necks

    def pattern(self, literal: str) -> str:
        """A regular expression for one of its texts. Around JSON and Python, the white space is the model's choice."""
        pieces = _LOOSE_PLACES.split(literal) if self.notation in ("json", "python") else [literal]
        return SPACE.join(re.sub(r"[\\.*+?|^$(){}\[\]]", r"\\\g<0>", piece) for piece in pieces)

    @property
    def before_name(self) -> tuple[str, ...]:
        """The texts that a tool's name may follow."""
        if self.head:
            return self.heads
        return tuple(filter(None, (self.first or self.marker, self.separator)))


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
_TAG, _END_TAG = "<tool_call>", "</tool_call>"
_CALLS, _ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


def _listed(marker: str, *, short_ids: bool = False) -> CallFormat:
    return CallFormat(
        marker=marker, first="[", head=_NAME, neck=_ARGUMENTS, tail="}", separator=", ", last="]", short_ids=short_ids
    )


def _mistral(id_marker: str) -> CallFormat:
    return CallFormat(
        marker=_CALLS, id_marker=id_marker, neck=_ARGS, separator=_CALLS, markers=(_ID, _ARGS), short_ids=True
    )


TAGGED_JSON = CallFormat(
    marker=_TAG, head=_NAME, neck=_ARGUMENTS, tail=f"}}\n{_END_TAG}", separator=f"\n{_TAG}\n", markers=(_END_TAG,)
)
PLAIN_JSON = CallFormat(head=_NAME, neck=_ARGUMENTS, tail="}", bare=True)
"""For a call that is forced on a model without a format of its own."""
_QWEN_XML = CallFormat(
    marker=_TAG,
    head="<function=",
    neck=">\n",
    notation="xml",
    tail=f"</function>\n{_END_TAG}",
    separator=f"\n{_TAG}\n",
    markers=(_END_TAG,),
)
_GEMMA = CallFormat(
    marker="<|tool_call>",
    head="call:",
    neck="",
    notation="gemma",
    tail="<tool_call|>",
    separator="<|tool_call>",
    markers=("<tool_call|>", '<|"|>'),
    endings=("<|tool_response>",),
)
_LLAMA = CallFormat(
    marker="<|python_tag|>",
    head=_NAME,
    other_head='{"type": "function", "name": "',
    neck='", "parameters": ',
    tail="}",
    endings=("<|eom_id|>",),
    bare=True,
)
_LFM2 = CallFormat(
    marker="<|tool_call_start|>",
    first="[",
    neck="(",
    notation="python",
    tail=")",
    separator=", ",
    last="]<|tool_call_end|>",
    markers=("<|tool_call_end|>",),
)

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
NEXT_MESSAGE = f"{START}assistant"
_CONTENT_TYPES = ("", " json", f" {CONSTRAIN}json", f"{CONSTRAIN}json")
FINAL_HEADERS = tuple(f"{CHANNEL}final{kind}{MESSAGE}" for kind in _CONTENT_TYPES)
# The recipient comes before the channel or after it.
_ADDRESSED = tuple(channel + kind + MESSAGE for channel in ("", f"{CHANNEL}commentary") for kind in _CONTENT_TYPES)
_GPT_OSS = CallFormat(
    marker="to=", head="functions.", neck=_ADDRESSED[0], other_necks=_ADDRESSED[1:], endings=("<|call|>",)
)
_CALL_FORMATS = (
    ((CHANNEL, "<|call|>", "functions."), _GPT_OSS),
    ((_LFM2.marker,), _LFM2),
    (("List of tools: ", "<|im_start|>"), _LFM2),  # Its first templates do not write calls themselves.
    (("<|tool_call>call:",), _GEMMA),
    ((_TAG, "<function=", "<parameter="), _QWEN_XML),
    ((_TAG, '"arguments'), TAGGED_JSON),
    ((_CALLS, _ID), _mistral(_ID)),
    ((_CALLS, _ARGS), _mistral("")),
    ((_CALLS,), _listed(_CALLS, short_ids=True)),
    (("<|tool_call|>",), replace(_listed("<|tool_call|>"), other_marker=_TAG)),  # Granite 3.1 writes either.
    (("<|start_header_id|>ipython", '"parameters": '), _LLAMA),
)
"""The first whose texts are all in a template counts."""
_CHANNELS = Thinking(
    f"{CHANNEL}analysis{MESSAGE}", END, (START, CHANNEL, CONSTRAIN, MESSAGE, END), True, spacing=("", NEXT_MESSAGE)
)
_THINKING = (
    Thinking("<think>", "</think>", ("<think>", "</think>"), spacing=("\n", "\n\n")),
    Thinking("<|channel>thought\n", "<channel|>", ("<|channel>", "<channel|>")),
    Thinking("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]")),
)


def call_format(template: str) -> CallFormat | None:
    return next((found for signs, found in _CALL_FORMATS if all(sign in template for sign in signs)), None)


def thinking_format(template: str) -> Thinking | None:
    if _CHANNELS.opening in template:  # Other families use some of its markers.
        return _CHANNELS
    return next((found for found in _THINKING if any(marker in template for marker in found.markers)), None)

"""Renders a conversation with a model's chat template, in a sandbox: templates come from strangers."""

import functools
import json
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Name, Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from dataprocessing.errors import InputError

_RESERVED = frozenset(("messages", "tools", "add_generation_prompt"))
_CONTINUATION = "CONTINUE_HERE_7f3a9c "
"""Marks the end of a final message. Its space shows whether the template trims the message."""
_STAND_IN = "7304918265{}5628194037"


class BrokenTemplateError(InputError):
    def __init__(self, fault: str) -> None:
        super().__init__(f"the model's chat template is broken ({fault}); send a raw prompt instead")
        self.fault = fault


class RefusedMessagesError(InputError):
    pass


class PromptTooLongError(InputError):
    pass


class _GenerationTag(Extension):
    """Templates mark the assistant's words for training; here the mark means nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, **options: Any) -> str:
    options.setdefault("ensure_ascii", False)
    return json.dumps(value, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], limit: int = sys.maxsize) -> None:
        """Rendering stops past `limit` characters, since a template may repeat what it is given."""
        self._limit = limit
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            tree = sandbox.parse(source)
            self.names = frozenset(node.name for node in tree.find_all(Name) if node.ctx == "load")
            """The variables that it reads."""
            self._template = sandbox.from_string(tree, {**special_tokens, **names})
        except jinja2.TemplateSyntaxError as error:
            raise BrokenTemplateError(f"line {error.lineno}: {error.message}") from error

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        opens_reply: bool = True,
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The text to which the assistant's next turn is appended. The messages have been checked."""
        variables = variables or {}
        if reserved := _RESERVED & variables.keys():
            raise InputError(f"{min(reserved)} cannot be given as a template variable")
        given = {"messages": messages, "add_generation_prompt": opens_reply, "tools": list(tools) or None}
        pieces, size = [], 0
        try:
            for piece in self._template.generate({"documents": None, **variables, **given}):
                pieces.append(piece)
                if (size := size + len(piece)) > self._limit:
                    break
        except Exception as error:  # A template is a program, and may raise anything.
            raise RefusedMessagesError(f"the model's chat template refused these messages: {error}") from error
        if size > self._limit:
            raise PromptTooLongError(f"the conversation has over {self._limit} characters")
        return "".join(pieces)

    def dropped(self, messages: Sequence[Mapping[str, Any]], **settings: Any) -> set[int]:
        """The places of the messages whose text it would not show. A turn with calls is shown by those."""
        wanted = {
            at for at, message in enumerate(messages) if message["content"].strip() and "tool_calls" not in message
        }
        return wanted - set(self._shown(messages, wanted, settings))

    @functools.cached_property
    def takes_late_instructions(self) -> bool:
        """Whether it shows a system message where it stands. Others refuse it, drop it or move it to the start."""
        roles = ("system", "user", "assistant", "system", "user", "system")
        places = range(len(roles))
        try:
            return self._shown([{"role": role} for role in roles], places, {}) == list(places)
        except RefusedMessagesError:
            return False

    def _shown(
        self, messages: Sequence[Mapping[str, Any]], wanted: Collection[int], settings: Mapping[str, Any]
    ) -> list[int]:
        """Those of the wanted places whose text it shows, in its order."""
        probes = [
            {**each, "content": _STAND_IN.format(at)} if at in wanted else each for at, each in enumerate(messages)
        ]
        return list(map(int, re.findall(_STAND_IN.format(r"(\d{1,9}?)"), self.render(probes, **settings))))

    def render_unfinished(self, messages: Sequence[Mapping[str, Any]], **settings: Any) -> str:
        """The text up to the end of the final message's content, for the model to go on from."""
        *earlier, final = messages
        marked = {**final, "content": final["content"] + _CONTINUATION}
        text = self.render([*earlier, marked], opens_reply=False, **settings)
        before, found, after = text.rpartition(_CONTINUATION.strip())
        if not found:
            raise InputError("the model's chat template drops the final message, so it cannot be continued")
        return before if after.startswith(" ") else before.rstrip()

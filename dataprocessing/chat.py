"""Renders a conversation with a model's chat template, in a sandbox: templates come from strangers."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from dataprocessing.errors import InputError
from dataprocessing.tokenizer import check_text

Message = Mapping[str, str]


class BrokenTemplateError(InputError):
    def __init__(self, fault: str) -> None:
        super().__init__(f"the model's chat template is broken ({fault}); send a raw prompt instead")
        self.fault = fault


def check_messages(messages: Sequence[Message]) -> None:
    for message in messages:
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise InputError("each message needs a 'role' and a 'content'")
        check_text(message["role"])
        check_text(message["content"])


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
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = sandbox.from_string(source, {**special_tokens, **names})
        except jinja2.TemplateSyntaxError as error:
            raise BrokenTemplateError(f"line {error.lineno}: {error.message}") from error

    def render(self, messages: Sequence[Mapping[str, object]], *, opens_reply: bool = True) -> str:
        """The text to which the assistant's next turn is appended. The messages have been checked."""
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=opens_reply, tools=None, documents=None
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"the model's chat template refused these messages: {error}") from error

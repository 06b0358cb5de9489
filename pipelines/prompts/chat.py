"""From a conversation and its options to a prompt's text, and to what the reply may hold."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dataprocessing import conversation
from dataprocessing.chat import ChatTemplate, RefusedMessagesError
from dataprocessing.control_tokens import ControlTokens, unmarked
from dataprocessing.conversation import Message
from dataprocessing.replies import response_template
from dataprocessing.replies.formats import MESSAGE, NEXT_MESSAGE, PLAIN_JSON, call_format, thinking_format
from dataprocessing.replies.parser import MarkupParser, ReplyParser
from dataprocessing.replies.sections import Markup
from dataprocessing.tools import Toolset
from pipelines.errors import OptionError, PipelinesError
from pipelines.models.base import PipelineModel
from pipelines.options import GenerationOptions
from pipelines.prompts.reasoning import EFFORT, SWITCH, Efforts

_KEEPING_REASONING = {
    **dict.fromkeys(("preserve_thinking", "preserved_thinking", "keep_past_thinking"), True),
    **dict.fromkeys(("clear_thinking", "drop_thinking", "truncate_history_thinking"), False),
}
"""With these, templates leave earlier turns as they were when the user speaks again."""
_NO_CALLS = "\n\nAnswer in words now, without calling a tool."
"""After a question, a ban alone makes a model spell its call in another way. After a result, this would distract it."""
_MOST_REPORTED = 16
_log = logging.getLogger("pipelines")


@dataclass(frozen=True)
class ChatPrompt:
    marked: str
    """The text, with marks in the control tokens that users spelled."""
    control_tokens: ControlTokens
    markup: Markup
    new_parser: Callable[[], ReplyParser] | None
    """None if the whole reply is its answer."""
    markers: Sequence[str] | None
    """The special tokens that the parser has to see; None for all."""
    ignored: tuple[str, ...]
    """The options that this template has no use for."""
    messages: Sequence[Message]
    """As they were given."""
    reasoning_budget: int | None = None
    banned: Sequence[str] = ()
    """The tokens that would mark a call which is not allowed."""

    @property
    def text(self) -> str:
        return unmarked(self.marked)

    def ids(self) -> list[int]:
        return self.control_tokens.encode(self.marked)


class ChatFormat:
    """One of a model's chat templates, and the markup that it shows."""

    def __init__(self, model: PipelineModel, source: str, limit: int) -> None:
        self._name, self._source = model.bundle.name, source
        self._template = ChatTemplate(source, model.tokenizer.special_tokens, limit)
        self._control_tokens = ControlTokens(model.tokenizer, source)
        self._special_tokens = {model.tokenizer.decode([each]) for each in model.tokenizer.special_ids}
        self._usual_variables = model.options.chat_template_kwargs or {}
        self._thinking = thinking_format(source)
        self._has_channels = self._thinking is not None and self._thinking.has_channels
        self._efforts = Efforts(self._template, has_channels=self._has_channels)
        self._shows_tools = "tools" in self._template.names
        self._calls = call_format(source) if self._shows_tools else None
        self._call_tokens: Sequence[str] = ()
        if self._calls and not self._calls.bare and model.tokenizer.token_id(self._calls.marker) is not None:
            self._call_tokens = (*self._calls.openings, *self._calls.markers)
        own = None if model.options.chat_template else model.bundle.contents.response_template
        is_needed = (
            own and not self._has_channels and not response_template.is_covered(own, self._thinking, self._calls)
        )
        self._response_template = own if is_needed else None

    def read(self, messages: Sequence[Any]) -> list[Message]:
        return conversation.read_messages(messages, short_ids=bool(self._calls and self._calls.short_ids))

    def prompt(self, given: list[Message], options: GenerationOptions, toolset: Toolset) -> ChatPrompt:
        banned = self._call_tokens if toolset.shown and not toolset.allowed else ()
        if not (toolset.allowed or banned):  # Nothing could keep the model from calling the tools that it sees.
            toolset = Toolset()
        markup = self._markup(toolset, has_schema=options.answer_form is not None)
        as_text = self._control_tokens.as_text
        variables = {
            name: value if name.endswith("_token") else as_text(value)
            for name, value in self._variables(options, given, toolset).items()
        }
        tools = [as_text(tool.declaration()) for tool in toolset.shown]
        settings: dict[str, Any] = {"tools": tools, "variables": variables}
        messages = list(map(self._as_text, given))
        is_asked = messages[-1]["role"] == "user" and not options.continue_final_message
        if banned and is_asked and options.answer_form is None:
            messages[-1] = messages[-1] | {"content": messages[-1]["content"] + _NO_CALLS}
        messages = self._as_template_takes(messages, toolset)
        try:
            messages = self._with_none_dropped(messages, settings)
        except RefusedMessagesError:
            messages = self._with_none_dropped(conversation.with_every_turn_answered(messages), settings)
        if options.continue_final_message:
            if markup.bound:
                raise OptionError(
                    "continue_final_message", "does not go with a JSON schema, choices or a required tool call"
                )
            if "tool_calls" in messages[-1]:
                raise OptionError("continue_final_message", "does not go with a message that has tool calls")
            text = self._template.render_unfinished(messages, **settings)
        else:
            text = self._template.render(messages, opens_reply=options.add_generation_prompt is not False, **settings)
        begun = messages[-1]["content"] if options.continue_final_message else ""
        text, markup = self._with_reasoning(text, begun, markup, declined=options.reasoning_effort == "none")

        own = None if markup.bound else self._response_template
        ignored = self._ignored(options, may_think=markup.thinking is not None, can_close=not own)
        for name in ignored:
            _warn_once(self._name, name)
        if own:
            parser = functools.partial(response_template.TemplateParser, own, unmarked(text), toolset)
            response_template.check_tools(toolset)
            parser()  # A broken template is found here, and transformers is not imported during a step.
            return ChatPrompt(text, self._control_tokens, Markup(), parser, None, ignored, given, banned=banned)
        has_parts = markup.thinking or markup.calls
        return ChatPrompt(
            text,
            self._control_tokens,
            markup,
            functools.partial(MarkupParser, markup) if has_parts else None,
            markup.markers,
            ignored,
            given,
            self._budget(options) if markup.thinking else None,
            banned,
        )

    def _markup(self, toolset: Toolset, *, has_schema: bool) -> Markup:
        markup = Markup(tools=toolset.allowed, bound=toolset.required or has_schema)
        if not toolset.allowed:
            return markup
        if self._calls and has_schema and not toolset.required:  # Only the marker tells a call from the answer's JSON.
            return replace(markup, calls=replace(self._calls, bare=False))
        if self._calls or toolset.required:
            return replace(markup, calls=self._calls or PLAIN_JSON)
        if not self._shows_tools:
            fault = "has no place for tools"
        elif has_schema or not response_template.has_calls(self._response_template or {}):
            fault = "writes calls in a format that is not known"
        else:
            return markup
        raise OptionError(
            "tools",
            f"cannot be left to {self._name}, whose chat template {fault}; force a call with tool_choice, "
            "or use another model or --chat-template",
        )

    def _as_text(self, message: Message) -> Message:
        """An assistant's text may open with its reasoning, and spell out calls where those take no special token."""
        marked: Message = self._control_tokens.as_text(message)
        if message["role"] != "assistant" or self._has_channels:
            return marked
        own = set(Markup(calls=self._calls).markers) - self._special_tokens
        if self._thinking and message["content"].lstrip().startswith(self._thinking.opening.rstrip()):
            own |= set(self._thinking.markers)
        return marked | {"content": self._control_tokens.as_text(message["content"], markup=own)}

    def _with_none_dropped(self, messages: list[Message], settings: dict[str, Any]) -> list[Message]:
        if [message["role"] for message in messages] == ["user"]:
            return messages
        while dropped := self._template.dropped(messages, **settings):
            if roles := {messages[at]["role"] for at in dropped} - {"system", "tool"}:
                raise PipelinesError(
                    f"the chat template of {self._name} would drop a message of the role {min(roles)!r}"
                )
            messages = conversation.with_dropped_ones_joined(messages, dropped)
        return messages

    def _as_template_takes(self, messages: list[Message], toolset: Toolset) -> list[Message]:
        if "tool_calls" not in self._source:
            written = self._calls if self._calls and self._calls.notation in ("json", "python") else PLAIN_JSON
            messages = conversation.with_calls_as_text(messages, written)
        if "message.thinking" in self._source:
            messages = conversation.with_thinking(messages)
        if any(message["role"] == "system" for message in messages[1:]) and not self._template.takes_late_instructions:
            messages = conversation.with_one_system_message(messages)
        if self._has_channels:
            messages = conversation.with_one_call_a_message(messages)
        if toolset.shown and not self._shows_tools:
            declared = [self._control_tokens.as_text(tool.declaration()) for tool in toolset.allowed]
            messages = conversation.with_tools_as_text(messages, declared)
        if any("tool_call_id" in message for message in messages) and "tool" not in self._source:
            messages = conversation.with_results_as_text(messages)
        return messages

    def _variables(self, options: GenerationOptions, messages: list[Message], toolset: Toolset) -> dict[str, Any]:
        is_agents = toolset.shown or any(message.get("reasoning_content") for message in messages)
        asked = self._efforts.variables(options.reasoning_effort)
        keeping = _KEEPING_REASONING if is_agents else {}
        return {**keeping, **self._usual_variables, **asked, **(options.chat_template_kwargs or {})}

    def _budget(self, options: GenerationOptions) -> int | None:
        if options.reasoning_budget is not None:
            return options.reasoning_budget
        return self._efforts.budget(options.reasoning_effort)

    def _ignored(self, options: GenerationOptions, *, may_think: bool, can_close: bool) -> tuple[str, ...]:
        given = {**self._usual_variables, **(options.chat_template_kwargs or {})}
        unused = [name for name in given if name not in self._template.names]
        ignored = [f"chat_template_kwargs.{name[:64]}" for name in unused[:_MOST_REPORTED]]
        effort = options.reasoning_effort
        is_met = effort is None or (not may_think if effort == "none" else may_think and can_close)
        if not is_met and self._template.names.isdisjoint((SWITCH, EFFORT)):
            ignored.append(EFFORT)
        if options.reasoning_budget is not None and not can_close:
            ignored.append("reasoning_budget")
        return tuple(ignored)

    def _with_reasoning(self, text: str, begun: str, markup: Markup, *, declined: bool) -> tuple[str, Markup]:
        """The prompt's end says whether the reply is within its reasoning, past it, or free to start some."""
        if (thinking := self._thinking) is None:
            return text, markup
        if thinking.has_channels:
            if begun or text.endswith(MESSAGE):  # The reply is the rest of a final message.
                return text, Markup()
            skipped = thinking.opening + thinking.closing + NEXT_MESSAGE if declined else ""
            return text + skipped, replace(markup, thinking=thinking)
        opening, end = thinking.opening.rstrip(), text.rstrip()
        is_open = end.endswith(opening) or begun.rfind(opening) > begun.rfind(thinking.closing)
        if is_open and declined and not begun:  # The template has no switch.
            return f"{text}\n{thinking.closing}\n\n", markup
        if not is_open and (begun or end.endswith(thinking.closing)):
            return text, markup
        return text, replace(markup, thinking=thinking, starts_in_reasoning=is_open)


@functools.lru_cache(256)
def _warn_once(model: str, option: str) -> None:
    _log.warning("The chat template of %s has no use for %r, so that is ignored.", model, option)

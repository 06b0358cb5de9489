"""Anthropic's Messages protocol. A block's `type` says which of its fields it uses."""

import re
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

import fastapi
import msgspec
from pydantic import Field, field_validator
from starlette.responses import Response

from pipelines.engine.request import Request
from pipelines.options import MESSAGES_ROUTE
from pipelines.serve import blocks, fields
from pipelines.serve.blocks import TEXT_PARTS, Block, BlockWriter, Conversation, Format
from pipelines.serve.exchange import Exchange
from pipelines.serve.fields import NOTHING_STORED, WITHOUT_EFFECT, Length, Stop, Strict
from pipelines.serve.http.errors import ERROR_FORMATS, ApiError, ErrorFormat
from pipelines.serve.http.responses import Json, documented, sse_event
from pipelines.serve.settings import MAX_STOPS
from pipelines.serve.toolbox import Toolbox

router = fastapi.APIRouter()

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
"""Claude Code starts its system prompt with a line that is not for the model, and changes between runs."""
_REMINDER = "<system-reminder>"
_PINGS_A_DELTA = 48
"""Claude Code gives up after ten minutes of pings alone. Other clients expect few deltas, so one is sent seldom."""


class ContentBlock(Strict):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str | None = None
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: "Blocks" = ""
    is_error: bool = False
    source: "DocumentSource | str" = ""
    title: str = ""
    context: str = ""
    tool_name: str = ""
    tool: dict[str, Any] = Field(default_factory=dict)
    signature: str | None = WITHOUT_EFFECT
    citations: list[Any] | dict[str, Any] | None = Field(default=None, description="None are made.")
    cache_control: dict[str, Any] | None = WITHOUT_EFFECT


Blocks = str | Annotated[list[ContentBlock], Field(fail_fast=True)]


class DocumentSource(Strict):
    type: str
    data: str = ""
    content: Blocks = ""
    media_type: str | None = WITHOUT_EFFECT


class Turn(Strict):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class ThinkingSettings(Strict):
    type: Literal["disabled", "enabled", "adaptive", "between_tools"]
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputSettings(Strict):
    effort: str | None = None
    format: Format | None = None


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class MessagesRequest(Conversation):
    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    system: Blocks = ""
    max_tokens: Length | None = None
    stop_sequences: list[Stop] = Field([], max_length=MAX_STOPS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingSettings = ThinkingSettings(type="disabled")
    output_config: OutputSettings = OutputSettings()
    cache_control: dict[str, Any] | None = WITHOUT_EFFECT

    _few_enough = field_validator("messages", "system", mode="before")(fields.within_message_limit)

    unsupported: ClassVar = {
        **fields.refuse("container", NOTHING_STORED),
        **fields.refuse("mcp_servers", "this server runs no tools itself"),
        **fields.refuse("output_format", "use output_config.format"),
        **fields.refuse("stop", "use stop_sequences"),
    }


@router.post(MESSAGES_ROUTE, **documented(dict, streams=True))
async def messages(body: MessagesRequest, http: fastapi.Request) -> Response:
    """Anthropic's Messages protocol, with its shape for errors."""
    exchange = Exchange(http, body, "generate")

    def make() -> Iterator[Request]:
        yield exchange.chat_request(*_translated(exchange, body))

    added = (block.tool for turn in body.messages if not isinstance(turn.content, str) for block in turn.content)
    requests = await exchange.prepare(1, make(), has_schema=bool(body.tools or body.output_config.format or any(added)))
    return await exchange.generate(requests, _Writer(requests[0], body, exchange.served.name))


@router.post(f"{MESSAGES_ROUTE}/count_tokens", **documented(dict))
async def count_tokens(body: MessagesRequest, http: fastapi.Request) -> Response:
    """The length of the prompt that this request would make, even if that is past the context."""
    exchange = Exchange(http, body, "generate")
    builder = exchange.served.builder

    def count() -> Json:
        messages, options = _translated(exchange, body)
        return {"input_tokens": builder.count_tokens(messages, builder.defaults.settle(options))}

    return await exchange.answer(count)


def _translated(exchange: Exchange, body: MessagesRequest) -> tuple[list[Json], Json]:
    """Its messages and its options."""
    hosted = [str(tool["type"]) for tool in body.tools if not _is_clients(tool)]
    needs_our_search = any(kind.startswith("tool_search") for kind in hosted)
    toolbox = Toolbox(map(_as_function, filter(_is_clients, body.tools)), may_defer=not needs_our_search)
    if not (messages := blocks.joined_turns(_pieces(body, toolbox))):
        raise ApiError(400, "messages has no content", param="messages")
    exchange.report_ignored(f"tools.{kind}" for kind in hosted)
    _put_opening_instructions_first(messages)
    return messages, _options(body, toolbox)


def _put_opening_instructions_first(messages: list[Json]) -> None:
    """This protocol has them follow the user's first turn. Before it, they are a prefix that other tasks share."""
    at = int(messages[0]["role"] == "system")
    if [message["role"] for message in messages[at : at + 2]] == ["user", "system"]:
        messages.insert(at, messages.pop(at + 1))


def _is_clients(tool: Json) -> bool:
    """Any other would have to run on the server."""
    return tool.get("type") in (None, "custom")


def _as_function(tool: Json) -> Json:
    same = {name: tool.get(name) for name in ("name", "description", "defer_loading")}
    return same | {"parameters": tool.get("input_schema")}


def _pieces(body: MessagesRequest, toolbox: Toolbox) -> Iterator[tuple[str, Json]]:
    if system := _BILLING_HEADER.sub("", _joined_text(body.system, toolbox)):
        yield "system", {"content": system}
    for turn in body.messages:
        content = [ContentBlock(type="text", text=turn.content)] if isinstance(turn.content, str) else turn.content
        if not content and turn.role == "assistant" and turn is not body.messages[-1]:  # A reply may be empty.
            yield "assistant", {}
        for block in _with_reminders_in_results(content):
            match turn.role, block.type:
                case "assistant", "thinking" | "redacted_thinking":
                    yield "assistant", {"reasoning_content": block.thinking}
                case "assistant", "tool_use":
                    yield "assistant", blocks.call_message(block.id, block.name, block.input)
                case "user", "tool_result":
                    result = ("Error: " if block.is_error else "") + _joined_text(block.content, toolbox)
                    yield "tool", {"tool_call_id": block.tool_use_id, "content": result}
                case _:
                    yield turn.role, {"content": _text_of(block, toolbox)}


def _with_reminders_in_results(content: Sequence[ContentBlock]) -> list[ContentBlock]:
    """As a turn of the user, a reminder would make some templates drop the reasoning before it."""
    kept: list[ContentBlock] = []
    for block in content:
        if kept and kept[-1].type == "tool_result" and block.text.startswith(_REMINDER):
            if isinstance(result := kept[-1].content, str):
                result = kept[-1].content = [ContentBlock(type="text", text=result)]
            result.append(block)
        else:
            kept.append(block)
    return kept


def _joined_text(content: str | Sequence[ContentBlock], toolbox: Toolbox) -> str:
    return content if isinstance(content, str) else "\n".join(_text_of(block, toolbox) for block in content)


def _text_of(block: ContentBlock, toolbox: Toolbox) -> str:
    if block.type in TEXT_PARTS:
        return block.text
    match block.type, block.tool:
        case "tool_reference", _:
            return toolbox.load(block.tool_name)
        case "tool_addition", {"type": "tool_definition", "definition": dict(definition)} if _is_clients(definition):
            return toolbox.add([_as_function(definition)])
        case "tool_addition", _:
            return toolbox.load(block.tool.get("name"))
        case "tool_removal", _:
            return toolbox.remove(block.tool.get("name"))
    match block.type, block.source:
        case "search_result", str(address):
            parts = block.title, address, _joined_text(block.content, toolbox)
        case "document", DocumentSource(type="text" | "content") as source:
            parts = block.title, block.context, source.data or _joined_text(source.content, toolbox)
        case "document", DocumentSource() as source:
            raise blocks.unreadable(f"document ({source.media_type or source.type})")
        case _:
            raise blocks.unreadable(block.type)
    return "\n".join(filter(None, parts))


def _options(body: MessagesRequest, toolbox: Toolbox) -> Json:
    choice, effort = body.tool_choice, body.output_config.effort
    variables = body.chat_template_kwargs or {}
    if body.thinking.type != "disabled":
        variables = {"enable_thinking": True} | variables
    elif effort is None or "thinking" in body.model_fields_set:
        effort = "none"  # In this protocol, a model thinks only when it is asked to.
    budgets = [each for each in (body.thinking.budget_tokens, body.thinking_token_budget) if each is not None]
    tool_choice = toolbox.choose(choice.name) if choice.type == "tool" else choice.type
    return {name: getattr(body, name) for name in ("temperature", "top_p", "top_k", "seed")} | {
        "max_new_tokens": fields.token_limit(body.max_tokens),
        "stop": body.stop_sequences or None,
        "tool_choice": "required" if tool_choice == "any" else tool_choice,
        "tools": toolbox.functions,
        "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
        "json_schema": blocks.schema_of(body.output_config.format),
        "reasoning_effort": effort,
        "reasoning_budget": min(budgets, default=None),
        "chat_template_kwargs": variables,
        "continue_final_message": body.messages[-1].role == "assistant" and bool(body.messages[-1].content),
    }


class _Writer(BlockWriter):
    def __init__(self, request: Request, body: MessagesRequest, model: str) -> None:
        super().__init__(request, streams=body.stream)
        self._envelope: Json = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._pings = 0
        self._has_shrunk = request.sampling.max_new_tokens < (body.max_tokens or 0)

    def began(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def waiting(self) -> Iterator[Json]:
        self._pings += 1
        yield {"type": "ping"}
        if self.has_begun and self._pings % _PINGS_A_DELTA == 0:
            yield self._message_delta()

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        kind, field = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Iterator[Json]:
        yield self._message_delta()
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        content = [_content(block) for block in self.blocks if not block.is_cut]
        return self._envelope | {"content": content, **self._stop(), "usage": self._usage()}

    def _message_delta(self) -> Json:
        return {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}

    def _stop(self) -> Json:
        if self.ending and self.ending.stop_string and self.ending.reason == "stop":
            return {"stop_reason": "stop_sequence", "stop_sequence": self.ending.stop_string}
        if self.ending and self.ending.reason == "length" and self._has_shrunk:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": self.ending and _STOP_REASONS[self.ending.reason], "stop_sequence": None}

    def _usage(self) -> Json:
        """Here the input's tokens leave out those that were cached."""
        usage: Json = {
            "input_tokens": self.request.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.generated_tokens,
        }
        if self.ending and self.ending.reasoning_tokens:
            usage["output_tokens_details"] = {"thinking_tokens": self.ending.reasoning_tokens}
        return usage


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": msgspec.Raw(block.text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _error(error: ApiError) -> Json:
    detail = error.detail()
    kind = _ERROR_TYPES.get(error.status, detail["type"])
    return {"type": "error", "error": {"type": kind, "message": detail["message"]}}


ERROR_FORMATS[MESSAGES_ROUTE] = ErrorFormat(_error, lambda error: sse_event(_error(error), "error"))

"""Anthropic's Messages protocol."""

import uuid
from collections.abc import Iterator

import fastapi
import msgspec
from starlette.responses import Response

from pipelines.engine.request import Request
from pipelines.options import MESSAGES_ROUTE
from pipelines.serve.protocol_schemas import ContentBlock, MessagesRequest
from pipelines.serve.protocols.blocks import (
    Block,
    BlockWriter,
    Json,
    answer,
    call_message,
    joined_text,
    joined_turns,
    schema_of,
)
from pipelines.serve.responses import ApiError, documented, json_response
from pipelines.serve.schemas import token_limit
from pipelines.serve.sequences import conversation_request, settled
from pipelines.serve.service import Service

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def add_messages_routes(router: fastapi.APIRouter, service: Service) -> None:
    def read_options(body: MessagesRequest, http: fastapi.Request) -> Json:
        tools = [
            {"name": tool.get("name"), "description": tool.get("description"), "parameters": tool.get("input_schema")}
            for tool in service.functions(http, body.tools, "custom")
        ]
        return _options(body) | {"tools": tools}

    @router.post(MESSAGES_ROUTE, **documented(dict, streams=True))
    async def messages(body: MessagesRequest, http: fastapi.Request) -> Response:
        """Anthropic's Messages protocol, with its shape for errors."""
        served, options = service.admit(body, http, "generate"), read_options(body, http)

        def make() -> Iterator[Request]:
            yield conversation_request(served, _messages(body), options)

        has_schema = bool(options["tools"]) or options["json_schema"] is not None
        (request,) = await served.prepare(http, 1, make(), has_schema=has_schema)
        return await answer(served, http, _Writer(request, served.name), streams=body.stream)

    @router.post(f"{MESSAGES_ROUTE}/count_tokens", **documented(dict))
    async def count_tokens(body: MessagesRequest, http: fastapi.Request) -> Response:
        """The length of the prompt that this request would make, even if that is past the context."""
        served, options = service.admit(body, http, "generate"), read_options(body, http)

        def count() -> Iterator[int]:
            yield served.builder.count_tokens(_messages(body), settled(served, options))

        (tokens,) = await served.preparer.prepare(http, 1, count())
        return json_response({"input_tokens": tokens})


def _messages(body: MessagesRequest) -> list[Json]:
    if not (messages := joined_turns(_pieces(body))):
        raise ApiError(400, "messages has no content", param="messages")
    return messages


def _pieces(body: MessagesRequest) -> Iterator[tuple[str, Json]]:
    if body.system:
        yield "system", {"content": joined_text(body.system)}
    for turn in body.messages:
        blocks = [ContentBlock(type="text", text=turn.content)] if isinstance(turn.content, str) else turn.content
        if not blocks and turn.role == "assistant" and turn is not body.messages[-1]:  # A reply may be empty.
            yield "assistant", {}
        for block in blocks:
            match turn.role, block.type:
                case "assistant", "thinking" | "redacted_thinking":
                    yield "assistant", {"reasoning_content": block.thinking}
                case "assistant", "tool_use":
                    yield "assistant", call_message(block.id, block.name, block.input)
                case "user", "tool_result":
                    result = ("Error: " if block.is_error else "") + joined_text(block.content)
                    yield "tool", {"tool_call_id": block.tool_use_id, "content": result}
                case _:
                    yield turn.role, {"content": joined_text([block])}


def _options(body: MessagesRequest) -> Json:
    choice, effort = body.tool_choice, body.output_config.effort
    variables = body.chat_template_kwargs or {}
    if body.thinking.type != "disabled":
        variables = {"enable_thinking": True} | variables
    elif effort is None or "thinking" in body.model_fields_set:
        effort = "none"  # In this protocol, a model thinks only when it is asked to.
    named = {"type": "function", "function": {"name": choice.name}}
    return {name: getattr(body, name) for name in ("temperature", "top_p", "top_k", "seed")} | {
        "max_new_tokens": token_limit(body.max_tokens),
        "stop": body.stop_sequences or None,
        "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
        "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
        "json_schema": schema_of(body.output_config.format),
        "reasoning_effort": effort,
        "chat_template_kwargs": variables,
        "continue_final_message": body.messages[-1].role == "assistant" and bool(body.messages[-1].content),
    }


class _Writer(BlockWriter):
    def __init__(self, request: Request, model: str) -> None:
        super().__init__(request)
        self._envelope: Json = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}

    def began(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        kind, field = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        content = [_content(block) for block in self.blocks if not block.is_cut]
        return self._envelope | {"content": content, **self._stop(), "usage": self._usage()}

    def _stop(self) -> Json:
        if self.end and self.end.stop_string and self.end.reason == "stop":
            return {"stop_reason": "stop_sequence", "stop_sequence": self.end.stop_string}
        return {"stop_reason": self.end and _STOP_REASONS[self.end.reason], "stop_sequence": None}

    def _usage(self) -> Json:
        """Here the input's tokens leave out those that were cached."""
        cached, generated = (self.end.cached_tokens, self.end.generated_tokens) if self.end else (0, 0)
        return {
            "input_tokens": self.request.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": generated,
        }


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": msgspec.Raw(block.text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}

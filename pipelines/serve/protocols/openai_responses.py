"""OpenAI's Responses protocol, without stored state."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import fastapi
import msgspec
from starlette.responses import Response

from pipelines.engine.request import Request
from pipelines.options import RESPONSES_ROUTE
from pipelines.serve.protocol_schemas import ResponsesRequest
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
from pipelines.serve.responses import ApiError, documented
from pipelines.serve.schemas import token_limit
from pipelines.serve.sequences import conversation_request
from pipelines.serve.service import Service

_NOTHING_STORED = "this server stores no responses; send the whole conversation as the input"
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMED_AS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


def add_responses_routes(router: fastapi.APIRouter, service: Service) -> None:
    @router.post(RESPONSES_ROUTE, **documented(dict, streams=True))
    async def responses(body: ResponsesRequest, http: fastapi.Request) -> Response:
        """OpenAI's Responses protocol, without stored state."""
        served = service.admit(body, http, "generate")
        service.report_ignored(http, [f"include.{name}" for name in body.include])
        tools = service.functions(http, body.tools, "function")
        schema = schema_of(body.text.format)
        if "parallel_tool_calls" not in body.model_fields_set:  # The reply repeats it.
            body.parallel_tool_calls = served.defaults.get("parallel_tool_calls", True)

        def make() -> Iterator[Request]:
            options = _options(body) | {"tools": tools, "json_schema": schema}
            yield conversation_request(served, joined_turns(_pieces(body)), options)

        (request,) = await served.prepare(http, 1, make(), has_schema=bool(tools) or schema is not None)
        return await answer(served, http, _Writer(request, body, served.name), streams=body.stream)

    @router.api_route(f"{RESPONSES_ROUTE}/{{rest:path}}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
    async def stored(rest: str) -> Response:
        raise ApiError(400, _NOTHING_STORED)


def _pieces(body: ResponsesRequest) -> Iterator[tuple[str, Json]]:
    if body.instructions:
        yield "system", {"content": body.instructions}
    if isinstance(body.input, str):
        yield "user", {"content": body.input}
        return
    for item in body.input:
        match item.type:
            case "message" if item.role:
                yield "system" if item.role == "developer" else item.role, {"content": joined_text(item.content)}
            case "reasoning":
                yield "assistant", {"reasoning_content": joined_text(item.content or item.summary)}
            case "function_call":
                yield "assistant", call_message(item.call_id, item.name, item.arguments)
            case "function_call_output":
                yield "tool", {"tool_call_id": item.call_id, "content": joined_text(item.output)}
            case "item_reference" | "message" if item.id:
                raise ApiError(400, f"an item cannot be given by its id: {_NOTHING_STORED}", param="input")
            case "message":
                raise ApiError(400, "a message in the input needs a role", param="input")
            case _:
                raise ApiError(400, f"an input item of the type {item.type!r} is not supported", param="input")


def _options(body: ResponsesRequest) -> Json:
    same = ("temperature", "top_p", "top_k", "seed", "chat_template_kwargs", "parallel_tool_calls")
    return {name: getattr(body, name) for name in same} | {
        "max_new_tokens": token_limit(body.max_output_tokens),
        "reasoning_effort": body.reasoning.effort,
        "tool_choice": _tool_choice(body.tool_choice),
    }


def _tool_choice(choice: Any) -> Any:
    """As the chat route nests it."""
    match choice:
        case {"type": "function", "name": name}:
            return {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            functions = [
                _tool_choice(each) for each in tools if isinstance(each, dict) and each.get("type") == "function"
            ]
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": functions}}
        case dict():
            raise ApiError(400, "tool_choice can only name functions", param="tool_choice")
    return choice


class _Writer(BlockWriter):
    def __init__(self, request: Request, body: ResponsesRequest, model: str) -> None:
        super().__init__(request)
        self._key = uuid.uuid4().hex
        self._numbers = itertools.count()
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice", "tools"}
        self._envelope: Json = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "error": None,
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            **{name: getattr(body, name) for name in sorted(echoed)},
            **body.model_dump(include={"text", "reasoning"}, by_alias=True, exclude_none=True),
        }
        try:
            msgspec.json.encode(self._envelope)
        except UnicodeEncodeError as error:
            raise ApiError(400, "the body is not valid Unicode: it holds a lone surrogate") from error

    def encode(self, events: Iterable[Json]) -> bytes:
        return super().encode(each | {"sequence_number": next(self._numbers)} for each in events)

    def began(self) -> Iterator[Json]:
        empty: Json = {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        response = self._envelope | empty
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        empty: Json = {} if block.kind == "call" else {"content": []}
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item | empty}
        if block.kind != "call":
            yield {"type": "response.content_part.added", **self._place(block), "part": _part(block)}

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        yield self._content_event(block, "delta") | {"delta": text}

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind != "call":
            yield self._content_event(block, "done") | {"text": block.text}
            yield {"type": "response.content_part.done", **self._place(block), "part": _part(block)}
        elif not block.is_cut:
            yield self._content_event(block, "done") | {"name": block.name, "arguments": block.text}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}

    def ended(self) -> Iterator[Json]:
        response = self.whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def whole(self) -> Json:
        assert self.end
        is_cut, prompt, generated = self.end.reason == "length", self.request.prompt_tokens, self.end.generated_tokens
        return self._envelope | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block) for block in self.blocks if not block.is_cut],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": self.end.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": generated,
                "output_tokens_details": {"reasoning_tokens": self.end.reasoning_tokens},
                "total_tokens": prompt + generated,
            },
        }

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key}{block.index}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _content_event(self, block: Block, stage: str) -> Json:
        found = {"type": f"response.{_STREAMED_AS[block.kind]}.{stage}", **self._place(block)}
        return found | {"logprobs": []} if block.kind == "text" else found

    def _item(self, block: Block) -> Json:
        met_limit = self.end is not None and self.end.reason == "length" and block is self.blocks[-1]
        is_cut = block.is_cut if block.kind == "call" else met_limit
        item = {"id": self._id(block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
        return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}


def _part(block: Block) -> Json:
    part: Json = {"type": _STREAMED_AS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part

"""OpenAI's Responses protocol, without stored state. An item's `type` says which of its fields it uses."""

import itertools
import json
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import fastapi
import msgspec
from pydantic import Field, field_validator
from starlette.responses import Response

from pipelines.engine.request import Request
from pipelines.options import RESPONSES_ROUTE
from pipelines.serve import blocks, fields
from pipelines.serve.blocks import TEXT_PARTS, Block, BlockWriter, Conversation, Format
from pipelines.serve.exchange import Exchange
from pipelines.serve.fields import NOTHING_STORED, ONLY_IN_CHAT, WITHOUT_EFFECT, Length, Strict
from pipelines.serve.http.errors import ERROR_FORMATS, ApiError, ErrorFormat
from pipelines.serve.http.responses import Json, documented, sse_event
from pipelines.serve.toolbox import SEARCH, TEXT_ARGUMENT, Declared, Toolbox, full_name

router = fastapi.APIRouter()

_NO_RESPONSES = "this server stores no responses; send the whole conversation as the input"
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "function": "fc", "custom": "ctc", SEARCH: "tsc"}
_STREAMED_AS = {"reasoning": "reasoning_text", "text": "output_text", "function": "function_call_arguments"}


class ItemPart(Strict):
    type: str
    text: str = ""
    annotations: list[Any] | None = WITHOUT_EFFECT
    logprobs: list[Any] | None = WITHOUT_EFFECT
    parsed: Any = WITHOUT_EFFECT


ItemContent = str | Annotated[list[ItemPart], Field(fail_fast=True)]


class Item(Strict):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: ItemContent = ""
    summary: list[ItemPart] = Field([], fail_fast=True)
    call_id: str = ""
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] = ""
    input: str = ""
    tools: list[dict[str, Any]] = Field([], fail_fast=True)
    execution: str | None = WITHOUT_EFFECT
    output: ItemContent = ""
    id: str | None = WITHOUT_EFFECT
    status: str | None = WITHOUT_EFFECT
    phase: str | None = WITHOUT_EFFECT
    parsed_arguments: Any = WITHOUT_EFFECT


class TextSettings(Strict):
    format: Format | None = None


class ReasoningSettings(Strict):
    effort: str | None = None


class ResponsesRequest(Conversation):
    input: str | Annotated[list[Item], Field(min_length=1, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: Length | None = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    store: bool = Field(False, description="Nothing is stored; true is reported as ignored.")
    include: list[str] = Field([], description="There is nothing more to include; each is reported as ignored.")
    prompt_cache_key: str | None = WITHOUT_EFFECT

    _few_enough = field_validator("input", mode="before")(fields.within_message_limit)

    unsupported: ClassVar = {
        **fields.refuse("previous_response_id conversation prompt background", NOTHING_STORED),
        **fields.refuse("truncation", "shorten the input instead", idle=("disabled",)),
        **fields.refuse("top_logprobs stop presence_penalty frequency_penalty logit_bias", ONLY_IN_CHAT),
        **fields.refuse("max_tokens", "use max_output_tokens"),
    }


@router.post(RESPONSES_ROUTE, **documented(dict, streams=True))
async def responses(body: ResponsesRequest, http: fastapi.Request) -> Response:
    """OpenAI's Responses protocol, without stored state."""
    exchange = Exchange(http, body, "generate")
    exchange.report_ignored(f"include.{name}" for name in body.include)
    can_search = any(tool.get("type") == SEARCH and tool.get("execution") == "client" for tool in body.tools)
    schema = blocks.schema_of(body.text.format)
    if "parallel_tool_calls" not in body.model_fields_set:  # The reply repeats it.
        body.parallel_tool_calls = exchange.served.builder.defaults.of_server.get("parallel_tool_calls", True)

    declared: dict[str, Declared] = {}

    def make() -> Iterator[Request]:
        toolbox = Toolbox(body.tools, may_defer=can_search)
        messages = blocks.joined_turns(_pieces(body, toolbox))
        exchange.report_ignored(toolbox.ignored)
        declared.update(toolbox.declared)
        yield exchange.chat_request(messages, _options(body, toolbox) | {"json_schema": schema})

    has_tools = bool(body.tools) or (not isinstance(body.input, str) and any(item.tools for item in body.input))
    requests = await exchange.prepare(1, make(), has_schema=has_tools or schema is not None)
    return await exchange.generate(requests, _Writer(requests[0], body, exchange.served.name, declared))


@router.api_route(f"{RESPONSES_ROUTE}/{{rest:path}}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
async def stored(rest: str) -> Response:
    raise ApiError(400, _NO_RESPONSES)


def _pieces(body: ResponsesRequest, toolbox: Toolbox) -> Iterator[tuple[str, Json]]:
    if body.instructions:
        yield "system", {"content": body.instructions}
    if isinstance(body.input, str):
        yield "user", {"content": body.input}
        return
    for item in body.input:
        match item.type:
            case "message" if item.role:
                yield "system" if item.role == "developer" else item.role, {"content": _joined_text(item.content)}
            case "reasoning":
                yield "assistant", {"reasoning_content": _joined_text(item.content or item.summary)}
            case "function_call" | "custom_tool_call":
                arguments = item.arguments if item.type == "function_call" else {TEXT_ARGUMENT: item.input}
                yield "assistant", blocks.call_message(item.call_id, full_name(item.name, item.namespace), arguments)
            case "function_call_output" | "custom_tool_call_output":
                yield "tool", {"tool_call_id": item.call_id, "content": _joined_text(item.output)}
            case "tool_search_call":
                yield "assistant", blocks.call_message(item.call_id, SEARCH, item.arguments)
            case "tool_search_output":
                yield "tool", {"tool_call_id": item.call_id, "content": toolbox.add(item.tools) or "No tool was found."}
            case "additional_tools":
                yield "system", {"content": toolbox.add(item.tools)}
            case "item_reference" | "message" if item.id:
                raise ApiError(400, f"an item cannot be given by its id: {_NO_RESPONSES}", param="input")
            case "message":
                raise ApiError(400, "a message in the input needs a role", param="input")
            case _:
                raise ApiError(400, f"an input item of the type {item.type!r} is not supported", param="input")


def _joined_text(content: str | Sequence[ItemPart]) -> str:
    if isinstance(content, str):
        return content
    if others := [part.type for part in content if part.type not in TEXT_PARTS]:
        raise blocks.unreadable(others[0])
    return "\n".join(part.text for part in content)


def _options(body: ResponsesRequest, toolbox: Toolbox) -> Json:
    same = ("temperature", "top_p", "top_k", "seed", "chat_template_kwargs", "parallel_tool_calls")
    return {name: getattr(body, name) for name in same} | {
        "max_new_tokens": fields.token_limit(body.max_output_tokens),
        "reasoning_effort": body.reasoning.effort,
        "reasoning_budget": body.thinking_token_budget,
        "tool_choice": _tool_choice(body.tool_choice, toolbox),
        "tools": toolbox.functions,
    }


def _tool_choice(choice: Any, toolbox: Toolbox) -> Any:
    """As the chat route nests it."""
    match choice:
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            functions = [toolbox.choose(name) for each in tools for name in _named(each, toolbox)]
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": functions}}
        case {"type": "function" | "custom", "name": _}:
            return toolbox.choose(*_named(choice, toolbox))
        case dict():
            raise ApiError(400, "tool_choice can only name functions and custom tools", param="tool_choice")
    return choice


def _named(choice: Any, toolbox: Toolbox) -> list[Any]:
    """The functions that it stands for; none for a tool that was skipped."""
    match choice:
        case {"type": "function" | "custom"}:
            return [full_name(choice.get("name"), choice.get("namespace"))]
        case {"type": "namespace", "name": str(namespace)}:
            return [name for name, tool in toolbox.declared.items() if tool.namespace == namespace]
        case {"type": "tool_search"} if SEARCH in toolbox.declared:
            return [SEARCH]
    return []


class _Writer(BlockWriter):
    def __init__(self, request: Request, body: ResponsesRequest, model: str, tools: Mapping[str, Declared]) -> None:
        super().__init__(request, streams=body.stream)
        self._tools = tools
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
        yield {"type": "response.created", "response": self._in_progress()}
        yield {"type": "response.in_progress", "response": self._in_progress()}

    def waiting(self) -> Iterator[Json]:
        yield from self.once_began()
        yield {"type": "response.in_progress", "response": self._in_progress()}

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        empty: Json = {} if block.kind == "call" else {"content": []}
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item | empty}
        if block.kind != "call":
            yield {"type": "response.content_part.added", **self._place(block), "part": _part(block)}

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        if self._kind(block) in _STREAMED_AS:
            yield self._content_event(block, "delta") | {"delta": text}

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind != "call":
            yield self._content_event(block, "done") | {"text": block.text}
            yield {"type": "response.content_part.done", **self._place(block), "part": _part(block)}
        elif not block.is_cut and self._kind(block) == "function":
            named = {"name": self._tools[block.name].name, "arguments": block.text}
            yield self._content_event(block, "done") | named
        elif not block.is_cut and self._kind(block) == "custom":  # The model wrote its text as a JSON string.
            text = self._item(block)["input"]
            yield {"type": "response.custom_tool_call_input.delta", **self._place(block), "delta": text}
            yield {"type": "response.custom_tool_call_input.done", **self._place(block), "input": text}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}

    def ended(self) -> Iterator[Json]:
        response = self.whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def whole(self) -> Json:
        assert self.ending
        is_cut, prompt, generated = (
            self.ending.reason == "length",
            self.request.prompt_tokens,
            self.ending.generated_tokens,
        )
        return self._envelope | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block) for block in self.blocks if not block.is_cut],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": self.ending.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": generated,
                "output_tokens_details": {"reasoning_tokens": self.ending.reasoning_tokens},
                "total_tokens": prompt + generated,
            },
        }

    def _in_progress(self) -> Json:
        done = [self._item(block) for block in self.blocks[:-1]]
        return self._envelope | {"status": "in_progress", "incomplete_details": None, "output": done, "usage": None}

    def _kind(self, block: Block) -> str:
        return self._tools[block.name].kind if block.kind == "call" else block.kind

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[self._kind(block)]}_{self._key}{block.index}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _content_event(self, block: Block, stage: str) -> Json:
        found = {"type": f"response.{_STREAMED_AS[self._kind(block)]}.{stage}", **self._place(block)}
        return found | {"logprobs": []} if block.kind == "text" else found

    def _item(self, block: Block) -> Json:
        met_limit = self.ending is not None and self.ending.reason == "length" and block is self.blocks[-1]
        is_cut = block.is_cut if block.kind == "call" else met_limit
        item = {"id": self._id(block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "call":
            return item | {"call_id": block.call_id} | _call(block, self._tools[block.name])
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
        return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}


def _call(block: Block, tool: Declared) -> Json:
    named = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
    if tool.kind == "function":
        return {"type": "function_call", **named, "arguments": block.text}
    arguments = json.loads(block.text) if block.text and not block.is_cut else {}
    if tool.kind == "custom":
        return {"type": "custom_tool_call", **named, "input": arguments.get(TEXT_ARGUMENT, "")}
    return {"type": "tool_search_call", "execution": "client", "arguments": arguments}


def _part(block: Block) -> Json:
    part: Json = {"type": _STREAMED_AS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _error_event(error: ApiError) -> bytes:
    return sse_event({"error": error.detail(), **error.detail(), "type": "error"}, "error")


ERROR_FORMATS[RESPONSES_ROUTE] = ErrorFormat(event=_error_event)

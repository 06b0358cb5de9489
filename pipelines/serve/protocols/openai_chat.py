"""OpenAI's Chat Completions protocol."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NotRequired

import fastapi
from pydantic import Field, field_validator
from starlette.responses import Response
from typing_extensions import TypedDict

from pipelines.engine.events import CallPart, Candidate, FinishReason, ScoredToken
from pipelines.engine.request import Request
from pipelines.options import CHAT_ROUTE, MAX_LOGPROBS, GenerationOptions
from pipelines.runtime.replies import Reply
from pipelines.runtime.results import token_label
from pipelines.serve import choices, fields
from pipelines.serve.choices import UNSUPPORTED_IN_GENERATION, ChoiceWriter, Envelope, Generation
from pipelines.serve.exchange import Exchange
from pipelines.serve.fields import TEXT_ONLY, WITHOUT_EFFECT, Length, Strict
from pipelines.serve.http.errors import ApiError
from pipelines.serve.http.responses import Json, documented

router = fastapi.APIRouter()

_ChatOptions: Any = fields.with_options(Generation, GenerationOptions, CHAT_ROUTE)


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] = ""
    name: str | None = None
    tool_calls: list[Any] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = Field(None, description="Another name for reasoning_content.")
    annotations: list[Any] | None = WITHOUT_EFFECT
    parsed: Any = WITHOUT_EFFECT  # The official client adds this copy of the content to a reply.

    unsupported: ClassVar = {
        **fields.refuse("function_call", "use tool_calls"),
        **fields.refuse("audio images", TEXT_ONLY),
        **fields.refuse("prefix partial", "use continue_final_message"),
    }


class ChatRequest(_ChatOptions):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    modalities: list[Any] | None = Field(None, description="May only be text.")
    store: bool = Field(False, description="Nothing is stored; true is reported as ignored.")
    metadata: dict[str, Any] | None = WITHOUT_EFFECT
    service_tier: str | None = WITHOUT_EFFECT
    prompt_cache_key: str | None = WITHOUT_EFFECT

    _few_enough = field_validator("messages", mode="before")(fields.within_message_limit)

    unsupported: ClassVar = {
        **UNSUPPORTED_IN_GENERATION,
        **fields.refuse("prompt echo suffix raw target truncate add_special_tokens", "use /v1/completions"),
        **fields.refuse("best_of", "ask for n choices with logprobs", idle=(1,)),
    }


class TopLogprob(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class CalledFunction(TypedDict):
    name: str
    arguments: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class ReplyMessage(TypedDict):
    role: Literal["assistant"]
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]


class ChatChoice(TypedDict):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class ChatResponse(Envelope):
    choices: list[ChatChoice]


@router.post(CHAT_ROUTE, **documented(ChatResponse, streams=True))
async def chat_completions(body: ChatRequest, http: fastapi.Request) -> Response:
    """Answers a conversation through the model's chat template."""
    exchange = Exchange(http, body, "generate")
    writer = _Writer(body, exchange.served.name)
    tools = _functions(exchange, body.tools)
    has_length = not {body.max_tokens, body.max_completion_tokens} <= {None, -1}

    def requests() -> Iterator[Request]:
        request = exchange.chat_request(list(map(_plain_message, body.messages)), _options(body) | {"tools": tools})
        yield from choices.samples([request], body.n, body.n, has_length=has_length)

    prepared = await exchange.prepare(body.n, requests(), has_schema=body.has_schema or bool(tools))
    return await exchange.generate(prepared, writer)


def _functions(exchange: Exchange, tools: Any) -> Any:
    """A tool of any other type is skipped and reported."""
    if not isinstance(tools, list):
        return tools
    kinds = [(isinstance(tool, dict) and tool.get("type")) or "function" for tool in tools]
    exchange.report_ignored(f"tools.{kind}" for kind in kinds if kind != "function")
    return [tool for tool, kind in zip(tools, kinds, strict=True) if kind == "function"]


def _options(body: ChatRequest) -> Json:
    alternatives = body.top_logprobs or 0
    if alternatives and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
    lengths = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(lengths) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens disagree; send one", param="max_tokens")
    return choices.generation_options(body, CHAT_ROUTE) | {
        "max_new_tokens": fields.token_limit(next(iter(lengths), None)),
        "logprobs": alternatives if body.logprobs else None,
    }


def _plain_message(message: Message) -> dict[str, Any]:
    content = message.content
    return {
        "role": message.role,
        "content": content if isinstance(content, str) else "\n".join(part.text for part in content),
        "name": message.name or None,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": message.tool_calls,
        "tool_call_id": message.tool_call_id,
    }


class _Writer(ChoiceWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def begin(self) -> bytes:
        """OpenAI's client takes choices to begin in order, and counts the scores of a choice's first chunk twice."""
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return self.chunks({"index": index, **opening} for index in range(self._body.n))

    def choice(self, index: int, reply: Reply) -> ChatChoice:
        content: list[TokenLogprob] = [
            {**_chat_token(entry), "top_logprobs": [_chat_token(each) for each in entry.top]} for entry in reply.scored
        ]
        message: ReplyMessage = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if calls := [_tool_call(call) for call in reply.calls if call.ends]:
            message["tool_calls"] = calls
        return {
            "index": index,
            "message": message,
            "logprobs": {"content": content} if reply.has_scores else None,
            "finish_reason": reply.finish_reason,
        }

    def empty_delta(self) -> dict[str, Any]:
        return {"delta": {"content": ""}}

    def delta(self, index: int, reply: Reply) -> dict[str, Any]:
        choice: dict[str, Any] = {**self.choice(index, reply)}
        delta = choice["delta"] = choice.pop("message")
        del delta["role"]
        if reply.calls:
            delta["tool_calls"] = [_call_delta(call) for call in reply.calls]
        return choice


def _chat_token(token: ScoredToken | Candidate) -> TopLogprob:
    return {"token": token_label(token.piece), "logprob": token.logprob, "bytes": list(token.piece)}


def _tool_call(call: CallPart) -> ToolCall:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _call_delta(call: CallPart) -> dict[str, Any]:
    """Clients join every field of a call's deltas, so only the first has its id and name."""
    fields = _tool_call(call) if call.begins else {"function": {"arguments": call.arguments}}
    return {"index": call.index, **fields}

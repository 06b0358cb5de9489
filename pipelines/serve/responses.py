"""What the routes answer. These types make the OpenAPI page."""

import itertools
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, Literal, NotRequired
from urllib.parse import quote

import msgspec
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send
from typing_extensions import TypedDict  # pydantic reads the standard one only from Python 3.12 on.

from dataprocessing.json_text import json_line
from pipelines.engine.events import FinishReason
from pipelines.options import MESSAGES_ROUTE, RESPONSES_ROUTE
from pipelines.runtime.results import Logprobs
from pipelines.serve.record import record_of

IGNORED_FIELDS, UNENFORCED_SCHEMA, TRUNCATED_INPUTS = NOTICE_HEADERS = (
    "X-Ignored-Fields",
    "X-Unenforced-Schema",
    "X-Truncated-Inputs",
)
_NOTICES = "pipelines.notices"
_LONGEST_QUOTE = 1000
_ANTHROPIC_ERRORS = {404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


def printable_name(name: str) -> str:
    """A name that a client chose, made safe for a header and for the log."""
    return quote(name[:64], safe="$:", errors="backslashreplace")


def add_notice(scope: Scope, header: str, names: Iterable[str]) -> None:
    """Lists names in a header of this request's reply, whatever that turns out to be."""
    scope.setdefault(_NOTICES, {}).setdefault(header, []).extend(map(printable_name, itertools.islice(names, 32)))


def notices(scope: Scope) -> list[tuple[bytes, bytes]]:
    listed = scope.get(_NOTICES, {}).items()
    return [(header.lower().encode(), ", ".join(names)[:2000].encode()) for header, names in listed if names]


def route_of(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", ""))


def _quoted(text: str) -> str:
    """An error may quote any part of the request."""
    if len(text) > _LONGEST_QUOTE:
        text = f"{text[: _LONGEST_QUOTE // 2]} ... {text[-_LONGEST_QUOTE // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> "ErrorResponse":
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, "invalid_request_error")
        return {
            "error": {
                "message": _quoted(str(self)),
                "type": kind if self.status < 500 else "server_error",
                "param": self.param and _quoted(self.param),
                "code": self.code,
            }
        }

    def body_for(self, scope: Scope) -> Mapping[str, Any]:
        """In the shape of the route's protocol."""
        body = self.body()
        if not route_of(scope).startswith(MESSAGES_ROUTE):
            return body
        kind = _ANTHROPIC_ERRORS.get(self.status, body["error"]["type"])
        return {"type": "error", "error": {"type": kind, "message": body["error"]["message"]}}

    def record(self, scope: Scope) -> None:
        record_of(scope).refusal = self.status, str(self)

    def event(self, scope: Scope) -> bytes:
        """For a stream that has begun."""
        self.record(scope)
        if route_of(scope) == RESPONSES_ROUTE:
            body = self.body()
            return event({**body, **body["error"], "type": "error"}, "error")
        return event(self.body_for(scope), "error" if route_of(scope) == MESSAGES_ROUTE else None)

    def response(self) -> Response:
        return _ErrorResponse(self)


class _ErrorResponse(Response):
    def __init__(self, error: ApiError) -> None:
        super().__init__(status_code=error.status)
        self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._error.record(scope)
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
        response = json_response(self._error.body_for(scope), self.status_code, headers.get(self.status_code))
        await response(scope, receive, send)


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def event(body: object, name: str | None = None) -> bytes:
    naming = f"event: {name}\n".encode() if name else b""
    return naming + b"data: " + json_line(body) + b"\n\n"


def event_stream(events: AsyncIterator[bytes]) -> Response:
    return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


def documented(body: type, *, streams: bool = False) -> dict[str, Any]:
    """A route's arguments that describe its answers."""
    events: dict[str, Any] = {"content": {"text/event-stream": {}}} if streams else {}
    return {
        "responses": {200: {"model": body, **events}, "4XX": {"model": ErrorResponse}, "5XX": {"model": ErrorResponse}}
    }


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(TypedDict):
    error: ErrorDetail


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: NotRequired[int]
    total_tokens: int
    prompt_tokens_details: NotRequired[PromptTokensDetails]
    completion_tokens_details: NotRequired[CompletionTokensDetails]


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: Usage


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: Logprobs | None
    finish_reason: FinishReason | None


class CompletionResponse(Envelope):
    choices: list[CompletionChoice]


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


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str
    truncated: NotRequired[bool]


class EmbeddingResponse(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: Usage


class Document(TypedDict):
    text: str


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    truncated: NotRequired[bool]
    document: NotRequired[Document]


class RerankResponse(TypedDict):
    id: str
    model: str
    results: list[RerankResult]
    usage: Usage


class Classified(TypedDict):
    index: int
    label: str
    probs: list[float]
    truncated: NotRequired[bool]


class ClassifyResponse(TypedDict):
    model: str
    labels: list[str]
    data: list[Classified]
    usage: Usage


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    tasks: list[str]
    parent: str | None


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class Tokens(TypedDict):
    tokens: list[int]


class Detokenized(TypedDict):
    prompt: str


class TokenizerInfo(TypedDict):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None


class Health(TypedDict):
    status: Literal["ok"]

"""What the routes answer. These types make the OpenAPI page."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NotRequired
from urllib.parse import quote

import msgspec
from starlette.responses import Response
from starlette.types import Scope
from typing_extensions import TypedDict  # pydantic reads the standard one only from Python 3.12 on.

from dataprocessing.json_text import json_line
from pipelines.runtime.results import Logprobs

IGNORED_FIELDS, UNENFORCED_SCHEMA, TRUNCATED_INPUTS = NOTICE_HEADERS = (
    "X-Ignored-Fields",
    "X-Unenforced-Schema",
    "X-Truncated-Inputs",
)
_NOTICES = "pipelines.notices"
_LONGEST_QUOTE = 1000


def printable_name(name: str) -> str:
    """A name that a client chose, made safe for a header and for the log."""
    return quote(name[:64], safe="$:", errors="backslashreplace")


def add_notice(scope: Scope, header: str, names: Iterable[str]) -> None:
    """Lists names in a header of this request's reply, whatever that turns out to be."""
    if value := ", ".join(map(printable_name, itertools.islice(names, 32)))[:2000]:
        scope.setdefault(_NOTICES, []).append((header.lower().encode(), value.encode()))


def notices(scope: Scope) -> list[tuple[bytes, bytes]]:
    return scope.get(_NOTICES, [])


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

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
        return json_response(self.body(), self.status, headers.get(self.status))


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def event(body: object) -> bytes:
    return b"data: " + json_line(body) + b"\n\n"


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


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: NotRequired[int]
    total_tokens: int
    prompt_tokens_details: NotRequired[PromptTokensDetails]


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
    finish_reason: Literal["stop", "length"] | None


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


class ReplyMessage(TypedDict):
    role: Literal["assistant"]
    content: str


class ChatChoice(TypedDict):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length"] | None


class ChatResponse(Envelope):
    choices: list[ChatChoice]


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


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

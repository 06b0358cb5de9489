"""How a request is refused: with a status, and a body in the shape of its route's protocol."""

import logging
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pipelines.errors import (
    ContextLengthError,
    InterruptedRequestError,
    InvalidReplyError,
    OptionError,
    PipelinesError,
    UnloadedError,
)
from pipelines.options import GenerationOptions
from pipelines.serve.http.record import record_of
from pipelines.serve.http.responses import ErrorDetail, json_response, route_of, sse_event

WORKER_DIED = "the server's worker has died"
_LONGEST_QUOTE = 1000
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_PARAMETERS = {name: option.field for name, option in GenerationOptions.declared() if option.field}
_log = logging.getLogger("pipelines")


class ApiError(Exception):
    """Also an ASGI application, which answers with this error."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def detail(self) -> ErrorDetail:
        """In OpenAI's terms."""
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, "invalid_request_error")
        return {
            "message": _quoted(str(self)),
            "type": kind if self.status < 500 else "server_error",
            "param": self.param and _quoted(self.param),
            "code": self.code,
        }

    def event(self, scope: Scope) -> bytes:
        """For a stream that has begun."""
        record_of(scope).refusal = self.status, str(self)
        return _format_of(scope).event(self)

    def response(self, scope: Scope) -> Response:
        record_of(scope).refusal = self.status, str(self)
        return json_response(_format_of(scope).body(self), self.status, _HEADERS.get(self.status))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.response(scope)(scope, receive, send)


@dataclass(frozen=True)
class ErrorFormat:
    body: Callable[[ApiError], object] = lambda error: {"error": error.detail()}
    event: Callable[[ApiError], bytes] = lambda error: sse_event({"error": error.detail()})


ERROR_FORMATS: dict[str, ErrorFormat] = {}
"""By how a protocol's routes start. Its module adds its own, unless it has OpenAI's."""


def _format_of(scope: Scope) -> ErrorFormat:
    route = route_of(scope)
    return next((ERROR_FORMATS[start] for start in ERROR_FORMATS if route.startswith(start)), ErrorFormat())


def _quoted(text: str) -> str:
    """An error may quote any part of the request."""
    if len(text) > _LONGEST_QUOTE:
        text = f"{text[: _LONGEST_QUOTE // 2]} ... {text[-_LONGEST_QUOTE // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, OptionError):
        name = _PARAMETERS.get(error.option, error.option)
        return ApiError(400, f"{name} {error.problem}", param=name)
    if isinstance(error, ContextLengthError):
        # litellm knows an overflow by this message's first words, LangChain by its second clause, others by the code.
        message = f"This model's maximum context length is {error.limit} tokens, so the prompt is too long: {error}"
        return ApiError(400, message, code="context_length_exceeded")
    if isinstance(error, InterruptedRequestError):
        return ApiError(500, WORKER_DIED)
    if isinstance(error, UnloadedError):
        return ApiError(503, str(error))
    if isinstance(error, InvalidReplyError):
        return ApiError(400, str(error), code="invalid_model_output")
    if isinstance(error, PipelinesError):
        return ApiError(400, str(error))
    # The error's own message may quote a prompt.
    _log.error("A request failed with %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(500, "the request failed inside the server")

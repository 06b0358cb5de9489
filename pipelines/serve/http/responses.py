"""The forms of a reply: JSON or events, with notices in its headers."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

import msgspec
from fastapi.sse import format_sse_event
from starlette.responses import Response
from starlette.types import Scope
from typing_extensions import TypedDict  # pydantic reads the standard one only from Python 3.12 on.

from dataprocessing.json_text import json_line

Json = dict[str, Any]
IGNORED_FIELDS, UNENFORCED_SCHEMA, TRUNCATED_INPUTS = NOTICE_HEADERS = (
    "X-Ignored-Fields",
    "X-Unenforced-Schema",
    "X-Truncated-Inputs",
)
_NOTICES = "pipelines.notices"


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(TypedDict):
    error: ErrorDetail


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


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def sse_event(body: object, name: str | None = None) -> bytes:
    return format_sse_event(data_str=json_line(body).decode(), event=name)


def documented(body: type, *, streams: bool = False) -> dict[str, Any]:
    """A route's arguments that describe its answers."""
    events: dict[str, Any] = {"content": {"text/event-stream": {}}} if streams else {}
    return {
        "responses": {200: {"model": body, **events}, "4XX": {"model": ErrorResponse}, "5XX": {"model": ErrorResponse}}
    }

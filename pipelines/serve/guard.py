"""What every request passes before a route sees it: the API key, and the limits on its body."""

import hmac
import re

import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipelines.serve.responses import ApiError
from pipelines.serve.settings import MAX_BODY_BYTES, MAX_JSON_DEPTH, ServerSettings

OPEN_PATHS = frozenset({"/", "/page.js", "/page.css", "/health", "/docs", "/openapi.json"})
_ESCAPE = re.compile(rb"\\[\\\"]")
_QUICK_BYTES = 2**16


def json_depth(body: bytes) -> int:
    """Found without parsing, since a parser would recurse that deep."""
    outside_strings = np.frombuffer(b"".join(_ESCAPE.sub(b"", body).split(b'"')[::2]), np.uint8) | 0x20
    steps = (outside_strings == ord("{")).astype(np.int8) - (outside_strings == ord("}"))  # | 0x20 makes [ a {.
    return int(np.cumsum(steps, dtype=np.int32).max(initial=0))


def replaying(body: bytes, receive: Receive) -> Receive:
    """Gives a body that has been read already, and then whatever follows it."""
    pending = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return pending.pop() if pending else await receive()

    return replay


async def left(receive: Receive) -> None:
    """Returns when the client has gone."""
    while (await receive())["type"] != "http.disconnect":
        pass


def guarded(app: ASGIApp, settings: ServerSettings) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            try:
                if scope["path"].removeprefix(scope.get("root_path", "")) not in OPEN_PATHS:
                    _check_key(headers, settings.api_key)
                receive = replaying(await _read_body(headers, receive), receive)
            except ApiError as error:
                await error.response()(scope, receive, send)
                return
        await app(scope, receive, send)

    if not settings.cors_origins:
        return guard
    return CORSMiddleware(guard, settings.cors_origins, allow_methods=("GET", "POST"), allow_headers=("*",))


def _check_key(headers: Headers, key: str | None) -> None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if key and not (hmac.compare_digest(token.strip().encode("latin-1"), key.encode()) and scheme.lower() == "bearer"):
        raise ApiError(401, "send the server's API key as 'Authorization: Bearer KEY'", code="invalid_api_key")


async def _read_body(headers: Headers, receive: Receive) -> bytes:
    too_large = ApiError(413, f"the request's body is larger than the limit of {MAX_BODY_BYTES} bytes")
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    received, more = bytearray(), True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ApiError(499, "the client left")
        received += message.get("body", b"")
        more = message.get("more_body", False)
        if len(received) > MAX_BODY_BYTES:
            raise too_large
    body = bytes(received)
    if body and "json" not in headers.get("content-type", ""):
        raise ApiError(400, "the body must be JSON, sent with 'Content-Type: application/json'")
    if b"\0" in body:  # Python would read UTF-16 too, whose depth is not counted here.
        raise ApiError(400, "the body must be JSON in UTF-8")
    depth = json_depth(body) if len(body) < _QUICK_BYTES else await run_in_threadpool(json_depth, body)
    if depth > MAX_JSON_DEPTH:
        raise ApiError(400, f"the JSON is nested {depth} deep, but the limit is {MAX_JSON_DEPTH}")
    return body

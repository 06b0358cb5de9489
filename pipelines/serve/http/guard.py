"""What every request passes before a route sees it: its host and its API key, and the limits on its body."""

import asyncio
from typing import NamedTuple

import numpy as np
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipelines.serve import settings as limits
from pipelines.serve.http.access import check_host, checked_key
from pipelines.serve.http.errors import ApiError
from pipelines.serve.http.responses import NOTICE_HEADERS, route_of
from pipelines.serve.settings import ServerSettings

OPEN_PATHS = frozenset({"/", "/page.js", "/page.css", "/health", "/docs", "/openapi.json"})
_SHARE = "pipelines.share"


class JsonShape(NamedTuple):
    depth: int
    containers: int
    keys: int
    values: int
    """At most. An empty container counts as if it had one."""


def json_shape(body: bytes) -> JsonShape:
    """Found without parsing, since a parser would recurse that deep, and make an object of each value."""
    text = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside = text[~np.logical_xor.accumulate(text == ord('"'))]
    opens = (outside == ord("{")) | (outside == ord("["))
    closes = (outside == ord("}")) | (outside == ord("]"))
    depth = np.cumsum(np.where(opens[opens | closes], np.int8(1), np.int8(-1)), dtype=np.int32).max(initial=0)
    containers, keys, commas = map(np.count_nonzero, (opens, outside == ord(":"), outside == ord(",")))
    return JsonShape(int(depth), int(containers), int(keys), int(containers + commas))


class _Share:
    """One request's part of the memory that large bodies may take together, from their first byte to their reply."""

    def __init__(self, holders: "set[_Share]") -> None:
        self._holders = holders
        self.size = 0

    def grow(self, size: int) -> None:
        self.size += size
        if self.size > limits.SMALL_BODY_BYTES:
            self._holders.add(self)
            if len(self._holders) > 1 and sum(share.size for share in self._holders) > limits.MAX_HELD_BYTES:
                self.release()
                raise ApiError(429, "too many large requests are in progress; try again shortly")

    def release(self) -> None:
        self._holders.discard(self)


def hold(scope: Scope, size: int) -> None:
    """Counts more memory for a request until its reply ends, or refuses it."""
    scope[_SHARE].grow(size)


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
    holders: set[_Share] = set()

    async def admit(scope: Scope, receive: Receive, send: Send, share: _Share) -> None:
        headers = Headers(scope=scope)
        try:
            body = b""  # An open route takes none, so a client without the key cannot fill the memory for bodies.
            check_host(headers, settings)
            if route_of(scope) not in OPEN_PATHS:
                checked_key(headers, settings.keys)
                body = await _read_body(headers, receive, share)
        except ApiError as error:
            await error(scope, receive, send)
        else:
            await app(scope, replaying(body, receive), send)

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        share = scope[_SHARE] = _Share(holders)
        try:
            await admit(scope, receive, send, share)
        finally:
            share.release()

    if not settings.cors_origins:
        return guard
    return CORSMiddleware(
        guard, settings.cors_origins, allow_methods=("GET", "POST"), allow_headers=("*",), expose_headers=NOTICE_HEADERS
    )


def is_json(headers: Headers) -> bool:
    return "json" in headers.get("content-type", "")


async def _read_body(headers: Headers, receive: Receive, share: _Share) -> bytes:
    if not is_json(headers):  # A route that exists says that it needs JSON.
        return b""
    too_large = ApiError(413, f"the request's body is larger than the limit of {limits.MAX_BODY_BYTES} bytes")
    if int(headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:
        raise too_large
    received, more = bytearray(), True
    while more:
        try:
            async with asyncio.timeout(limits.BODY_PATIENCE):
                message = await receive()
        except TimeoutError:
            raise ApiError(408, f"no more of the body came for {limits.BODY_PATIENCE} seconds") from None
        if message["type"] == "http.disconnect":
            raise ApiError(499, "the client left")
        received += message.get("body", b"")
        more = message.get("more_body", False)
        if len(received) > limits.MAX_BODY_BYTES:
            raise too_large
        share.grow(len(message.get("body", b"")))
    body = bytes(received)
    if not body:
        return body
    if b"\0" in body:  # Python would read UTF-16 too, whose shape is not measured here.
        raise ApiError(400, "the body must be JSON in UTF-8")
    shape = json_shape(body)
    _check_shape(shape)
    if len(body) > limits.SMALL_BODY_BYTES:
        share.grow((shape.keys + shape.values) * limits.VALUE_BYTES)
    return body


def _check_shape(shape: JsonShape) -> None:
    if shape.depth > limits.MAX_JSON_DEPTH:
        raise ApiError(400, f"the JSON is nested {shape.depth} deep, but the limit is {limits.MAX_JSON_DEPTH}")
    for count, limit, what in (
        (shape.containers, limits.MAX_JSON_CONTAINERS, "lists and objects (such as messages)"),
        (shape.keys, limits.MAX_JSON_KEYS, "keys"),
        (shape.values, limits.MAX_JSON_VALUES, "values"),
    ):
        if count > limit:
            raise ApiError(400, f"the JSON has {count} {what}, but the limit is {limit}")

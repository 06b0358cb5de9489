"""One line in the log for each request, once it has ended. It holds no prompt, no reply and no key."""

import json
import logging
import re
import time
from datetime import UTC, datetime
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipelines.serve.http.record import RequestRecord, record_of
from pipelines.serve.http.responses import route_of
from pipelines.serve.settings import REQUEST_LOGGER

_POLLED = ("/health", "/metrics")
_QUOTATION = re.compile(r""": |(?<!\w)['"(\[{]""")
"""Where a message may go on to quote the request."""
_LONGEST = 200
_log = logging.getLogger(REQUEST_LOGGER)


def logged(app: ASGIApp, *, only_refusals: bool = False) -> ASGIApp:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        record, began = record_of(scope), time.perf_counter()
        status, is_whole = 0, False

        async def observe(message: Message) -> None:
            nonlocal status, is_whole
            status = message.get("status", status)
            is_whole = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await app(scope, receive, observe)
        finally:
            if record.refusal or not only_refusals:
                outcome = record.refusal or ((status, "") if is_whole else (499, "the client left"))
                _write(scope, record, *outcome, time.perf_counter() - began)

    return answer


def _write(scope: Scope, record: RequestRecord, status: int, message: str, seconds: float) -> None:
    route = route_of(scope)
    fields = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "method": scope["method"],
        "route": quote(route[:_LONGEST], errors="backslashreplace"),
        "model": record.model or "-",
        "status": status,
        "prompt_tokens": record.prompt_tokens,
        "cached_tokens": record.cached_tokens,
        "generated_tokens": record.generated_tokens,
        "seconds": f"{seconds:.3f}",
    }
    if message:
        fields["reason"] = _QUOTATION.split(message)[0].rstrip(" ,;")[:_LONGEST]
    _log.log(_level(route, status), "%s", " ".join(f"{key}={_value(str(value))}" for key, value in fields.items()))


def _level(route: str, status: int) -> int:
    if route in _POLLED and status in (200, 503):
        return logging.DEBUG
    if status >= 500:
        return logging.ERROR
    return logging.WARNING if status >= 400 else logging.INFO


def _value(text: str) -> str:
    return text if re.fullmatch(r"[\w./:%+~-]+", text, re.ASCII) else json.dumps(text)

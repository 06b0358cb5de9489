"""One HTTP request, from finding its model to its reply: all that a protocol needs beside its own translation."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import fastapi
import numpy as np
from starlette.responses import Response, StreamingResponse

from kvcache.prefix import Caller
from pipelines.engine.events import Error, Event, Vector, is_last
from pipelines.engine.request import AnyRequest, PoolingRequest, Request
from pipelines.errors import InterruptedRequestError, user_errors
from pipelines.runtime.streams import EventStream, StepEvents
from pipelines.serve.fields import ForModel, ignored_fields
from pipelines.serve.http.access import cache_scope, checked_key
from pipelines.serve.http.errors import WORKER_DIED, ApiError, as_api_error
from pipelines.serve.http.guard import hold, left
from pipelines.serve.http.record import record_of
from pipelines.serve.http.responses import (
    IGNORED_FIELDS,
    TRUNCATED_INPUTS,
    UNENFORCED_SCHEMA,
    Json,
    add_notice,
    json_response,
)
from pipelines.serve.metrics import RequestMeter
from pipelines.serve.service import Task, service_of
from pipelines.serve.settings import MAX_REQUEST_TOKENS, QUIET_SECONDS, SMALL_BODY_BYTES

Item = TypeVar("Item")
SomeRequest = TypeVar("SomeRequest", bound=AnyRequest)
_MEMORY_PER_BODY_BYTE = 6
"""What a body takes once it is read, parsed and tokenized."""


class Writer(ABC):
    """Turns the engine's events into a protocol's reply. The bytes that it gives are those of a stream."""

    streams: bool
    media_type = "text/event-stream"

    def begin(self) -> bytes:
        return b""

    @abstractmethod
    async def add(self, step: StepEvents) -> bytes: ...

    def keep_alive(self) -> bytes:
        """An event that adds nothing to the reply. Clients give up on a quiet stream, and some count no comments."""
        return b""

    def end(self) -> bytes:
        return b""

    @abstractmethod
    def whole(self) -> Json:
        """The reply that is not streamed, once every step has been added."""


class Exchange:
    def __init__(self, http: fastapi.Request, body: ForModel, task: Task) -> None:
        """Finds the request's model and its part of the prefix cache, and applies the rule for fields."""
        self._http = http
        self._service = service_of(http)
        self.served = self._service.find(body.model, http, task)
        self._queue = self.served.queue
        key = checked_key(http.headers, self._service.settings.keys)
        self._caller = Caller(cache_scope(key, body.user, body.safety_identifier, salt=body.cache_salt))
        self.report_ignored(ignored_fields(body))

    def report_ignored(self, names: Iterable[str]) -> None:
        distinct = list(dict.fromkeys(names))
        self._service.log_ignored(distinct)
        add_notice(self._http.scope, IGNORED_FIELDS, distinct)

    def chat_request(self, messages: list[Json], options: Json) -> Request:
        """For use within `prepare`. The options have their Python names, and None where the request sets none.

        Agents ask for the longest reply of a hosted model, so the length shrinks to the room that is left.
        """
        builder = self.served.builder
        if not builder.has_template:
            raise ApiError(400, "this model has no chat template; send a prompt to /v1/completions instead")
        return builder.with_options(builder.defaults.settle(options), shrinks=True)(messages)

    async def prepare(
        self, count: int, requests: Iterator[SomeRequest], *, has_schema: bool = False
    ) -> list[SomeRequest]:
        """Runs a generator of so many requests off the event loop."""
        return await self._off_loop(count, _within_token_limit(requests), has_schema=has_schema)

    async def answer(self, work: Callable[[], Json]) -> Response:
        """For work that needs no forward pass."""

        def reply() -> Iterator[Response]:
            with user_errors():
                body = work()
            yield json_response(body)

        return (await self._off_loop(1, reply()))[0]

    async def generate(self, requests: Sequence[Request], writer: Writer) -> Response:
        scope = self._http.scope
        add_notice(scope, IGNORED_FIELDS, requests[0].ignored)
        if grammar := requests[0].sampling.grammar:
            add_notice(scope, UNENFORCED_SCHEMA, grammar.verdict.unenforced)
            hold(scope, grammar.verdict.size // _MEMORY_PER_BODY_BYTE)
        steps = self._submit(requests)
        if writer.streams:
            return StreamingResponse(
                self._stream(steps, writer), media_type=writer.media_type, headers={"Cache-Control": "no-cache"}
            )
        async for step in steps:
            await writer.add(step)
        return json_response(writer.whole())

    async def pool(self, requests: Sequence[PoolingRequest], convert: Callable[[np.ndarray], Item]) -> list[Item]:
        """Each vector is converted as it comes, so that a large reply never holds the event loop for long."""
        results: dict[int, Item] = {}
        async for step in self._submit(requests):
            results |= {index: convert(event.values) for index, event in step if isinstance(event, Vector)}
        return [results[index] for index in range(len(requests))]

    def pooled_response(self, body: Json, requests: Sequence[PoolingRequest]) -> Response:
        tokens = sum(request.prompt_tokens for request in requests)
        cuts = sum(request.truncated for request in requests)
        body = {**body, "model": self.served.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        return json_response(body, headers={TRUNCATED_INPUTS: str(cuts)} if cuts else None)

    async def _off_loop(self, count: int, items: Iterator[Item], *, has_schema: bool = False) -> list[Item]:
        """Abandons the work between two items if the client leaves or the server stops."""
        kind = "schemas" if has_schema else "small"
        if len(await self._http.body()) > SMALL_BODY_BYTES:
            kind = "large"

        def collect() -> list[Item]:
            found: list[Item] = []
            while len(found) < count:
                self._check_open()
                if gone.done():
                    self.served.metrics.cancelled.inc(count)
                    raise ApiError(499, "the client left")
                found.append(next(items))
            return found

        self._check_open()
        self._queue.take_places(count)
        gone = asyncio.create_task(left(self._http.receive))
        try:
            return await asyncio.get_running_loop().run_in_executor(self._service.threads[kind], collect)
        finally:
            gone.cancel()
            self._queue.load -= count

    def _submit(self, requests: Sequence[AnyRequest]) -> EventStream:
        """The work is cancelled when one request fails, or when the client leaves."""
        self._check_open()
        self._queue.take_places(len(requests))
        record = record_of(self._http.scope)
        record.prompt_tokens = sum(request.prompt_tokens for request in requests)
        self._meter = RequestMeter(self.served.metrics, record)
        requests = [replace(request, caller=self._caller) for request in requests]
        steps = self._steps = self.served.hosted.stream(requests, self)
        self._queue.streams.add(steps)
        if self._service.refusal:  # Another thread has closed the service meanwhile.
            steps.deliver(self._service.refusal)
        self._watcher = asyncio.create_task(left(self._http.receive))
        self._watcher.add_done_callback(lambda _: steps.deliver(ApiError(499, "the client left")))
        return steps

    def _check_open(self) -> None:
        if refusal := self._service.refusal:
            raise ApiError(refusal.status, str(refusal))

    def observe(self, events: list[Event]) -> None:
        self._meter.observe(events)
        self._queue.load -= sum(map(is_last, events))
        if any(isinstance(event, Error) and isinstance(event.error, InterruptedRequestError) for event in events):
            self._service.close(ApiError(500, WORKER_DIED))  # Before the client can ask about our health

    def closed(self, cancelled: int) -> None:
        self.served.metrics.cancelled.inc(cancelled)
        self._queue.load -= cancelled
        self._queue.streams.discard(self._steps)
        self._watcher.cancel()
        del self._steps, self._watcher  # Each refers to this, and the cycle would keep the request's body.

    async def _stream(self, steps: EventStream, writer: Writer) -> AsyncIterator[bytes]:
        unsent, loop = writer.begin(), asyncio.get_running_loop()
        alarm = loop.call_later(QUIET_SECONDS, steps.wake)
        try:
            async for step in steps:
                if events := await writer.add(step) if step else writer.keep_alive():
                    alarm.cancel()
                    yield unsent + events
                    unsent, alarm = b"", loop.call_later(QUIET_SECONDS, steps.wake)
        except Exception as error:  # The status line has gone, so the error travels as an event.
            yield as_api_error(error).event(self._http.scope)
            return
        finally:
            alarm.cancel()
        if ending := writer.end():
            yield ending


def _within_token_limit(requests: Iterable[SomeRequest]) -> Iterator[SomeRequest]:
    total = 0
    for request in requests:
        total += request.prompt_tokens
        if total > MAX_REQUEST_TOKENS:
            raise ApiError(400, f"the request's inputs have more than {MAX_REQUEST_TOKENS} tokens in all; split it")
        yield request

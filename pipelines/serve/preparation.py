"""Turns a request's body into the runtime's requests, off the event loop and a few requests at a time."""

import asyncio
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import fastapi

from pipelines.engine.request import AnyRequest
from pipelines.serve.admission import RequestQueue
from pipelines.serve.guard import left
from pipelines.serve.metrics import ModelMetrics
from pipelines.serve.responses import ApiError
from pipelines.serve.settings import MAX_REQUEST_TOKENS, SMALL_BODY_BYTES

Item = TypeVar("Item")
SomeRequest = TypeVar("SomeRequest", bound=AnyRequest)


class PreparingThreads:
    """Large bodies and schemas have threads of their own, so that neither holds up an ordinary request."""

    def __init__(self) -> None:
        self.small = ThreadPoolExecutor(4, "pipelines-small")
        self.large = ThreadPoolExecutor(1, "pipelines-large")
        self.schemas = ThreadPoolExecutor(2, "pipelines-schemas")


class Preparer:
    def __init__(self, queue: RequestQueue, metrics: ModelMetrics, threads: PreparingThreads) -> None:
        self._queue, self._metrics, self._threads = queue, metrics, threads

    async def prepare(
        self, http: fastapi.Request, count: int, items: Iterator[Item], *, has_schema: bool = False
    ) -> list[Item]:
        """Runs a generator of `count` items, and abandons it between two if the client leaves or the server stops."""
        is_large = len(await http.body()) > SMALL_BODY_BYTES
        threads = self._threads.schemas if has_schema else self._threads.small
        if is_large:
            threads = self._threads.large

        def collect() -> list[Item]:
            found: list[Item] = []
            while len(found) < count:
                self._queue.check_open()
                if gone.done():
                    self._metrics.cancelled.inc(count)
                    raise ApiError(499, "the client left")
                found.append(next(items))
            return found

        with self._queue.holding_places(count):
            gone = asyncio.create_task(left(http.receive))
            try:
                return await asyncio.get_running_loop().run_in_executor(threads, collect)
            finally:
                gone.cancel()


def within_token_limit(requests: Iterable[SomeRequest]) -> Iterator[SomeRequest]:
    total = 0
    for request in requests:
        total += request.prompt_tokens
        if total > MAX_REQUEST_TOKENS:
            raise ApiError(400, f"the request's inputs have more than {MAX_REQUEST_TOKENS} tokens in all; split it")
        yield request

"""Turns a request's body into items for the worker, off the event loop and a few requests at a time."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import fastapi

from pipelines.serve.guard import left
from pipelines.serve.metrics import Metrics
from pipelines.serve.responses import ApiError
from pipelines.serve.settings import MAX_REQUEST_TOKENS, SMALL_BODY_BYTES
from pipelines.serve.worker import Worker

Item = TypeVar("Item")


class Preparer:
    """Large bodies and schemas have threads of their own, so that neither holds up an ordinary request."""

    def __init__(self, worker: Worker, metrics: Metrics) -> None:
        self._worker, self._metrics = worker, metrics
        self._small = ThreadPoolExecutor(4, "pipelines-small")
        self._large = ThreadPoolExecutor(1, "pipelines-large")
        self._schemas = ThreadPoolExecutor(2, "pipelines-schemas")

    async def prepare(
        self, http: fastapi.Request, count: int, items: Iterator[Item], *, has_schema: bool = False
    ) -> list[Item]:
        """Runs a generator of `count` items, and abandons it between two if the client leaves or the server stops."""
        is_large = len(await http.body()) > SMALL_BODY_BYTES
        threads = self._large if is_large else self._schemas if has_schema else self._small

        def collect() -> list[Item]:
            found: list[Item] = []
            while len(found) < count:
                self._worker.check_open()
                if gone.done():
                    self._metrics.cancelled.inc(count)
                    raise ApiError(499, "the client left")
                found.append(next(items))
            return found

        with self._worker.holding_places(count):
            gone = asyncio.create_task(left(http.receive))
            try:
                return await asyncio.get_running_loop().run_in_executor(threads, collect)
            finally:
                gone.cancel()


def within_token_limit(items: Iterable[Item], tokens: Callable[[Item], int]) -> Iterator[Item]:
    total = 0
    for item in items:
        total += tokens(item)
        if total > MAX_REQUEST_TOKENS:
            raise ApiError(400, f"the request's inputs have more than {MAX_REQUEST_TOKENS} tokens in all; split it")
        yield item

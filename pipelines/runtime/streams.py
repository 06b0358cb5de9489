"""For clients on an event loop: carries events from the thread that steps a model to the loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Protocol

from pipelines.engine.events import Error, Event, is_last
from pipelines.engine.request import AnyRequest

StepEvents = list[tuple[int, Event]]
"""The events of one step, each with its request's position."""


class Observer(Protocol):
    """Hears of a stream on its loop, however slowly the stream is read."""

    def observe(self, events: list[Event]) -> None: ...

    def closed(self, cancelled: int) -> None:
        """Comes once, with the number of requests that had not ended."""


class EventStream:
    """Gives each step's events until all its requests have ended, and raises the error of one that fails."""

    def __init__(
        self, requests: Sequence[AnyRequest], cancel: Callable[[Sequence[AnyRequest]], None], observer: Observer
    ) -> None:
        self._unfinished = {request: position for position, request in enumerate(requests)}
        self._cancel = cancel
        self._observer = observer
        self._inbox = asyncio.Queue[StepEvents | Exception | None]()
        self._loop = asyncio.get_running_loop()

    def deliver(self, delivery: list[Event] | Exception) -> None:
        """On any thread. An exception cancels the requests that are left, and is raised to the reader."""
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody waits.
            self._loop.call_soon_threadsafe(self._receive, delivery)

    async def __aiter__(self) -> AsyncIterator[StepEvents]:
        try:
            while (step := await self._inbox.get()) is not None:
                if isinstance(step, Exception):
                    raise step
                yield step
        finally:
            self._close(None)

    def wake(self) -> None:
        """On the loop. Gives the reader a step without events."""
        self._inbox.put_nowait([])

    def _receive(self, delivery: list[Event] | Exception) -> None:
        if isinstance(delivery, Exception):
            self._close(delivery)
            return
        if not self._unfinished:  # They were cancelled during the step.
            return
        step = [(self._unfinished[event.request], event) for event in delivery]
        self._observer.observe(delivery)
        errors = [event.error for event in delivery if isinstance(event, Error)]
        self._inbox.put_nowait(errors[0] if errors else step)
        for event in filter(is_last, delivery):
            del self._unfinished[event.request]
        if not self._unfinished:
            self._observer.closed(0)
            self._inbox.put_nowait(None)

    def _close(self, error: Exception | None) -> None:
        if unfinished := list(self._unfinished):
            self._unfinished.clear()
            self._cancel(unfinished)
            self._observer.closed(len(unfinished))
            self._inbox.put_nowait(error)

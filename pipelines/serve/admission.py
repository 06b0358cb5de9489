"""The bounded queue between the event loop and the runtime."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Iterator, Sequence

from starlette.types import Receive

from pipelines.engine.events import Error, Event, is_last
from pipelines.engine.request import AnyRequest
from pipelines.errors import InterruptedRequestError
from pipelines.runtime.hosted import HostedModel, Ticket
from pipelines.serve.guard import left
from pipelines.serve.metrics import RequestMeter
from pipelines.serve.refusals import WORKER_DIED
from pipelines.serve.responses import ApiError

Step = list[tuple[int, Event]]
"""The events of one step, each with its request's position."""


class _Submission:
    """One HTTP request's part of the queue, and the way back to its event loop."""

    def __init__(self, requests: Sequence[AnyRequest], meter: RequestMeter) -> None:
        self.meter = meter
        self.unfinished = {request: position for position, request in enumerate(requests)}
        self.inbox: asyncio.Queue[Step | Exception] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def deliver(self, delivery: Step | Exception) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody waits.
            self._loop.call_soon_threadsafe(self.inbox.put_nowait, delivery)


class RequestQueue:
    def __init__(self, hosted: HostedModel, max_queue: int) -> None:
        self._hosted, self._max_queue = hosted, max_queue
        self._lock = threading.Lock()
        self._submissions: set[_Submission] = set()
        self._load = 0  # Sequences or texts that are accepted and have not ended
        self.refusal: ApiError | None = None
        """Set once no more work is taken."""

    def figures(self) -> dict[str, int]:
        statistics = self._hosted.statistics()
        return {**vars(statistics), "waiting": max(self._load - statistics.running, 0)}

    def check_open(self) -> None:
        if self.refusal:
            raise ApiError(self.refusal.status, str(self.refusal))

    @contextlib.contextmanager
    def holding_places(self, count: int) -> Iterator[None]:
        """Counts requests against the queue while they are being prepared."""
        with self._lock:
            self._take_places(count)
        try:
            yield
        finally:
            with self._lock:
                self._load -= count

    def submit(self, requests: Sequence[AnyRequest], receive: Receive, meter: RequestMeter) -> AsyncIterator[Step]:
        """Queues the requests or refuses them at once. Then gives each step's events.

        The work is cancelled when one request fails, or when `receive` says that the client has gone.
        """
        submission = _Submission(requests, meter)
        with self._lock:
            self._take_places(len(requests))
            self._submissions.add(submission)

        def listen(events: list[Event]) -> None:
            meter.observe(events)
            if any(map(_is_interruption, events)):  # Before the client hears of it, and asks about our health.
                self._refuse(ApiError(500, WORKER_DIED))
            submission.deliver(self._note(submission, events))

        self._hosted.submit(Ticket(listen), requests)
        watcher = asyncio.create_task(left(receive))
        watcher.add_done_callback(lambda _: self._end(submission, ApiError(499, "the client left")))
        return _steps(submission.inbox, len(requests), watcher)

    def close(self, error: ApiError) -> None:
        """Ends the requests that are left with this error, and refuses new ones."""
        self._refuse(error)
        with self._lock:
            submissions = list(self._submissions)
        for submission in submissions:
            self._end(submission, error)

    def _refuse(self, error: ApiError) -> None:
        with self._lock:
            self.refusal = self.refusal or error

    def _take_places(self, count: int) -> None:
        self.check_open()
        if self._load and self._load + count > self._max_queue:
            raise ApiError(429, f"the queue is full ({self._load} of {self._max_queue}); try again shortly")
        self._load += count

    def _note(self, submission: _Submission, events: list[Event]) -> Step:
        """Frees the places of the requests that these events end."""
        step = []
        with self._lock:
            for event in events:
                if event.request not in submission.unfinished:  # Cancelled during the step
                    continue
                step.append((submission.unfinished[event.request], event))
                if is_last(event):
                    del submission.unfinished[event.request]
                    self._load -= 1
        return step

    def _end(self, submission: _Submission, error: ApiError) -> None:
        with self._lock:
            unfinished = list(submission.unfinished)
            submission.unfinished.clear()
            self._load -= len(unfinished)
            self._submissions.discard(submission)
        if unfinished:
            self._hosted.cancel(unfinished)
            submission.meter.note_cancelled(len(unfinished))
            submission.deliver(error)


def _is_interruption(event: Event) -> bool:
    return isinstance(event, Error) and isinstance(event.error, InterruptedRequestError)


async def _steps(
    inbox: "asyncio.Queue[Step | Exception]", unfinished: int, watcher: "asyncio.Task[None]"
) -> AsyncIterator[Step]:
    try:
        while unfinished:
            step = await inbox.get()
            if isinstance(step, Exception):
                raise step
            for _, event in step:
                if isinstance(event, Error):
                    raise event.error
                unfinished -= is_last(event)
            yield step
    finally:
        watcher.cancel()

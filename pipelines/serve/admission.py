"""Bounds the work that one model has been given and has not finished."""

from pipelines.runtime.hosted import HostedModel
from pipelines.runtime.streams import EventStream
from pipelines.serve.http.errors import ApiError


class RequestQueue:
    """For the event loop, but for `close`. A model shares its queue with its adapters."""

    def __init__(self, hosted: HostedModel, max_queue: int) -> None:
        self._hosted, self._max_queue = hosted, max_queue
        self.streams: set[EventStream] = set()
        self.load = 0
        """Sequences or texts that are being prepared, or are submitted and have not ended."""
        self.refusal: ApiError | None = None
        """Set once no more work is taken."""

    def figures(self) -> dict[str, int]:
        statistics = self._hosted.statistics()
        return {**vars(statistics), "waiting": max(self.load - statistics.running, 0)}

    def check_open(self) -> None:
        if self.refusal:
            raise ApiError(self.refusal.status, str(self.refusal))

    def take_places(self, count: int) -> None:
        self.check_open()
        if self.load and self.load + count > self._max_queue:
            raise ApiError(429, f"the queue is full ({self.load} of {self._max_queue}); try again shortly")
        self.load += count

    def follow(self, stream: EventStream) -> None:
        self.streams.add(stream)
        if self.refusal:  # Another thread has closed the queue meanwhile.
            stream.deliver(self.refusal)

    def close(self, error: ApiError) -> None:
        """Ends the requests that are left with this error, and refuses new ones."""
        self.refusal = self.refusal or error
        for stream in self.streams.copy():
            stream.deliver(error)

"""A loaded model behind the one loop that steps it, and the tickets through which callers reach it."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipelines.engine.engine import Engine
from pipelines.engine.events import Error, Event, is_last
from pipelines.engine.long_texts import LongTexts
from pipelines.engine.pooling import PoolingEngine
from pipelines.engine.request import AnyRequest
from pipelines.errors import InterruptedRequestError, PipelinesError, UnloadedError
from pipelines.models.base import PipelineModel
from pipelines.models.compiled import Bucket
from pipelines.models.pooling import PoolingModel, Segment, encode
from pipelines.prompts.pooling import PoolingBuilder
from pipelines.runtime.streams import EventStream, Observer
from pipelines.system.forks import check_not_forked


@dataclass(frozen=True, eq=False)
class Ticket:
    """One call's or one HTTP request's share of a model. Tickets take turns, however much each submits."""

    listener: Callable[[list[Event]], None]
    """Gets each step's events, on whichever thread ran the step. It must not wait, or call the model."""


@dataclass(frozen=True)
class Statistics:
    running: int = 0
    """Sequences that hold pages."""
    pages: int = 0
    pages_in_use: int = 0
    preemptions: int = 0
    guessed_tokens: int = 0
    """By a draft or by prompt lookup, and then checked."""
    accepted_tokens: int = 0


class HostedModel:
    """Made by `Host.load`, and safe on any thread. A model that generates has the subclass `HostedGenerator`.

    `submit`, `cancel` and `clean_up_later` take effect before the next step. They take no lock, so an event loop may
    call them, and so may the garbage collector in the middle of a step. Whoever wants events calls `step`, which runs
    one batch for everyone: a caller that would otherwise block, or the host's own thread.
    """

    def __init__(self, model: PipelineModel, wake_host: Callable[[], None]) -> None:
        self.model = model
        self.name = model.bundle.name
        self.is_loaded = True
        self._start_engine()
        self._wake_host = wake_host
        self._tickets: dict[AnyRequest, Ticket] = {}  # Of the requests that have not ended
        self._orders: deque[tuple[Ticket | None, Sequence[AnyRequest]]] = deque()  # Without a ticket, to cancel
        self._cleanups: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._turnstile = threading.Lock()

    def _start_engine(self) -> None:
        self._engine: Any = self._new_engine()
        self._long_texts = LongTexts()

    def _new_engine(self) -> Engine | PoolingEngine:
        assert isinstance(self.model, PoolingModel)
        return PoolingEngine(self.model)

    def _restart(self, error: PipelinesError) -> None:
        """Ends every request with this error, and starts over."""
        self._start_engine()
        self._deliver([Error(request, error) for request in self._tickets])

    @property
    def pooling_builder(self) -> PoolingBuilder:
        return PoolingBuilder(self.model, self.model.adapter)

    @property
    def has_work(self) -> bool:
        return bool(self._tickets or self._orders)

    @property
    def cache_bytes(self) -> int:
        """What its caches may grow to."""
        return self.model.cache_bytes

    def statistics(self) -> Statistics:
        return Statistics()

    def submit(self, ticket: Ticket, requests: Sequence[AnyRequest]) -> None:
        self._orders.append((ticket, requests))
        self._wake_host()

    def stream(self, requests: Sequence[AnyRequest], observer: Observer) -> EventStream:
        """Submits the requests of an event loop. The host's thread must be running, since a loop cannot step."""
        stream = EventStream(requests, self.cancel, observer)
        self._expect_others()
        self.submit(Ticket(stream.deliver), requests)
        return stream

    def _expect_others(self) -> None:
        """On an event loop, a request may come at any moment."""

    def unload(self) -> None:
        """After the step in progress, ends every request with an error and frees the model's memory."""
        with self.between_steps():
            self.is_loaded = False
            self._free()
            self._restart(UnloadedError(self.name))

    def _free(self) -> None:
        self.model.unload()

    def cancel(self, requests: Sequence[AnyRequest]) -> None:
        """Those that have not ended get no more events."""
        self._orders.append((None, requests))
        self._wake_host()

    def clean_up_later(self, action: Callable[[], None]) -> None:
        self._cleanups.append(action)

    def step(self, *, unless: Callable[[], bool] = lambda: False) -> None:
        """Runs a batch and delivers its events, unless the caller got what it wanted while it waited for its turn."""
        with self.between_steps():
            if self._tickets and not unless():
                self._or_restart(lambda: self._deliver(self._long_texts.merge(self._engine.step())))

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """Threads queue at the turnstile, so that one which steps in a loop cannot keep the others out."""
        check_not_forked()
        with self._turnstile:
            self._lock.acquire()
        try:
            self._or_restart(self._take_orders)
            yield
        finally:
            self._lock.release()

    def encode(self, scratch: Bucket, segments: Sequence[Segment]) -> list[np.ndarray]:
        """Every token's hidden state, computed in the caller's own scratch memory."""
        with self.between_steps():
            return [states.copy() for states in encode(self.model, scratch, segments)]

    def _or_restart(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException:  # After a fault or Ctrl-C halfway, no page count can be trusted.
            self._restart(InterruptedRequestError("the model failed, or was interrupted, during this request"))
            raise

    def _take_orders(self) -> None:
        while self._cleanups:
            self._cleanups.popleft()()
        while self._orders:
            ticket, requests = self._orders.popleft()
            if ticket is None:
                for request in requests:
                    self._remove(request)
            elif self.is_loaded:
                self._tickets.update(dict.fromkeys(requests, ticket))
                self._wake_host()  # It may have looked just now, when they were neither orders nor tickets.
                for part in itertools.chain.from_iterable(map(self._long_texts.split, requests)):
                    self._engine.add(part, ticket)
            else:
                ticket.listener([Error(request, UnloadedError(self.name)) for request in requests])

    def _remove(self, request: AnyRequest) -> None:
        if self._tickets.pop(request, None):
            for part in self._long_texts.forget(request):
                self._engine.cancel(part)

    def _deliver(self, events: Iterable[Event]) -> None:
        deliveries: dict[Ticket, list[Event]] = {}
        for event in events:
            if ticket := self._tickets.get(event.request):
                deliveries.setdefault(ticket, []).append(event)
        for ticket, delivery in deliveries.items():
            ticket.listener(delivery)
            for event in filter(is_last, delivery):
                self._remove(event.request)

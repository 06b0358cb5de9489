"""A loaded model behind the one loop that steps it, and the tickets through which callers reach it."""

import contextlib
import functools
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from architectures.strategies.base import Batcher
from pipelines.engine.events import Error, Event, is_last
from pipelines.engine.request import AnyRequest
from pipelines.engine.texts import PoolingBuilder
from pipelines.engine.windows import AnyEngine, WindowedEngine
from pipelines.errors import InterruptedRequestError, PipelinesError
from pipelines.models.base import PipelineModel
from pipelines.models.forks import check_not_forked
from pipelines.models.pooling import Segment, encode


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


class HostedModel(ABC):
    """Made by `Host.load`. Safe on any thread.

    `submit`, `cancel` and `clean_up_later` take effect before the next step. They take no lock, so an event loop may
    call them, and so may the garbage collector in the middle of a step. Whoever wants events calls `step`, which runs
    one batch for everyone: a caller that would otherwise block, or the host's own thread.
    """

    model: PipelineModel

    def __init__(self, wake_host: Callable[[], None]) -> None:
        self.name = self.model.bundle.name
        self._start_engine()
        self._wake_host = wake_host
        self._tickets: dict[AnyRequest, Ticket] = {}  # Of the requests that have not ended
        self._orders: deque[tuple[Ticket | None, Sequence[AnyRequest]]] = deque()  # Without a ticket, to cancel
        self._cleanups: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._turnstile = threading.Lock()

    @abstractmethod
    def _new_engine(self) -> AnyEngine: ...

    def _start_engine(self) -> None:
        self._engine = self._new_engine()
        self._windowed = WindowedEngine(self._engine)

    def _restart(self, reason: str) -> None:
        """Ends every request with an error, and starts over."""
        self._start_engine()
        self._deliver([Error(request, InterruptedRequestError(reason)) for request in self._tickets])

    @functools.cached_property
    def pooling_builder(self) -> PoolingBuilder:
        if not self.model.bundle.pools:
            raise PipelinesError(f"{self.name} only generates: it has no sentence-transformers modules that pool")
        return PoolingBuilder(self.model)

    @property
    def has_work(self) -> bool:
        return bool(self._tickets or self._orders)

    def statistics(self) -> Statistics:
        return Statistics()

    def submit(self, ticket: Ticket, requests: Sequence[AnyRequest]) -> None:
        self._orders.append((ticket, requests))
        self._wake_host()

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
                self._or_restart(lambda: self._deliver(self._windowed.step()))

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

    def encode(self, scratch: Batcher, segments: Sequence[Segment]) -> list[np.ndarray]:
        """Every token's hidden state, computed in the caller's own scratch memory."""
        with self.between_steps():
            return [states.copy() for states in encode(self.model, scratch, segments)]

    def _or_restart(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException:  # After a fault or Ctrl-C halfway, no page count can be trusted.
            self._restart("the model failed, or was interrupted, during this request")
            raise

    def _take_orders(self) -> None:
        while self._cleanups:
            self._cleanups.popleft()()
        while self._orders:
            ticket, requests = self._orders.popleft()
            if ticket:
                self._tickets.update(dict.fromkeys(requests, ticket))
            for request in requests:
                if ticket:
                    self._windowed.add(request, ticket)
                elif self._tickets.pop(request, None):
                    self._windowed.cancel(request)

    def _deliver(self, events: Sequence[Event]) -> None:
        deliveries: dict[Ticket, list[Event]] = {}
        for event in events:
            if ticket := self._tickets.get(event.request):
                deliveries.setdefault(ticket, []).append(event)
        for ticket, delivery in deliveries.items():
            ticket.listener(delivery)
            for event in filter(is_last, delivery):
                del self._tickets[event.request]

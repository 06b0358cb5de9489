"""The one thread that touches the model, behind a bounded queue."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

from starlette.types import Receive

from pipelines.serve.backends import Backend
from pipelines.serve.guard import left
from pipelines.serve.metrics import Metrics
from pipelines.serve.responses import ApiError

_log = logging.getLogger("pipelines")
Delivery = list[tuple[int, Any, bool]] | Exception


class Ticket:
    """One HTTP request's items, and the way back to its event loop."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items
        self.arrived = time.perf_counter()
        self.inbox: asyncio.Queue[Delivery] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def deliver(self, delivery: Delivery) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody waits.
            self._loop.call_soon_threadsafe(self.inbox.put_nowait, delivery)


class Worker:
    def __init__(self, backend: Backend, metrics: Metrics, max_queue: int) -> None:
        self._backend, self._metrics, self._max_queue = backend, metrics, max_queue
        self._orders: queue.SimpleQueue[tuple[Callable[[Ticket], None], Ticket] | None] = queue.SimpleQueue()
        self._owners: dict[Any, tuple[Ticket, int]] = {}
        self._lock = threading.Lock()
        self._tickets: set[Ticket] = set()
        self._load = 0  # Items accepted and not yet ended
        self.refusal: ApiError | None = None
        """Set once no more work is taken."""
        self.crashed = False
        self.on_crash: Callable[[], None] = lambda: None
        metrics.running.set_function(lambda: backend.running)
        metrics.waiting.set_function(lambda: max(self._load - backend.running, 0))
        self._thread = threading.Thread(target=self._run, name="pipelines-worker", daemon=True)
        self._thread.start()

    def check_open(self) -> None:
        if self.refusal:
            raise ApiError(self.refusal.status, str(self.refusal))

    @contextlib.contextmanager
    def holding_places(self, count: int) -> Iterator[None]:
        """Counts items against the queue while they are being prepared."""
        with self._lock:
            self._check_room(count)
            self._load += count
        try:
            yield
        finally:
            with self._lock:
                self._load -= count

    def _check_room(self, count: int) -> None:
        self.check_open()
        if self._load and self._load + count > self._max_queue:
            raise ApiError(429, f"the queue is full ({self._load} of {self._max_queue}); try again shortly")

    def submit(self, items: Sequence[Any], receive: Receive) -> AsyncIterator[list[tuple[int, Any]]]:
        """Queues the items or refuses them at once. Then gives each step's results, by the items' positions.

        The work is cancelled when one item fails, or when `receive` says that the client has gone.
        """
        ticket = Ticket(items)
        with self._lock:
            self._check_room(len(items))
            self._load += len(items)
            self._tickets.add(ticket)
        self._orders.put((self._add, ticket))

        def end(_: object) -> None:
            self._orders.put((self._cancel, ticket))
            ticket.inbox.put_nowait(ApiError(499, "the client left"))

        watcher = asyncio.create_task(left(receive))
        watcher.add_done_callback(end)
        return self._results(ticket, watcher)

    def stop(self) -> None:
        """Ends the requests that are left with an error, and waits for the step in progress."""
        self._refuse(ApiError(503, "the server is shutting down"))
        self._orders.put(None)
        self._thread.join()

    async def _results(self, ticket: Ticket, watcher: "asyncio.Task[None]") -> AsyncIterator[list[tuple[int, Any]]]:
        unfinished = len(ticket.items)
        try:
            while unfinished:
                delivery = await ticket.inbox.get()
                if isinstance(delivery, Exception):
                    raise delivery
                for _, result, final in delivery:
                    if isinstance(result, Exception):
                        raise result
                    unfinished -= final
                yield [(position, result) for position, result, _ in delivery]
        finally:
            watcher.cancel()

    def _run(self) -> None:
        try:
            while True:
                while not (self._owners and self._orders.empty()):
                    order = self._orders.get()
                    if order is None:
                        for ticket in list(self._tickets):
                            self._cancel(ticket)
                        return
                    order[0](order[1])
                self._step()
        except BaseException:
            _log.exception("The worker has died.")
            self.crashed = True
            self._refuse(ApiError(500, "the server's worker has died"))
            self.on_crash()

    def _add(self, ticket: Ticket) -> None:
        for position, item in enumerate(ticket.items):
            self._owners[item] = ticket, position
            self._backend.add(item, ticket.arrived)

    def _cancel(self, ticket: Ticket) -> None:
        unfinished = [item for item in ticket.items if self._owners.pop(item, None)]
        for item in unfinished:
            self._backend.cancel(item)
        self._metrics.cancelled.inc(len(unfinished))
        with self._lock:
            self._load -= len(unfinished)
            self._tickets.discard(ticket)

    def _step(self) -> None:
        deliveries: defaultdict[Ticket, list[tuple[int, Any, bool]]] = defaultdict(list)
        ended = 0
        for item, result, final in self._backend.step():
            ticket, position = self._owners.pop(item) if final else self._owners[item]
            deliveries[ticket].append((position, result, final))
            ended += final
        with self._lock:
            self._load -= ended
        for ticket, delivery in deliveries.items():
            ticket.deliver(delivery)

    def _refuse(self, error: ApiError) -> None:
        with self._lock:
            self.refusal = self.refusal or error
            for ticket in self._tickets:
                ticket.deliver(error)

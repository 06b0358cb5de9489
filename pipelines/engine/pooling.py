"""The engine that embeds, reranks and classifies: add, cancel, step."""

from collections import OrderedDict
from collections.abc import Hashable

from pipelines.engine.events import End, Event, Vector
from pipelines.engine.request import PoolingRequest
from pipelines.models.pooling import TOKEN_BUDGET, PoolingModel


class PoolingEngine:
    """For one thread at a time. A text takes one step, and a batch is filled from the owners round-robin."""

    def __init__(self, model: PoolingModel) -> None:
        self.model = model
        self._queues: OrderedDict[Hashable, OrderedDict[PoolingRequest, None]] = OrderedDict()
        self._owners: dict[PoolingRequest, Hashable] = {}

    def add(self, request: PoolingRequest, owner: Hashable) -> None:
        self._queues.setdefault(owner, OrderedDict())[request] = None
        self._owners[request] = owner

    def cancel(self, request: PoolingRequest) -> None:
        if request not in self._owners:
            return
        owner = self._owners.pop(request)
        del self._queues[owner][request]
        if not self._queues[owner]:
            del self._queues[owner]

    def step(self) -> list[Event]:
        batch = self._next_batch()
        events: list[Event] = []
        for request, states in zip(batch, self.model.execute([each.windows[0] for each in batch]), strict=True):
            events += [Vector(request, request.head(states)), End(request)]
        return events

    def _next_batch(self) -> list[PoolingRequest]:
        batch: list[PoolingRequest] = []
        tokens = 0
        while self._queues and len(batch) < self.model.max_batch_size:
            owner, queue = next(iter(self._queues.items()))
            request = next(iter(queue))
            tokens += request.prompt_tokens
            if batch and tokens > TOKEN_BUDGET:
                break
            batch.append(request)
            self._queues.move_to_end(owner)
            self.cancel(request)
        return batch

"""The engine that embeds, reranks and classifies: add, cancel, step."""

from collections import OrderedDict
from collections.abc import Hashable

from pipelines.engine.events import End, Event, Vector
from pipelines.engine.request import PoolingRequest
from pipelines.models.pooling import TOKEN_BUDGET, PoolingModel


class PoolingEngine:
    """For one thread at a time. A text takes one step, and a batch is dealt a text from each owner in turn."""

    def __init__(self, model: PoolingModel) -> None:
        self.model = model
        self._lines: OrderedDict[Hashable, OrderedDict[PoolingRequest, None]] = OrderedDict()
        self._owners: dict[PoolingRequest, Hashable] = {}

    def add(self, request: PoolingRequest, owner: Hashable) -> None:
        self._lines.setdefault(owner, OrderedDict())[request] = None
        self._owners[request] = owner

    def cancel(self, request: PoolingRequest) -> None:
        if request not in self._owners:
            return
        owner = self._owners.pop(request)
        del self._lines[owner][request]
        if not self._lines[owner]:
            del self._lines[owner]

    def step(self) -> list[Event]:
        batch = self._next_batch()
        events: list[Event] = []
        for request, states in zip(batch, self.model.encode([each.windows[0] for each in batch]), strict=True):
            events += [Vector(request, request.head(states)), End(request)]
        return events

    def _next_batch(self) -> list[PoolingRequest]:
        batch: list[PoolingRequest] = []
        tokens = 0
        while self._lines and len(batch) < self.model.max_batch_size:
            owner, line = next(iter(self._lines.items()))
            request = next(iter(line))
            tokens += request.prompt_tokens
            if batch and tokens > TOKEN_BUDGET:
                break
            batch.append(request)
            self._lines.move_to_end(owner)
            self.cancel(request)
        return batch

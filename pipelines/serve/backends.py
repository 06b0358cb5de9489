"""The two kinds of work that the worker steps through: generating and encoding."""

import itertools
import time
from typing import Any, Protocol

from pipelines.engine.engine import Engine
from pipelines.engine.request import Request
from pipelines.library.embedder import Embedder, Task
from pipelines.serve.metrics import Metrics

Outcome = tuple[Any, Any, bool]
"""An item, its result or error, and whether that is its last."""


class Backend(Protocol):
    @property
    def running(self) -> int: ...

    def add(self, item: Any, arrived: float) -> None: ...

    def cancel(self, item: Any) -> None: ...

    def step(self) -> list[Outcome]: ...


class Generating:
    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self._engine, self._metrics = engine, metrics
        self._last_token: dict[Request, tuple[float, bool]] = {}  # When, and whether there was one
        pool = engine.model.cache.pool
        metrics.pages.set(pool.size)
        metrics.pages_in_use.set_function(lambda: pool.in_use)

    @property
    def running(self) -> int:
        return len(self._engine.scheduler.running)

    def add(self, item: Request, arrived: float) -> None:
        self._last_token[item] = arrived, False
        self._engine.add(item)

    def cancel(self, item: Request) -> None:
        del self._last_token[item]
        self._engine.cancel(item)

    def step(self) -> list[Outcome]:
        metrics, preemptions = self._metrics, self._engine.scheduler.preemptions
        updates = self._engine.step()
        metrics.preemptions.inc(self._engine.scheduler.preemptions - preemptions)
        now = time.perf_counter()
        for update in updates:
            if count := len(update.token_ids):
                then, started = self._last_token[update.request]
                self._last_token[update.request] = now, True
                metrics.generated_tokens.inc(count)
                if not started:
                    metrics.first_token.observe(now - then)
                for _ in range(count * started):
                    metrics.per_token.observe((now - then) / count)
            if update.final:
                del self._last_token[update.request]
                metrics.prompt_tokens.inc(update.request.prompt_tokens)
                metrics.cached_tokens.inc(update.cached_tokens)
        return [(update.request, update.error or update, update.final) for update in updates]


class Encoding:
    """Texts of different requests share a batch."""

    running = 0

    def __init__(self, embedder: Embedder, metrics: Metrics) -> None:
        self._embedder, self._metrics = embedder, metrics
        self._waiting: dict[Task, None] = {}

    def add(self, item: Task, arrived: float) -> None:
        self._waiting[item] = None

    def cancel(self, item: Task) -> None:
        del self._waiting[item]

    def step(self) -> list[Outcome]:
        tasks = list(itertools.islice(self._waiting, self._embedder.model.max_batch_size))
        outcomes = [(task, result, True) for task, result in zip(tasks, self._embedder.run_batch(tasks), strict=False)]
        for task, _, _ in outcomes:
            del self._waiting[task]
            self._metrics.prompt_tokens.inc(len(task.segment.tokens))
        return outcomes

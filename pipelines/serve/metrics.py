"""The server's Prometheus metrics."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pipelines.engine.events import End, Event, Text
from pipelines.engine.request import AnyRequest
from pipelines.runtime.hosted import Statistics

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class _RuntimeFigures(Collector):
    """Read from the runtime when they are asked for."""

    def __init__(self, statistics: Callable[[], Statistics]) -> None:
        self._statistics = statistics

    def collect(self) -> Iterator[Metric]:
        now = self._statistics()
        yield GaugeMetricFamily("pipelines_running_sequences", "Sequences that hold pages.", now.running)
        yield GaugeMetricFamily("pipelines_kv_pages_in_use", "Pages held by running sequences.", now.pages_in_use)
        yield GaugeMetricFamily("pipelines_kv_pages", "Pages in the pool.", now.pages)
        yield CounterMetricFamily(
            "pipelines_preemptions", "Times that a sequence gave its pages back and waited.", now.preemptions
        )
        yield CounterMetricFamily("pipelines_guessed_tokens", "Guesses that the model checked.", now.guessed_tokens)
        yield CounterMetricFamily("pipelines_accepted_tokens", "Guesses that held.", now.accepted_tokens)


class Metrics:
    def __init__(self, statistics: Callable[[], Statistics]) -> None:
        disable_created_metrics()
        self.registry = CollectorRegistry()
        self.registry.register(_RuntimeFigures(statistics))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "pipelines", registry=self.registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(name, text, namespace="pipelines", registry=self.registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(name, text, namespace="pipelines", registry=self.registry, buckets=_SECONDS)

        self.requests = counter("requests", "HTTP requests answered.", "route", "status")
        self.cancelled = counter("cancelled_sequences", "Sequences dropped before their end.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens found in the prefix cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.waiting = gauge("queue_length", "Sequences or texts waiting to run.")
        self.first_token = histogram("first_token_seconds", "From a request's arrival to its first token.")
        self.per_token = histogram("per_token_seconds", "From one token of a sequence to the next.")


class RequestMeter:
    """Counts and times the events of one HTTP request."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._arrived = time.perf_counter()
        self._last_token: dict[AnyRequest, float] = {}

    def observe(self, events: list[Event]) -> None:
        now = time.perf_counter()
        for event in events:
            if isinstance(event, Text) and event.token_ids:
                self._observe_tokens(event.request, len(event.token_ids), now)
            elif isinstance(event, End):
                self._metrics.prompt_tokens.inc(event.request.prompt_tokens)
                self._metrics.cached_tokens.inc(event.cached_tokens)

    def _observe_tokens(self, request: AnyRequest, count: int, now: float) -> None:
        self._metrics.generated_tokens.inc(count)
        if request in self._last_token:
            for _ in range(count):
                self._metrics.per_token.observe((now - self._last_token[request]) / count)
        else:
            self._metrics.first_token.observe(now - self._arrived)
        self._last_token[request] = now

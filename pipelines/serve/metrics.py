"""The server's Prometheus metrics. Each has the label `model`."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pipelines.engine.events import End, Event, Text
from pipelines.engine.request import AnyRequest
from pipelines.serve.http.record import RequestRecord

Figures = Callable[[], Mapping[str, Mapping[str, int]]]
"""Gives each model's statistics, and how many of its sequences are `waiting`."""
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_FIGURES: tuple[tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str, str], ...] = (
    (GaugeMetricFamily, "queue_length", "waiting", "Sequences or texts waiting to run."),
    (GaugeMetricFamily, "running_sequences", "running", "Sequences that hold pages."),
    (GaugeMetricFamily, "kv_pages_in_use", "pages_in_use", "Pages held by running sequences."),
    (GaugeMetricFamily, "kv_pages", "pages", "Pages in the pool."),
    (CounterMetricFamily, "preemptions", "preemptions", "Times that a sequence gave its pages back and waited."),
    (CounterMetricFamily, "guessed_tokens", "guessed_tokens", "Guesses that the model checked."),
    (CounterMetricFamily, "accepted_tokens", "accepted_tokens", "Guesses that held."),
)


class _RuntimeFigures(Collector):
    """Read from the runtime when they are asked for. An adapter's sequences count as its base's."""

    def __init__(self, figures: Figures) -> None:
        self._figures = figures

    def collect(self) -> Iterator[Metric]:
        now = self._figures()
        for kind, name, key, text in _FIGURES:
            family = kind(f"pipelines_{name}", text, labels=["model"])
            for model, figures in now.items():
                family.add_metric([model], figures[key])
            yield family


@dataclass(frozen=True)
class ModelMetrics:
    cancelled: Counter
    prompt_tokens: Counter
    cached_tokens: Counter
    generated_tokens: Counter
    first_token: Histogram
    per_token: Histogram


class Metrics:
    def __init__(self, figures: Figures) -> None:
        disable_created_metrics()
        self.registry = CollectorRegistry()
        self.registry.register(_RuntimeFigures(figures))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, ("model", *labels), "pipelines", registry=self.registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(name, text, ["model"], "pipelines", registry=self.registry, buckets=_SECONDS)

        self.requests = counter("requests", "HTTP requests answered.", "route", "status")
        self._unlabelled = ModelMetrics(
            cancelled=counter("cancelled_sequences", "Sequences dropped before their end."),
            prompt_tokens=counter("prompt_tokens", "Prompt tokens, cached ones included."),
            cached_tokens=counter("cached_tokens", "Prompt tokens found in the prefix cache."),
            generated_tokens=counter("generated_tokens", "Tokens generated."),
            first_token=histogram("first_token_seconds", "From a request's arrival to its first token."),
            per_token=histogram("per_token_seconds", "From one token of a sequence to the next."),
        )

    def of(self, model: str) -> ModelMetrics:
        return ModelMetrics(**{name: metric.labels(model) for name, metric in vars(self._unlabelled).items()})


class RequestMeter:
    """Counts and times the events of one HTTP request."""

    def __init__(self, metrics: ModelMetrics, record: RequestRecord) -> None:
        self._metrics, self._record = metrics, record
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
                self._record.cached_tokens += event.cached_tokens

    def _observe_tokens(self, request: AnyRequest, count: int, now: float) -> None:
        self._metrics.generated_tokens.inc(count)
        self._record.generated_tokens += count
        if request in self._last_token:
            for _ in range(count):
                self._metrics.per_token.observe((now - self._last_token[request]) / count)
        else:
            self._metrics.first_token.observe(now - self._arrived)
        self._last_token[request] = now

"""The server's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()
        self.registry = CollectorRegistry()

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
        self.running = gauge("running_sequences", "Sequences in the batch.")
        self.pages_in_use = gauge("kv_pages_in_use", "Pages held by running sequences.")
        self.pages = gauge("kv_pages", "Pages in the pool.")
        self.preemptions = counter("preemptions", "Times that a sequence gave its pages back and waited.")
        self.first_token = histogram("first_token_seconds", "From a request's arrival to its first token.")
        self.per_token = histogram("per_token_seconds", "From one token of a sequence to the next.")

"""The models that a server has, by the names that requests may give."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import fastapi

from pipelines.models.adapters import LoadedAdapter
from pipelines.models.base import PipelineModel
from pipelines.prompts.pooling import PoolingBuilder
from pipelines.prompts.requests import RequestBuilder
from pipelines.runtime.generator import HostedGenerator
from pipelines.runtime.host import Host
from pipelines.runtime.hosted import HostedModel
from pipelines.runtime.streams import EventStream
from pipelines.serve.http.errors import WORKER_DIED, ApiError
from pipelines.serve.http.record import record_of
from pipelines.serve.http.responses import printable_name
from pipelines.serve.metrics import Metrics, ModelMetrics
from pipelines.serve.settings import MAX_REQUEST_TOKENS, ServerSettings

Task = Literal["generate", "embed", "rerank", "classify"]
_MOST_LOGGED = 256
_log = logging.getLogger("pipelines")


class RequestQueue:
    """Bounds a model's unfinished work. For the event loop. A model shares its queue with its adapters."""

    def __init__(self, hosted: HostedModel, max_queue: int) -> None:
        self._hosted, self._max_queue = hosted, max_queue
        self.streams: set[EventStream] = set()
        self.load = 0
        """Sequences or texts that are being prepared, or are submitted and have not ended."""

    def figures(self) -> dict[str, int]:
        statistics = self._hosted.statistics()
        return {**vars(statistics), "waiting": max(self.load - statistics.running, 0)}

    def take_places(self, count: int) -> None:
        if self.load and self.load + count > self._max_queue:
            raise ApiError(429, f"the queue is full ({self.load} of {self._max_queue}); try again shortly")
        self.load += count


@dataclass
class ServedModel:
    """A model, or an adapter on one."""

    name: str
    hosted: HostedModel
    adapter: LoadedAdapter | None
    parent: str | None
    """For a named adapter, its base's name."""
    queue: RequestQueue
    metrics: ModelMetrics
    request_builder: RequestBuilder | None
    created: int

    @property
    def model(self) -> PipelineModel:
        return self.hosted.model

    @property
    def tasks(self) -> list[Task]:
        """Those that it was made for. A classifier's encoder embeds too, if a request insists."""
        bundle, classifies = self.model.bundle, self.model.config.score_head is not None
        fits: dict[Task, bool] = {
            "generate": self.request_builder is not None,
            "embed": bundle.pools and not bundle.reranks and not classifies,
            "rerank": bundle.reranks,
            "classify": classifies and not bundle.reranks,
        }
        return [task for task in fits if fits[task]]

    @property
    def builder(self) -> RequestBuilder:
        if self.request_builder is None:
            raise ApiError(
                400, f"{self.name} is an encoder and does not generate; use /v1/embeddings, /v1/rerank or /classify"
            )
        return self.request_builder

    @property
    def pooling_builder(self) -> PoolingBuilder:
        if not self.model.bundle.pools:
            raise ApiError(400, f"{self.name} generates text, and neither embeds nor reranks; use /v1/completions")
        return PoolingBuilder(self.model, self.adapter, most_tokens=MAX_REQUEST_TOKENS)


class Service:
    """Models may be added and removed on any thread, while requests run."""

    def __init__(self, host: Host, settings: ServerSettings) -> None:
        self.host = host
        self.settings = settings
        self.served: dict[str, ServedModel] = {}
        """Replaced at each change, so that a reader needs no lock."""
        self.metrics = Metrics(lambda: {each.name: each.queue.figures() for each in self.bases})
        # Large bodies and schemas are prepared on threads of their own, so that neither holds up an ordinary request.
        self.threads = {
            "small": ThreadPoolExecutor(4, "pipelines-small"),
            "large": ThreadPoolExecutor(1, "pipelines-large"),
            "schemas": ThreadPoolExecutor(2, "pipelines-schemas"),
        }
        self.refusal: ApiError | None = None
        """Set once no more work is taken."""
        self.crashed = False
        self.on_crash: Callable[[], None] = lambda: None
        self._changing = threading.Lock()
        self._logged: set[str] = set()

    @property
    def bases(self) -> list[ServedModel]:
        return [each for each in self.served.values() if not each.parent]

    def add(self, name: str, hosted: HostedModel, adapter: LoadedAdapter | None, parent: str | None = None) -> None:
        builder = None
        if isinstance(hosted, HostedGenerator):
            builder = hosted.builder.with_adapter(adapter)
            builder.defaults = builder.defaults.on_server(self.settings.default_options, builder.has_encoder)
        with self._changing:
            # Each model has its own queue, so that a flood of requests to one refuses none to another.
            queue = self.served[parent].queue if parent else RequestQueue(hosted, self.settings.max_queue)
            served = ServedModel(name, hosted, adapter, parent, queue, self.metrics.of(name), builder, int(time.time()))
            self.served = self.served | {name: served}

    def remove(self, name: str) -> None:
        """An adapter; or a model, which is unloaded with its adapters, and whose requests get an error."""
        with self._changing:
            removed = self.served[name]
            self.served = {key: each for key, each in self.served.items() if name not in (key, each.parent)}
        if not removed.parent:
            removed.hosted.unload()

    def start(self) -> None:
        """Starts the host's thread, since the event loop cannot step a model itself."""
        self.host.start(on_failure=self._crash)

    def close(self, error: ApiError) -> None:
        """Ends the requests that are left with this error, and refuses new ones."""
        self.refusal = self.refusal or error
        for served in self.bases:
            for stream in served.queue.streams.copy():
                stream.deliver(error)

    def stop(self) -> None:
        """Also waits for the step in progress."""
        self.close(ApiError(503, "the server is shutting down"))
        self.host.stop()

    def find(self, name: str | None, http: fastapi.Request, task: Task) -> ServedModel:
        """Without a name, the last model that was made for the task; or the last of all, which may refuse."""
        served = self.served
        if name is None and (bases := self.bases):
            name = ([each for each in bases if task in each.tasks] or bases)[-1].name
        if name not in served:
            message = f"the model is not served: this server has {', '.join(map(repr, served))}, not {name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")
        record_of(http.scope).model = name
        return served[name]

    def log_ignored(self, fields: list[str]) -> None:
        for name in map(printable_name, fields[:_MOST_LOGGED]):
            if name not in self._logged and len(self._logged) < _MOST_LOGGED:
                self._logged.add(name)
                _log.warning("A request has the field %s, which is ignored.", name)

    def _crash(self) -> None:
        self.crashed = True
        self.close(ApiError(500, WORKER_DIED))
        self.on_crash()


def service_of(http: fastapi.Request) -> Service:
    service: Service = http.app.state.service
    return service

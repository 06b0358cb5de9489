"""What the routes share: the hosted model, its queue and the settings."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import fastapi

from pipelines.engine.prompts import RequestBuilder
from pipelines.engine.request import Request
from pipelines.engine.texts import PoolingBuilder
from pipelines.runtime.generator import HostedGenerator
from pipelines.runtime.host import Host
from pipelines.runtime.hosted import HostedModel
from pipelines.serve.admission import RequestQueue
from pipelines.serve.fields import IgnoredLog, ignored_fields
from pipelines.serve.guard import hold
from pipelines.serve.metrics import Metrics
from pipelines.serve.preparation import Preparer, within_token_limit
from pipelines.serve.refusals import WORKER_DIED
from pipelines.serve.responses import IGNORED_FIELDS, UNENFORCED_SCHEMA, ApiError, add_notice
from pipelines.serve.schemas import ForModel
from pipelines.serve.settings import ServerSettings

_MEMORY_PER_BODY_BYTE = 6
"""What a body takes once it is read, parsed and tokenized."""


class Service:
    """Starts the host's thread, since the event loop cannot step a model itself."""

    def __init__(self, host: Host, hosted: HostedModel, settings: ServerSettings) -> None:
        self.settings = settings
        self.name = settings.model_name
        self.started = int(time.time())
        self.model = hosted.model
        self.metrics = Metrics(hosted.statistics)
        self.queue = RequestQueue(hosted, self.metrics, settings.max_queue)
        self.preparer = Preparer(self.queue, self.metrics)
        self.crashed = False
        self.on_crash: Callable[[], None] = lambda: None
        self._host = host
        self._hosted = hosted
        self._ignored = IgnoredLog()
        host.start(on_failure=self._crash)

    def stop(self) -> None:
        """Ends the requests that are left with an error, and waits for the step in progress."""
        self.queue.close(ApiError(503, "the server is shutting down"))
        self._host.stop()

    def check_request(self, body: ForModel, http: fastapi.Request) -> None:
        self.check_name(body.model)
        self.report_ignored(http, ignored_fields(body))

    def report_ignored(self, http: fastapi.Request, names: Iterable[str]) -> None:
        distinct = list(dict.fromkeys(names))
        self._ignored.log(distinct)
        add_notice(http.scope, IGNORED_FIELDS, distinct)

    def functions(self, http: fastapi.Request, tools: Any, kind: str) -> Any:
        """The tools of this type. Any other would have to run on the server, so it is skipped and reported."""
        if not isinstance(tools, list):
            return tools
        kinds = [(tool.get("type") or kind) if isinstance(tool, dict) else kind for tool in tools]
        self.report_ignored(http, (f"tools.{each}" for each in kinds if each != kind))
        return [tool for tool, each in zip(tools, kinds, strict=True) if each == kind]

    async def prepare(
        self, http: fastapi.Request, count: int, making: Iterator[Request], *, has_schema: bool
    ) -> list[Request]:
        """Makes requests to generate, and reports what they leave undone."""
        requests = await self.preparer.prepare(http, count, within_token_limit(making), has_schema=has_schema)
        add_notice(http.scope, IGNORED_FIELDS, requests[0].ignored)
        if grammar := requests[0].sampling.grammar:
            add_notice(http.scope, UNENFORCED_SCHEMA, grammar.verdict.unenforced)
            hold(http.scope, grammar.verdict.size // _MEMORY_PER_BODY_BYTE)
        return requests

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(404, f"this server has {self.name!r}, not {name!r}", param="model", code="model_not_found")

    @property
    def builder(self) -> RequestBuilder:
        if not isinstance(self._hosted, HostedGenerator):
            raise ApiError(
                400, f"{self.name} is an encoder and does not generate; use /v1/embeddings, /v1/rerank or /classify"
            )
        return self._hosted.builder

    @property
    def pooling_builder(self) -> PoolingBuilder:
        if not self.model.bundle.pools:
            raise ApiError(400, f"{self.name} generates text, and neither embeds nor reranks; use /v1/completions")
        return self._hosted.pooling_builder

    def _crash(self) -> None:
        self.crashed = True
        self.queue.close(ApiError(500, WORKER_DIED))
        self.on_crash()

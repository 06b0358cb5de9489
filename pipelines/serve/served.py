"""One name that requests may give: a model, or an adapter on one."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import fastapi

from pipelines.engine.prompts import RequestBuilder
from pipelines.engine.request import AnyRequest, Request
from pipelines.engine.texts import PoolingBuilder
from pipelines.runtime.generator import HostedGenerator
from pipelines.serve.admission import RequestQueue, Step
from pipelines.serve.guard import hold
from pipelines.serve.lineup import Entry
from pipelines.serve.metrics import ModelMetrics, RequestMeter
from pipelines.serve.preparation import Preparer, PreparingThreads, within_token_limit
from pipelines.serve.record import record_of
from pipelines.serve.responses import IGNORED_FIELDS, UNENFORCED_SCHEMA, ApiError, add_notice
from pipelines.serve.settings import MAX_REQUEST_TOKENS

Task = Literal["generate", "embed", "rerank", "classify"]
_MEMORY_PER_BODY_BYTE = 6
"""What a body takes once it is read, parsed and tokenized."""


class Served:
    """An adapter shares its base's queue."""

    def __init__(
        self,
        entry: Entry,
        queue: RequestQueue,
        metrics: ModelMetrics,
        threads: PreparingThreads,
        defaults: Mapping[str, Any],
    ) -> None:
        self.name, self.parent = entry.name, entry.parent
        self.model = entry.hosted.model
        self.chat_template = self.model.template_with(entry.adapter)
        self.preparer = Preparer(queue, metrics, threads)
        self.defaults = defaults
        """Generation options for requests that leave them unset."""
        self._entry, self._queue, self._metrics = entry, queue, metrics
        self._builder = None
        if isinstance(entry.hosted, HostedGenerator):
            self._builder = entry.hosted.builder.with_adapter(entry.adapter)
            self._builder.defaults = self._builder.defaults.overridden(defaults)

    @property
    def tasks(self) -> list[Task]:
        """Those that it was made for. A classifier's encoder embeds too, if a request insists."""
        bundle, classifies = self.model.bundle, self.model.config.score_head is not None
        fits: dict[Task, bool] = {
            "generate": self._builder is not None,
            "embed": bundle.pools and not bundle.reranks and not classifies,
            "rerank": bundle.reranks,
            "classify": classifies and not bundle.reranks,
        }
        return [task for task in fits if fits[task]]

    @property
    def builder(self) -> RequestBuilder:
        if self._builder is None:
            raise ApiError(
                400, f"{self.name} is an encoder and does not generate; use /v1/embeddings, /v1/rerank or /classify"
            )
        return self._builder

    @property
    def pooling_builder(self) -> PoolingBuilder:
        if not self.model.bundle.pools:
            raise ApiError(400, f"{self.name} generates text, and neither embeds nor reranks; use /v1/completions")
        return self._entry.hosted.pooling_builder.with_adapter(self._entry.adapter).limited_to(MAX_REQUEST_TOKENS)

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

    def submit(self, requests: Sequence[AnyRequest], http: fastapi.Request) -> AsyncIterator[Step]:
        record = record_of(http.scope)
        record.prompt_tokens = sum(request.prompt_tokens for request in requests)
        requests = [replace(request, caller=record.caller) for request in requests]
        return self._queue.submit(requests, http.receive, RequestMeter(self._metrics, record))

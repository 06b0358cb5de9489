"""The Ray Serve deployments: replicas that each run the single server's app, behind a gateway.

Ray routes an HTTP request before its body is read, so the gateway reads it and routes by its prompt.
"""

import asyncio
import contextlib
import logging
import math
import os
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import prometheus_client
import ray
from prometheus_client.metrics_core import Metric
from ray import serve
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica as ray_replica
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from dataprocessing.tokenizer import Tokenizer
from pipelines.bundle.manifest import TOKENIZER
from pipelines.options import LoadOptions
from pipelines.runtime.generator import HostedGenerator
from pipelines.runtime.host import HOST, find
from pipelines.serve import protocols
from pipelines.serve.app import create_app
from pipelines.serve.http.access import snapshot_scopes
from pipelines.serve.http.errors import ApiError
from pipelines.serve.http.guard import guarded, left, replaying
from pipelines.serve.http.request_log import logged
from pipelines.serve.http.responses import route_of
from pipelines.serve.loading import load_models
from pipelines.serve.ray.routing import preference, prefix_key
from pipelines.serve.service import Service
from pipelines.serve.settings import ServerSettings

_ATTEMPTS = 3
_HEALTH_PATIENCE = 5
_REPLICA_LOST = (ray.exceptions.RayError, RayServeException)
_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "root_path", "query_string", "headers")


def _log_to_stderr(settings: ServerSettings) -> None:
    """Ray keeps what an actor writes there, and shows it where the application was started."""
    logger = logging.getLogger("pipelines")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(settings.log_level.upper())


def _keep_to_loopback() -> None:
    """Even on a node that is on loopback, Ray Serve would open each replica's port on every interface."""
    if ray.util.get_node_ip_address() == "127.0.0.1":
        ray_replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, "127.0.0.1:0")


class PrefixRouter(RequestRouter):
    def initialize_state(self, **_: Any) -> None:
        self._routed: Counter[str] = Counter()  # Requests in flight, by replica

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        key = pending_request.kwargs.get("prefix") if pending_request else None
        return [[replicas[name]] for name in preference(key, {name: self._routed[name] for name in replicas})]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: Any, result: Any) -> None:
        self._routed[replica_id.unique_id] += 1

    def on_request_completed(self, replica_id: Any, internal_request_id: str) -> None:
        self._routed -= Counter([replica_id.unique_id])


class Replica:
    def __init__(self, bundle: str, options: LoadOptions, settings: ServerSettings, snapshot: str | None) -> None:
        _keep_to_loopback()
        found = find(bundle, options)
        if "threads" not in found.plan.backend.refused_options:
            cores = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
            options = replace(options, threads=math.ceil(cores))
        _log_to_stderr(settings)
        self._service = Service(HOST, replace(settings, cors_origins=()))
        load_models(self._service, {settings.model_name: found}, options)
        if snapshot and isinstance(hosted := self._service.bases[0].hosted, HostedGenerator):
            hosted.load_snapshot(Path(snapshot), hosted.model.adapter, served_to=snapshot_scopes(settings))
        self._service.start()
        self._app = create_app(self._service)

    async def handle(self, scope: Scope, body: bytes, *, prefix: bytes | None) -> AsyncIterator[Message]:
        """The app's messages for one request. Ray cancels this when the gateway does."""
        messages: asyncio.Queue[Message | None] = asyncio.Queue()
        gone = asyncio.Event()

        async def disconnect() -> Message:
            await gone.wait()
            return {"type": "http.disconnect"}

        task = asyncio.ensure_future(self._app(scope, replaying(body, disconnect), messages.put))
        task.add_done_callback(lambda _: messages.put_nowait(None))
        try:
            while message := await messages.get():
                yield message
        finally:
            gone.set()

    def metrics(self) -> list[Metric]:
        labels = {"replica": serve.get_replica_context().replica_id.unique_id, "pid": str(os.getpid())}
        families = list(self._service.metrics.registry.collect())
        for family in families:
            family.samples = [sample._replace(labels=sample.labels | labels) for sample in family.samples]
        return families

    def check_health(self) -> None:
        if self._service.refusal:
            raise RuntimeError(str(self._service.refusal))


@serve.ingress()
class Gateway:
    def __init__(self, replicas: Any, bundle: str, settings: ServerSettings) -> None:
        _keep_to_loopback()
        protocols.routers()  # Each module says how its errors look.
        self._replicas = replicas
        self._streams = replicas.options(stream=True, method_name="handle")
        self._tokenizer = Tokenizer(Path(bundle) / TOKENIZER, {})
        self._settings = settings

    def __serve_build_asgi_app__(self) -> Any:
        _log_to_stderr(self._settings)
        return logged(guarded(self._app, self._settings), only_refusals=True)  # The replicas log the rest.

    async def _app(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        path = route_of(scope)
        if path == "/metrics":
            await (await self._metrics())(scope, receive, send)
            return
        body = (await receive())["body"]
        relay = asyncio.ensure_future(self._relay(scope, body, receive, send))
        watcher = asyncio.ensure_future(left(receive))
        patience = _HEALTH_PATIENCE if path == "/health" else None
        try:
            done, _ = await asyncio.wait([relay, watcher], timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        finally:
            relay.cancel()
            watcher.cancel()
        if not done:
            await ApiError(503, "no replica is ready")(scope, receive, send)
        elif relay in done:
            relay.result()

    async def _relay(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """A request is tried again for as long as nothing of its answer has been sent."""
        key = await run_in_threadpool(prefix_key, body, self._tokenizer, route_of(scope)) if body else None
        error = ApiError(503, "the replica that had this request was lost; try again")
        for _ in range(_ATTEMPTS):
            answer = self._streams.remote(
                {name: scope[name] for name in _SCOPE_KEYS if name in scope}, body, prefix=key
            )
            start, begun = None, False
            try:
                async for message in answer:
                    if message["type"] == "http.response.start":
                        start = message
                        continue
                    if start and not begun:
                        begun = True
                        await send(start)
                    await send(message)
                return
            except BackPressureError:
                error = ApiError(429, "the queue is full; try again shortly")
                break
            except _REPLICA_LOST:
                if begun:
                    await send({"type": "http.response.body", "body": error.event(scope)})
                    return
            except asyncio.CancelledError:
                answer.cancel()
                raise
        await error(scope, receive, send)

    async def _metrics(self) -> Response:
        merged: dict[str, Metric] = {}
        with contextlib.suppress(TimeoutError, *_REPLICA_LOST):
            answers = self._replicas.broadcast("metrics")
            results = await answers.results_async(timeout_s=_HEALTH_PATIENCE, return_exceptions=True)
            for families in (each for each in results if isinstance(each, list)):
                for family in families:
                    if merged.setdefault(family.name, family) is not family:
                        merged[family.name].samples += family.samples
        text = prometheus_client.generate_latest(_Collected(list(merged.values())))
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


class _Collected(prometheus_client.CollectorRegistry):
    def __init__(self, families: list[Metric]) -> None:
        super().__init__()
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families

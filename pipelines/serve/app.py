"""Puts the protocols, the page, the metrics and the health route together as one application."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import fastapi
import prometheus_client
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from typing_extensions import TypedDict

from pipelines.serve import protocols
from pipelines.serve.http.errors import ApiError, as_api_error
from pipelines.serve.http.guard import guarded, is_json
from pipelines.serve.http.invalid_bodies import describe_invalid
from pipelines.serve.http.record import record_of
from pipelines.serve.http.request_log import logged
from pipelines.serve.http.responses import documented, json_response, notices
from pipelines.serve.service import Service
from pipelines.version import __version__

_PAGE = Path(__file__).parent / "page"
_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


class Health(TypedDict):
    status: Literal["ok"]


def create_app(service: Service) -> ASGIApp:
    app = fastapi.FastAPI(title="max-pipelines", version=__version__, redoc_url=None, redirect_slashes=False)
    app.state.service = service
    # The guard checks the key. This only tells the OpenAPI page about it.
    key = [fastapi.Depends(HTTPBearer(auto_error=False))] if service.settings.keys else []
    for router in protocols.routers():
        app.include_router(router, dependencies=key)
    for path, name in (("/", "index.html"), ("/page.js", "page.js"), ("/page.css", "page.css")):
        app.get(path, include_in_schema=False)(_page_file(name))

    @app.get("/metrics", response_class=PlainTextResponse, dependencies=key)
    async def metrics() -> Response:
        """Prometheus text."""
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/health", **documented(Health))
    async def health() -> Response:
        """200 only while requests can be served."""
        if service.refusal:
            raise ApiError(503, str(service.refusal))
        return json_response({"status": "ok"})

    @app.exception_handler(RequestValidationError)
    async def invalid(http: fastapi.Request, error: RequestValidationError) -> Response:
        if not is_json(http.headers):
            return ApiError(400, "the body must be JSON, sent with 'Content-Type: application/json'").response(
                http.scope
            )
        name = error.body.get("model") if isinstance(error.body, dict) else None
        if isinstance(name, str) and name in service.served:
            record_of(http.scope).model = name
        return describe_invalid(error.errors(), error.body).response(http.scope)

    @app.exception_handler(HTTPException)
    async def unroutable(http: fastapi.Request, error: HTTPException) -> Response:
        if error.status_code == 400:  # FastAPI could not decode it.
            return ApiError(
                400, "the body is not valid JSON in UTF-8, or has a number of thousands of digits"
            ).response(http.scope)
        return ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path}").response(http.scope)

    app.add_middleware(_answering)
    return logged(_reporting(guarded(app, service.settings), service))


def _page_file(name: str) -> Callable[[], Response]:
    return lambda: FileResponse(_PAGE / name, headers={"Content-Security-Policy": _POLICY})


def _answering(app: ASGIApp) -> ASGIApp:
    """Starlette's own last resort would log the error's message, which may quote a prompt."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except Exception as error:
            await as_api_error(error)(scope, receive, send)

    return answer


def _reporting(app: ASGIApp, service: Service) -> ASGIApp:
    """Counts each reply as it starts, and adds its notices."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        async def report(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *notices(scope)]
                route = getattr(scope.get("route"), "path", "other")
                service.metrics.requests.labels(record_of(scope).model, route, message["status"]).inc()
            await send(message)

        await app(scope, receive, report)

    return answer

"""Puts the routes together, and gives every error its protocol's shape."""

import fastapi
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipelines.serve.embeddings import add_embedding_routes
from pipelines.serve.generation import add_generation_routes
from pipelines.serve.guard import guarded, is_json
from pipelines.serve.info import add_info_routes, add_open_routes
from pipelines.serve.protocols.anthropic_messages import add_messages_routes
from pipelines.serve.protocols.cohere_embed import add_cohere_routes
from pipelines.serve.protocols.openai_responses import add_responses_routes
from pipelines.serve.record import record_of
from pipelines.serve.refusals import as_api_error, describe_invalid
from pipelines.serve.request_log import logged
from pipelines.serve.responses import ApiError, notices
from pipelines.serve.service import Service
from pipelines.version import __version__

_ROUTES = (
    add_generation_routes,
    add_responses_routes,
    add_messages_routes,
    add_embedding_routes,
    add_cohere_routes,
    add_info_routes,
)


def create_app(service: Service) -> ASGIApp:
    app = fastapi.FastAPI(title="max-pipelines", version=__version__, redoc_url=None, redirect_slashes=False)
    # The guard checks the key. This only tells the OpenAPI page about it.
    router = fastapi.APIRouter(
        dependencies=[fastapi.Depends(HTTPBearer(auto_error=False))] if service.settings.keys else []
    )
    for add_routes in _ROUTES:
        add_routes(router, service)
    app.include_router(router)
    add_open_routes(app, service)

    @app.exception_handler(RequestValidationError)
    async def invalid(http: fastapi.Request, error: RequestValidationError) -> Response:
        if not is_json(http.headers):
            return ApiError(400, "the body must be JSON, sent with 'Content-Type: application/json'").response()
        name = error.body.get("model") if isinstance(error.body, dict) else None
        if isinstance(name, str) and name in service.served:
            record_of(http.scope).model = name
        return describe_invalid(error.errors(), error.body).response()

    @app.exception_handler(HTTPException)
    async def unroutable(http: fastapi.Request, error: HTTPException) -> Response:
        if error.status_code == 400:  # FastAPI could not decode it.
            return ApiError(
                400, "the body is not valid JSON in UTF-8, or has a number of thousands of digits"
            ).response()
        return ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path}").response()

    app.add_middleware(_answering)
    app.add_middleware(_with_notices)
    return logged(_counted(guarded(app, service.settings), service))


def _answering(app: ASGIApp) -> ASGIApp:
    """Starlette's own last resort would log the error's message, which may quote a prompt."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except Exception as error:
            await as_api_error(error).response()(scope, receive, send)

    return answer


def _with_notices(app: ASGIApp) -> ASGIApp:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        async def add(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *notices(scope)]
            await send(message)

        await app(scope, receive, add)

    return answer


def _counted(app: ASGIApp, service: Service) -> ASGIApp:
    async def count(scope: Scope, receive: Receive, send: Send) -> None:
        async def observe(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "other")
                service.metrics.requests.labels(record_of(scope).model, route, message["status"]).inc()
            await send(message)

        await app(scope, receive, observe)

    return count

"""The routes that run no model: the tokenizer, the models' cards, health, metrics and the page."""

from collections.abc import Callable, Iterator
from pathlib import Path

import fastapi
import prometheus_client
from starlette.responses import FileResponse, PlainTextResponse, Response

from pipelines.errors import user_errors
from pipelines.models.base import PipelineModel
from pipelines.serve import responses, schemas
from pipelines.serve.responses import ApiError, documented, json_response
from pipelines.serve.served import Served
from pipelines.serve.service import Service
from pipelines.serve.settings import MAX_TOKENIZE_BYTES

_PAGE = Path(__file__).parent / "page"
_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


def add_info_routes(router: fastapi.APIRouter, service: Service) -> None:
    def card(served: Served) -> responses.ModelCard:
        return {
            "id": served.name,
            "object": "model",
            "created": service.started,
            "owned_by": "max-pipelines",
            "max_model_len": served.model.max_length,
            "tasks": list(served.tasks),
            "parent": served.parent,
        }

    async def answer(served: Served, http: fastapi.Request, work: Callable[[PipelineModel], object]) -> Response:
        def reply() -> Iterator[Response]:
            with user_errors():
                body = work(served.model)
            yield json_response(body)

        return (await served.preparer.prepare(http, 1, reply()))[0]

    @router.post("/tokenize", **documented(responses.Tokens))
    async def tokenize(body: schemas.TokenizeRequest, http: fastapi.Request) -> Response:
        served = service.admit(body, http, "generate")
        if (size := len(body.prompt.encode(errors="replace"))) > MAX_TOKENIZE_BYTES:
            raise ApiError(400, f"prompt has {size} bytes, but the limit is {MAX_TOKENIZE_BYTES}", param="prompt")
        return await answer(
            served,
            http,
            lambda model: {"tokens": model.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)},
        )

    @router.post("/detokenize", **documented(responses.Detokenized))
    async def detokenize(body: schemas.DetokenizeRequest, http: fastapi.Request) -> Response:
        served = service.admit(body, http, "generate")
        return await answer(
            served, http, lambda model: {"prompt": model.tokenizer.decode(model.checked_ids(body.tokens))}
        )

    @router.get("/tokenizer_info", **documented(responses.TokenizerInfo))
    async def tokenizer_info(http: fastapi.Request, model: str | None = None) -> Response:
        served = service.find(model, http, "generate")
        special = served.model.tokenizer.special_tokens
        info = {name: special.get(name) for name in responses.TokenizerInfo.__annotations__}
        return json_response({**info, "chat_template": served.chat_template})

    @router.get("/v1/models", **documented(responses.ModelList))
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card(served) for served in service.served.values()]})

    @router.get("/v1/models/{name:path}", **documented(responses.ModelCard))
    async def retrieve_model(name: str, http: fastapi.Request) -> Response:
        return json_response(card(service.find(name, http, "generate")))

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Prometheus text."""
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


def add_open_routes(app: fastapi.FastAPI, service: Service) -> None:
    @app.get("/health", **documented(responses.Health))
    async def health() -> Response:
        """200 only while requests can be served."""
        if service.refusal:
            raise ApiError(503, str(service.refusal))
        return json_response({"status": "ok"})

    def static(name: str) -> Callable[[], Response]:
        return lambda: FileResponse(_PAGE / name, headers={"Content-Security-Policy": _POLICY})

    for path, name in (("/", "index.html"), ("/page.js", "page.js"), ("/page.css", "page.css")):
        app.get(path, include_in_schema=False)(static(name))

"""The routes that run no model: the tokenizer, the model's card, health, metrics and the page."""

from collections.abc import Callable, Iterator
from pathlib import Path

import fastapi
import prometheus_client
from starlette.responses import FileResponse, PlainTextResponse, Response

from pipelines.errors import user_errors
from pipelines.serve import responses, schemas
from pipelines.serve.responses import ApiError, documented, json_response
from pipelines.serve.service import Service
from pipelines.serve.settings import MAX_TOKENIZE_BYTES

_PAGE = Path(__file__).parent / "page"
_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


def add_info_routes(router: fastapi.APIRouter, service: Service) -> None:
    model = service.model
    card: responses.ModelCard = {
        "id": service.name,
        "object": "model",
        "created": service.started,
        "owned_by": "max-pipelines",
        "max_model_len": model.max_length,
    }

    async def answer(http: fastapi.Request, work: Callable[[], object]) -> Response:
        def reply() -> Iterator[Response]:
            with user_errors():
                body = work()
            yield json_response(body)

        return (await service.preparer.prepare(http, 1, reply()))[0]

    @router.post("/tokenize", **documented(responses.Tokens))
    async def tokenize(body: schemas.TokenizeRequest, http: fastapi.Request) -> Response:
        service.check_request(body, http)
        if (size := len(body.prompt.encode(errors="replace"))) > MAX_TOKENIZE_BYTES:
            raise ApiError(400, f"prompt has {size} bytes, but the limit is {MAX_TOKENIZE_BYTES}", param="prompt")
        return await answer(
            http, lambda: {"tokens": model.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)}
        )

    @router.post("/detokenize", **documented(responses.Detokenized))
    async def detokenize(body: schemas.DetokenizeRequest, http: fastapi.Request) -> Response:
        service.check_request(body, http)
        return await answer(http, lambda: {"prompt": model.tokenizer.decode(model.checked_ids(body.tokens))})

    @router.get("/tokenizer_info", **documented(responses.TokenizerInfo))
    async def tokenizer_info() -> Response:
        info = {name: model.tokenizer.special_tokens.get(name) for name in responses.TokenizerInfo.__annotations__}
        return json_response({**info, "chat_template": model.chat_template})

    @router.get("/v1/models", **documented(responses.ModelList))
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @router.get("/v1/models/{name:path}", **documented(responses.ModelCard))
    async def retrieve_model(name: str) -> Response:
        service.check_name(name)
        return json_response(card)

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Prometheus text."""
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


def add_open_routes(app: fastapi.FastAPI, service: Service) -> None:
    @app.get("/health", **documented(responses.Health))
    async def health() -> Response:
        """200 only while requests can be served."""
        if service.queue.refusal:
            raise ApiError(503, str(service.queue.refusal))
        return json_response({"status": "ok"})

    def static(name: str) -> Callable[[], Response]:
        return lambda: FileResponse(_PAGE / name, headers={"Content-Security-Policy": _POLICY})

    for path, name in (("/", "index.html"), ("/page.js", "page.js"), ("/page.css", "page.css")):
        app.get(path, include_in_schema=False)(static(name))

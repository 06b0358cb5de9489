"""OpenAI's routes that list the models."""

from typing import Literal

import fastapi
from starlette.responses import Response
from typing_extensions import TypedDict

from pipelines.serve.http.responses import documented, json_response
from pipelines.serve.service import ServedModel, service_of

router = fastapi.APIRouter()


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    tasks: list[str]
    parent: str | None


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


@router.get("/v1/models", **documented(ModelList))
async def list_models(http: fastapi.Request) -> Response:
    return json_response({"object": "list", "data": list(map(_card, service_of(http).served.values()))})


@router.get("/v1/models/{name:path}", **documented(ModelCard))
async def retrieve_model(name: str, http: fastapi.Request) -> Response:
    return json_response(_card(service_of(http).find(name, http, "generate")))


def _card(served: ServedModel) -> ModelCard:
    return {
        "id": served.name,
        "object": "model",
        "created": served.created,
        "owned_by": "max-pipelines",
        "max_model_len": served.model.max_length,
        "tasks": list(served.tasks),
        "parent": served.parent,
    }

"""Cohere's route for embeddings, in both its versions."""

import uuid
from collections.abc import Iterator
from typing import ClassVar, Literal

import fastapi
from pydantic import Field
from starlette.responses import Response

from pipelines.engine.request import PoolingRequest
from pipelines.options import EmbeddingOptions
from pipelines.serve.exchange import Exchange
from pipelines.serve.fields import WITHOUT_EFFECT, ForModel, Items, refuse
from pipelines.serve.http.responses import Json, documented, route_of
from pipelines.serve.vectors import PURPOSE, encoded, prompt_for

router = fastapi.APIRouter()

_FIRST_VERSION = "/v1/embed"


class CohereEmbedRequest(ForModel):
    texts: Items[str]
    input_type: str | None = Field(None, description=PURPOSE)
    embedding_types: list[Literal["float", "base64"]] | None = None
    output_dimension: int | None = Field(None, ge=1)
    truncate: Literal["END", "NONE"] | None = None
    priority: int | None = WITHOUT_EFFECT

    unsupported: ClassVar = {
        **refuse("images inputs", "send texts"),
        **refuse("max_tokens", "use truncate"),
    }


@router.post(_FIRST_VERSION, **documented(dict))
@router.post("/v2/embed", **documented(dict))
async def embed(body: CohereEmbedRequest, http: fastapi.Request) -> Response:
    """Cohere's protocol. The first version gives a plain list, unless `embedding_types` is set."""
    exchange = Exchange(http, body, "embed")
    builder, forms = exchange.served.pooling_builder, body.embedding_types or ["float"]
    options = EmbeddingOptions(
        prompt_name=prompt_for(builder, body.input_type, "input_type"),
        dimensions=body.output_dimension,
        truncate=None if body.truncate is None else body.truncate == "END",
    )

    def make_requests() -> Iterator[PoolingRequest]:
        make, _ = builder.for_embedding(options)
        yield from map(make, body.texts)

    requests = await exchange.prepare(len(body.texts), make_requests())
    vectors = await exchange.pool(requests, lambda vector: {form: encoded(vector, form) for form in forms})
    by_form = {form: [vector[form] for vector in vectors] for form in forms}
    is_plain = route_of(http.scope) == _FIRST_VERSION and not body.embedding_types
    meta: Json = {"billed_units": {"input_tokens": sum(request.prompt_tokens for request in requests)}}
    if cut := [index for index, request in enumerate(requests) if request.truncated]:
        meta["warnings"] = [f"texts[{index}] was truncated" for index in cut]
    reply = {
        "id": uuid.uuid4().hex,
        "response_type": "embeddings_floats" if is_plain else "embeddings_by_type",
        "embeddings": by_form["float"] if is_plain else by_form,
        "texts": body.texts,
        "meta": meta,
    }
    return exchange.pooled_response(reply, requests)

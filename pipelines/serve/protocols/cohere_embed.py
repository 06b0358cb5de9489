"""Cohere's route for embeddings, in both its versions."""

import uuid
from collections.abc import Iterator
from typing import Any

import fastapi
import numpy as np
from starlette.responses import Response

from pipelines.engine.request import PoolingRequest
from pipelines.options import EmbeddingOptions
from pipelines.serve.pooled import answer_pooled, encoded, prompt_for
from pipelines.serve.protocol_schemas import CohereEmbedRequest
from pipelines.serve.responses import documented, route_of
from pipelines.serve.service import Service

_FIRST_VERSION = "/v1/embed"


def add_cohere_routes(router: fastapi.APIRouter, service: Service) -> None:
    @router.post(_FIRST_VERSION, **documented(dict))
    @router.post("/v2/embed", **documented(dict))
    async def embed(body: CohereEmbedRequest, http: fastapi.Request) -> Response:
        """Cohere's protocol. The first version gives a plain list, unless `embedding_types` is set."""
        served = service.admit(body, http, "embed")
        builder, forms = served.pooling_builder, body.embedding_types or ["float"]
        options = EmbeddingOptions(
            prompt_name=prompt_for(builder, body.input_type, "input_type"),
            dimensions=body.output_dimension,
            truncate=None if body.truncate is None else body.truncate == "END",
        )

        def requests() -> Iterator[PoolingRequest]:
            make, _ = builder.for_embedding(options)
            yield from map(make, body.texts)

        def convert(vector: np.ndarray) -> dict[str, Any]:
            return {form: encoded(vector, form) for form in forms}

        def describe(vectors: list[dict[str, Any]], made: list[PoolingRequest]) -> dict:
            by_form = {form: [vector[form] for vector in vectors] for form in forms}
            is_plain = route_of(http.scope) == _FIRST_VERSION and not body.embedding_types
            meta: dict[str, Any] = {"billed_units": {"input_tokens": sum(request.prompt_tokens for request in made)}}
            if cut := [index for index, request in enumerate(made) if request.truncated]:
                meta["warnings"] = [f"texts[{index}] was truncated" for index in cut]
            return {
                "id": uuid.uuid4().hex,
                "response_type": "embeddings_floats" if is_plain else "embeddings_by_type",
                "embeddings": by_form["float"] if is_plain else by_form,
                "texts": body.texts,
                "meta": meta,
            }

        return await answer_pooled(served, http, len(body.texts), requests(), convert, describe)

"""The embeddings, reranking and classifying routes."""

import uuid
from collections.abc import Iterator
from typing import Any

import fastapi
import numpy as np
from starlette.responses import Response

from pipelines.engine.request import PoolingRequest
from pipelines.engine.texts import PoolingBuilder
from pipelines.options import (
    CLASSIFY_ROUTE,
    EMBEDDINGS_ROUTE,
    RERANK_ROUTE,
    ClassifyOptions,
    EmbeddingOptions,
    RerankOptions,
)
from pipelines.runtime.results import classification, cut_mark, ranking
from pipelines.serve import responses, schemas
from pipelines.serve.option_fields import given_options
from pipelines.serve.pooled import answer_pooled, encoded, indexed, prompt_for
from pipelines.serve.responses import ApiError, documented
from pipelines.serve.service import Service


def add_embedding_routes(router: fastapi.APIRouter, service: Service) -> None:
    @router.post(EMBEDDINGS_ROUTE, **documented(responses.EmbeddingResponse))
    async def embeddings(body: schemas.EmbeddingRequest, http: fastapi.Request) -> Response:
        """One vector for each input."""
        served = service.admit(body, http, "embed")

        def convert(vector: np.ndarray) -> dict:
            return {"object": "embedding", "embedding": encoded(vector, body.encoding_format)}

        def describe(results: list[dict], requests: list[PoolingRequest]) -> dict:
            return {"object": "list", "data": indexed(results, requests)}

        count = len(schemas.as_list(body.input))
        return await answer_pooled(
            served, http, count, _embedding_requests(served.pooling_builder, body), convert, describe
        )

    async def rerank(body: schemas.RerankRequest, http: fastapi.Request) -> Response:
        """The documents by a cross-encoder's score for the query, best first."""
        served = service.admit(body, http, "rerank")
        builder = served.pooling_builder
        options = RerankOptions.from_keywords(given_options(RerankOptions, RERANK_ROUTE, body))
        texts = [document if isinstance(document, str) else document.text for document in body.documents]

        def requests() -> Iterator[PoolingRequest]:
            make = builder.for_reranking(body.query, options, document_limit=body.max_tokens_per_doc)
            yield from map(make, texts)

        def describe(scores: list[float], made: list[PoolingRequest]) -> dict:
            results: list[dict[str, Any]] = [
                {"index": each.index, "relevance_score": each.relevance_score, **cut_mark(each.truncated)}
                for each in ranking(scores, [request.truncated for request in made], options.top_n)
            ]
            if body.return_documents:
                results = [{**result, "document": {"text": texts[result["index"]]}} for result in results]
            return {"id": f"rerank-{uuid.uuid4().hex}", "results": results}

        return await answer_pooled(served, http, len(texts), requests(), np.ndarray.item, describe)

    for path in (RERANK_ROUTE, "/v2/rerank", "/rerank"):
        router.post(path, **documented(responses.RerankResponse))(rerank)

    @router.post(CLASSIFY_ROUTE, **documented(responses.ClassifyResponse))
    async def classify(body: schemas.ClassifyRequest, http: fastapi.Request) -> Response:
        """For each text or pair, its best label, and every label's probability in the order of `labels`."""
        served = service.admit(body, http, "classify")
        options = ClassifyOptions.from_keywords(given_options(ClassifyOptions, CLASSIFY_ROUTE, body))
        make, labels = served.pooling_builder.for_classifying(options)
        items = schemas.as_list(body.input)

        def convert(vector: np.ndarray) -> dict:
            probs = vector.tolist()
            return {"label": classification(labels, probs).label, "probs": probs}

        def describe(results: list[dict], requests: list[PoolingRequest]) -> dict:
            return {"labels": labels, "data": indexed(results, requests)}

        return await answer_pooled(served, http, len(items), map(make, items), convert, describe)


def _embedding_requests(builder: PoolingBuilder, body: schemas.EmbeddingRequest) -> Iterator[PoolingRequest]:
    given = given_options(EmbeddingOptions, EMBEDDINGS_ROUTE, body)
    purposes = [name for name in ("prompt_name", "task", "input_type") if getattr(body, name)]
    if len(purposes) > 1:
        raise ApiError(400, f"{purposes[1]} does not go with {purposes[0]}", param=purposes[1])
    if body.task or body.input_type:
        given["prompt_name"] = prompt_for(builder, body.task or body.input_type, purposes[0])
    make, _ = builder.for_embedding(EmbeddingOptions.from_keywords(given | {"normalize": body.normalized}))
    for text in schemas.as_list(body.input):
        if isinstance(text, list):
            _check_own_ids(builder, text)
        yield make(text.text if isinstance(text, schemas.Document) else text)


def _check_own_ids(builder: PoolingBuilder, ids: list[int]) -> None:
    """Some clients tokenize for OpenAI's models, whatever the server. Most of their ids are in our vocabulary too."""
    before, after = builder.model.tokenizer.frame
    size = builder.model.config.vocab_size
    if foreign := [token for token in (min(ids), max(ids)) if not 0 <= token < size]:
        problem = f"token id {foreign[0]} is not in the model's vocabulary (0 to {size - 1})"
    elif ids[: len(before)] != before or ids[len(ids) - len(after) :] != after:
        problem = f"its token ids do not start with {before} and end with {after}, as this model's do"
    else:
        return
    raise ApiError(
        400,
        f"input seems to be from another tokenizer: {problem}. Send text instead; "
        "with LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False",
        param="input",
    )

"""The embeddings, reranking and classifying routes."""

import base64
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import fastapi
import msgspec
import numpy as np
from starlette.responses import Response

from pipelines.engine.events import Vector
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
from pipelines.runtime.results import classification, ranking
from pipelines.serve import responses, schemas
from pipelines.serve.option_fields import given_options
from pipelines.serve.preparation import within_token_limit
from pipelines.serve.responses import TRUNCATED_INPUTS, ApiError, documented, json_response
from pipelines.serve.service import Service


def add_embedding_routes(router: fastapi.APIRouter, service: Service) -> None:
    async def run(
        http: fastapi.Request,
        count: int,
        making: Iterator[PoolingRequest],
        convert: Callable[[np.ndarray], Any],
        describe: Callable[[list[Any]], dict],
    ) -> Response:
        """Each result is converted as it comes, so that a large reply never holds the event loop for long."""
        requests = await service.preparer.prepare(http, count, within_token_limit(making))
        results: list[Any] = [None] * count
        async for step in service.queue.submit(requests, http.receive):
            for index, event in step:
                if isinstance(event, Vector):
                    results[index] = convert(event.values)
        tokens = sum(request.prompt_tokens for request in requests)
        cuts = sum(request.truncated for request in requests)
        service.pooling_builder.warn_of_cuts(cuts)
        body = {**describe(results), "model": service.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        return json_response(body, headers={TRUNCATED_INPUTS: str(cuts)} if cuts else None)

    @router.post(EMBEDDINGS_ROUTE, **documented(responses.EmbeddingResponse))
    async def embeddings(body: schemas.EmbeddingRequest, http: fastapi.Request) -> Response:
        """One vector for each input. The header X-Truncated-Inputs counts those that were cut."""
        service.check_request(body, http)

        def convert(vector: np.ndarray) -> Any:
            if body.encoding_format == "base64":
                return base64.b64encode(vector.astype("<f4").tobytes()).decode()
            return msgspec.Raw(msgspec.json.encode(vector.tolist()))

        def describe(vectors: list[Any]) -> dict:
            data = [{"object": "embedding", "index": i, "embedding": value} for i, value in enumerate(vectors)]
            return {"object": "list", "data": data}

        count = len(schemas.as_list(body.input))
        return await run(http, count, _embedding_requests(service.pooling_builder, body), convert, describe)

    async def rerank(body: schemas.RerankRequest, http: fastapi.Request) -> Response:
        """The documents by a cross-encoder's score for the query, best first."""
        service.check_request(body, http)
        builder = service.pooling_builder
        options = RerankOptions.from_keywords(given_options(RerankOptions, RERANK_ROUTE, body))
        texts = [document if isinstance(document, str) else document.text for document in body.documents]

        def requests() -> Iterator[PoolingRequest]:
            make = builder.for_reranking(body.query, options, document_limit=body.max_tokens_per_doc)
            yield from map(make, texts)

        def describe(scores: list[float]) -> dict:
            results = [dict(vars(ranked)) for ranked in ranking(scores, options.top_n)]
            if body.return_documents:
                results = [{**result, "document": {"text": texts[result["index"]]}} for result in results]
            return {"id": f"rerank-{uuid.uuid4().hex}", "results": results}

        return await run(http, len(texts), requests(), np.ndarray.item, describe)

    for path in (RERANK_ROUTE, "/v2/rerank", "/rerank"):
        router.post(path, **documented(responses.RerankResponse))(rerank)

    @router.post(CLASSIFY_ROUTE, **documented(responses.ClassifyResponse))
    async def classify(body: schemas.ClassifyRequest, http: fastapi.Request) -> Response:
        """For each text or pair, its best label, and every label's probability in the order of `labels`."""
        service.check_request(body, http)
        options = ClassifyOptions.from_keywords(given_options(ClassifyOptions, CLASSIFY_ROUTE, body))
        make, labels = service.pooling_builder.for_classifying(options)
        items = schemas.as_list(body.input)

        def convert(vector: np.ndarray) -> dict:
            probs = vector.tolist()
            return {"label": classification(labels, probs).label, "probs": probs}

        def describe(results: list[dict]) -> dict:
            return {"labels": labels, "data": [{"index": i, **result} for i, result in enumerate(results)]}

        return await run(http, len(items), map(make, items), convert, describe)


def _embedding_requests(builder: PoolingBuilder, body: schemas.EmbeddingRequest) -> Iterator[PoolingRequest]:
    options = EmbeddingOptions.from_keywords(given_options(EmbeddingOptions, EMBEDDINGS_ROUTE, body))
    make, _ = builder.for_embedding(options)
    for text in schemas.as_list(body.input):
        if not isinstance(text, str):
            _check_own_ids(builder, text)
        yield make(text)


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

"""The embeddings and reranking routes."""

import base64
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import fastapi
import msgspec
import numpy as np
from starlette.responses import Response

from pipelines.library.embedder import Embedder, Task
from pipelines.library.results import ranking
from pipelines.serve import responses, schemas
from pipelines.serve.preparation import within_token_limit
from pipelines.serve.responses import TRUNCATED_INPUTS, ApiError, documented, json_response
from pipelines.serve.service import Service


def add_encoding_routes(router: fastapi.APIRouter, service: Service) -> None:
    async def run(
        http: fastapi.Request,
        count: int,
        making: Iterator[Task],
        convert: Callable[[Any], Any],
        describe: Callable[[list[Any]], dict],
    ) -> Response:
        """Each result is converted as it comes, so that a large reply never holds the event loop for long."""
        tasks = await service.preparer.prepare(http, count, within_token_limit(making, _tokens))
        results: list[Any] = [None] * count
        async for step in service.worker.submit(tasks, http.receive):
            for index, result in step:
                results[index] = convert(result)
        tokens, cuts = sum(map(_tokens, tasks)), sum(task.truncated for task in tasks)
        service.embedder.warn_of_cuts(cuts)
        body = {**describe(results), "model": service.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        return json_response(body, headers={TRUNCATED_INPUTS: str(cuts)} if cuts else None)

    @router.post("/v1/embeddings", **documented(responses.EmbeddingResponse))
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
        return await run(http, count, _embedding_tasks(service.embedder, body), convert, describe)

    async def rerank(body: schemas.RerankRequest, http: fastapi.Request) -> Response:
        """The documents by a cross-encoder's score for the query, best first."""
        service.check_request(body, http)
        embedder = service.embedder
        texts = [document if isinstance(document, str) else document.text for document in body.documents]

        def tasks() -> Iterator[Task]:
            make = embedder.reranking_tasks(body.query, truncate=body.truncate, document_limit=body.max_tokens_per_doc)
            yield from map(make, texts)

        def describe(scores: list[float]) -> dict:
            results = [dict(vars(ranked)) for ranked in ranking(scores, body.top_n)]
            if body.return_documents:
                results = [{**result, "document": {"text": texts[result["index"]]}} for result in results]
            return {"id": f"rerank-{uuid.uuid4().hex}", "results": results}

        return await run(http, len(texts), tasks(), float, describe)

    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        router.post(path, **documented(responses.RerankResponse))(rerank)


def _tokens(task: Task) -> int:
    return len(task.segment.tokens)


def _embedding_tasks(embedder: Embedder, body: schemas.EmbeddingRequest) -> Iterator[Task]:
    make, _ = embedder.embedding_tasks(prompt_name=body.prompt_name, dimensions=body.dimensions, truncate=body.truncate)
    for text in schemas.as_list(body.input):
        if not isinstance(text, str):
            _check_own_ids(embedder, text)
        yield make(text)


def _check_own_ids(embedder: Embedder, ids: list[int]) -> None:
    """Some clients tokenize for OpenAI's models, whatever the server. Most of their ids are in our vocabulary too."""
    before, after = embedder.model.tokenizer.frame
    size = embedder.model.config.vocab_size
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

"""The embeddings and reranking routes."""

import base64
from collections.abc import Callable
from typing import Any

import fastapi
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from pipelines.library.embedder import Task
from pipelines.library.results import ranking
from pipelines.serve import responses, schemas
from pipelines.serve.responses import documented, json_response
from pipelines.serve.service import Service


def add_encoding_routes(router: fastapi.APIRouter, service: Service) -> None:
    async def run(
        http: fastapi.Request, count: int, prepare: Callable[[], list[Task]], describe: Callable[[list[Any]], dict]
    ) -> Response:
        service.worker.check_room(count)
        tasks = await run_in_threadpool(prepare)
        results: list[Any] = [None] * count
        async for step in service.worker.submit(tasks, http.receive):
            for index, result in step:
                results[index] = result
        tokens, cuts = sum(len(task.segment.tokens) for task in tasks), sum(task.truncated for task in tasks)
        service.embedder.warn_of_cuts(cuts)
        body = {**describe(results), "model": service.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        return json_response(body, headers={"X-Truncated-Inputs": str(cuts)} if cuts else None)

    @router.post("/v1/embeddings", **documented(responses.EmbeddingResponse))
    async def embeddings(body: schemas.EmbeddingRequest, http: fastapi.Request) -> Response:
        """One vector for each input. The header X-Truncated-Inputs counts those that were cut."""
        service.check_name(body.model)
        inputs = schemas.as_list(body.input)
        make, _ = service.embedder.embedding_tasks(
            prompt_name=body.prompt_name, dimensions=body.dimensions, truncate=body.truncate
        )

        def describe(vectors: list[Any]) -> dict:
            packed = body.encoding_format == "base64"
            values = [base64.b64encode(v.astype("<f4").tobytes()).decode() if packed else v.tolist() for v in vectors]
            data = [{"object": "embedding", "index": i, "embedding": value} for i, value in enumerate(values)]
            return {"object": "list", "data": data}

        return await run(http, len(inputs), lambda: list(map(make, inputs)), describe)

    @router.post("/v1/rerank", **documented(responses.RerankResponse))
    async def rerank(body: schemas.RerankRequest, http: fastapi.Request) -> Response:
        """The documents by a cross-encoder's score for the query, best first."""
        service.check_name(body.model)
        return await run(
            http,
            len(body.documents),
            lambda: service.embedder.reranking_tasks(body.query, body.documents, truncate=body.truncate),
            lambda scores: {"results": ranking(scores, body.top_n)},
        )

"""The route that reranks, as Cohere's, Jina's and vLLM's clients call it."""

import uuid
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, NotRequired

import fastapi
import numpy as np
from pydantic import Field
from starlette.responses import Response
from typing_extensions import TypedDict

from pipelines.engine.request import PoolingRequest
from pipelines.options import RERANK_ROUTE, RerankOptions
from pipelines.runtime.results import cut_mark, ranking
from pipelines.serve.exchange import Exchange
from pipelines.serve.fields import ForModel, Items, given_options, refuse, with_options
from pipelines.serve.http.responses import Json, documented
from pipelines.serve.vectors import UNSUPPORTED_IN_POOLING, Document, PooledUsage

router = fastapi.APIRouter()

_RerankOptions: Any = with_options(ForModel, RerankOptions, RERANK_ROUTE)


class RerankRequest(_RerankOptions):
    query: str
    documents: Items[str | Document]
    return_documents: bool = False
    max_tokens_per_doc: int | None = Field(None, ge=1, description="Cut each document to this many tokens first.")

    unsupported: ClassVar = {
        **{name: rule for name, rule in UNSUPPORTED_IN_POOLING.items() if name != "instruction"},
        **refuse("top_k", "use top_n"),
        **refuse("rank_fields", "only a document's text is ranked", idle=([], ["text"])),
        **refuse("max_chunks_per_doc", "a whole document counts, unless truncate is true", idle=()),
        **refuse("raw_scores"),
    }


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    truncated: NotRequired[bool]
    document: NotRequired[dict[Literal["text"], str]]


class RerankResponse(TypedDict):
    id: str
    model: str
    results: list[RerankResult]
    usage: PooledUsage


@router.post("/rerank", **documented(RerankResponse))
@router.post("/v2/rerank", **documented(RerankResponse))
@router.post(RERANK_ROUTE, **documented(RerankResponse))
async def rerank(body: RerankRequest, http: fastapi.Request) -> Response:
    """The documents by a cross-encoder's score for the query, best first."""
    exchange = Exchange(http, body, "rerank")
    builder = exchange.served.pooling_builder
    options = RerankOptions.from_keywords(given_options(RerankOptions, RERANK_ROUTE, body))
    texts = [document if isinstance(document, str) else document.text for document in body.documents]

    def make_requests() -> Iterator[PoolingRequest]:
        yield from map(builder.for_reranking(body.query, options, document_limit=body.max_tokens_per_doc), texts)

    requests = await exchange.prepare(len(texts), make_requests())
    scores = await exchange.pool(requests, np.ndarray.item)
    results: list[Json] = [
        {"index": each.index, "relevance_score": each.relevance_score, **cut_mark(each.truncated)}
        for each in ranking(scores, [request.truncated for request in requests], options.top_n)
    ]
    if body.return_documents:
        for result in results:
            result["document"] = {"text": texts[result["index"]]}
    return exchange.pooled_response({"id": f"rerank-{uuid.uuid4().hex}", "results": results}, requests)

"""Runs an HTTP request's texts through a model that pools: what the routes that embed, rerank and classify share."""

import base64
from collections.abc import Callable, Iterator
from typing import Any

import fastapi
import msgspec
import numpy as np
from starlette.responses import Response

from pipelines.engine.events import Vector
from pipelines.engine.request import PoolingRequest
from pipelines.engine.texts import PoolingBuilder
from pipelines.runtime.results import cut_mark
from pipelines.serve.preparation import within_token_limit
from pipelines.serve.responses import TRUNCATED_INPUTS, ApiError, json_response
from pipelines.serve.served import Served

_FOR_DOCUMENTS = ("document", "passage", "corpus")
_PROMPTS = {
    **dict.fromkeys(("query", "search_query", "retrieval.query"), ("query",)),
    **dict.fromkeys(("document", "passage", "search_document", "retrieval.passage"), _FOR_DOCUMENTS),
    **dict.fromkeys(("classification", "clustering", "separation", "text-matching"), ()),
}
"""What Cohere's and Jina's clients say that a text is for, and sentence-transformers' names for such a prompt."""


async def answer_pooled(
    served: Served,
    http: fastapi.Request,
    count: int,
    making: Iterator[PoolingRequest],
    convert: Callable[[np.ndarray], Any],
    describe: Callable[[list[Any], list[PoolingRequest]], dict],
) -> Response:
    """`describe` gets the converted results, and their requests.

    Each result is converted as it comes, so that a large reply never holds the event loop for long.
    """
    requests = await served.preparer.prepare(http, count, within_token_limit(making))
    results: list[Any] = [None] * count
    async for step in served.submit(requests, http):
        for index, event in step:
            if isinstance(event, Vector):
                results[index] = convert(event.values)
    tokens = sum(request.prompt_tokens for request in requests)
    cuts = sum(request.truncated for request in requests)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    body = {**describe(results, requests), "model": served.name, "usage": usage}
    return json_response(body, headers={TRUNCATED_INPUTS: str(cuts)} if cuts else None)


def indexed(results: list[dict], requests: list[PoolingRequest]) -> list[dict]:
    numbered = enumerate(zip(results, requests, strict=True))
    return [{"index": index, **result, **cut_mark(request.truncated)} for index, (result, request) in numbered]


def encoded(vector: np.ndarray, form: str) -> Any:
    if form == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return msgspec.Raw(msgspec.json.encode(vector.tolist()))


def prompt_for(builder: PoolingBuilder, purpose: str | None, field: str) -> str | None:
    """The name of the model's prompt for texts of this purpose. A model without one treats all texts alike."""
    if purpose is None or purpose in builder.recipe.prompts:
        return purpose
    if purpose not in _PROMPTS:
        known = dict.fromkeys([*_PROMPTS, *builder.recipe.prompts])
        raise ApiError(400, f"{field} must be one of {', '.join(known)}", param=field)
    return next((name for name in _PROMPTS[purpose] if builder.recipe.prompts.get(name)), None)

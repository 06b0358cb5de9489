"""What the protocols that embed, rerank and classify share."""

import base64
from typing import Any, ClassVar

import msgspec
import numpy as np
from typing_extensions import TypedDict

from pipelines.engine.request import PoolingRequest
from pipelines.prompts.pooling import PoolingBuilder
from pipelines.runtime.results import cut_mark
from pipelines.serve.fields import TEXT_ONLY, Strict, refuse
from pipelines.serve.http.errors import ApiError

PURPOSE = "What the texts are for, such as query or document. It chooses the model's prompt for that, if it has one."

_FOR_DOCUMENTS = ("document", "passage", "corpus")
_PROMPTS = {
    **dict.fromkeys(("query", "search_query", "retrieval.query"), ("query",)),
    **dict.fromkeys(("document", "passage", "search_document", "retrieval.passage"), _FOR_DOCUMENTS),
    **dict.fromkeys(("classification", "clustering", "separation", "text-matching"), ()),
}
"""What Cohere's and Jina's clients say that a text is for, and sentence-transformers' names for such a prompt."""
# These are the fields of vLLM, Cohere, Jina and Voyage.
UNSUPPORTED_IN_POOLING = {
    **refuse("input_type task instruction", "use prompt_name, or put the instruction before the text"),
    **refuse("truncate_prompt_tokens max_tokens_per_query", "use truncate", idle=(-1,)),
    **refuse("truncation", "use truncate", idle=()),
    **refuse("truncation_side", idle=()),
    **refuse("add_special_tokens", idle=(True,)),
}


class Document(Strict):
    text: str

    unsupported: ClassVar = refuse("image", TEXT_ONLY)


class PooledUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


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

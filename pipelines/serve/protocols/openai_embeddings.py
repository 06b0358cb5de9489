"""OpenAI's Embeddings protocol, with the fields that Jina's and Voyage's clients add."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal, NotRequired

import fastapi
import numpy as np
from pydantic import Field
from starlette.responses import Response
from typing_extensions import TypedDict

from pipelines.engine.request import PoolingRequest
from pipelines.options import EMBEDDINGS_ROUTE, EmbeddingOptions
from pipelines.prompts.pooling import PoolingBuilder
from pipelines.serve.exchange import Exchange
from pipelines.serve.fields import ForModel, Inputs, Items, as_list, given_options, refuse, with_options
from pipelines.serve.http.errors import ApiError
from pipelines.serve.http.responses import Json, documented
from pipelines.serve.vectors import PURPOSE, UNSUPPORTED_IN_POOLING, Document, PooledUsage, encoded, indexed, prompt_for

router = fastapi.APIRouter()

_EmbeddingOptions: Any = with_options(ForModel, EmbeddingOptions, EMBEDDINGS_ROUTE)

_FLOATS = ("float", "float32", ["float"])


class EmbeddingRequest(_EmbeddingOptions):
    input: Inputs | Items[Document]
    encoding_format: Literal["float", "base64"] = "float"
    task: str | None = Field(None, description=PURPOSE)
    input_type: str | None = Field(None, description=PURPOSE)
    normalized: bool | None = Field(None, description="Scale each vector to length 1; by default, as the model does.")
    embedding_type: Any = Field(None, description="May only be float.")
    encoding_type: str | None = Field(None, description="May only be float.")

    unsupported: ClassVar = {
        **{name: rule for name, rule in UNSUPPORTED_IN_POOLING.items() if name not in ("input_type", "task")},
        **refuse("output_dimension", "use dimensions"),
        **refuse("output_dtype embedding_type encoding_type embed_dtype", "vectors are float32", idle=_FLOATS),
        **refuse("normalize pooling", "the model's own settings apply", idle=()),
        **refuse("late_chunking"),
    }


class EmbeddedInput(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str
    truncated: NotRequired[bool]


class EmbeddingResponse(TypedDict):
    object: Literal["list"]
    model: str
    data: list[EmbeddedInput]
    usage: PooledUsage


@router.post(EMBEDDINGS_ROUTE, **documented(EmbeddingResponse))
async def embeddings(body: EmbeddingRequest, http: fastapi.Request) -> Response:
    """One vector for each input."""
    exchange = Exchange(http, body, "embed")

    def convert(vector: np.ndarray) -> Json:
        return {"object": "embedding", "embedding": encoded(vector, body.encoding_format)}

    requests = await exchange.prepare(len(as_list(body.input)), _requests(exchange.served.pooling_builder, body))
    results = await exchange.pool(requests, convert)
    return exchange.pooled_response({"object": "list", "data": indexed(results, requests)}, requests)


def _requests(builder: PoolingBuilder, body: EmbeddingRequest) -> Iterator[PoolingRequest]:
    given = given_options(EmbeddingOptions, EMBEDDINGS_ROUTE, body)
    purposes = [name for name in ("prompt_name", "task", "input_type") if getattr(body, name)]
    if len(purposes) > 1:
        raise ApiError(400, f"{purposes[1]} does not go with {purposes[0]}", param=purposes[1])
    if body.task or body.input_type:
        given["prompt_name"] = prompt_for(builder, body.task or body.input_type, purposes[0])
    make, _ = builder.for_embedding(EmbeddingOptions.from_keywords(given | {"normalize": body.normalized}))
    for text in as_list(body.input):
        if isinstance(text, list):
            _check_own_ids(builder, text)
        yield make(text.text if isinstance(text, Document) else text)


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

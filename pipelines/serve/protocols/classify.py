"""The route that classifies."""

from typing import Annotated, Any, ClassVar, NotRequired

import fastapi
import numpy as np
from pydantic import Field
from starlette.responses import Response
from typing_extensions import TypedDict

from pipelines.options import CLASSIFY_ROUTE, ClassifyOptions
from pipelines.runtime.results import classification
from pipelines.serve.exchange import Exchange
from pipelines.serve.fields import ForModel, Items, as_list, given_options, refuse, with_options
from pipelines.serve.http.responses import Json, documented
from pipelines.serve.vectors import UNSUPPORTED_IN_POOLING, PooledUsage, indexed

router = fastapi.APIRouter()

Pair = Annotated[list[str], Field(min_length=2, max_length=2)]

_ClassifyOptions: Any = with_options(ForModel, ClassifyOptions, CLASSIFY_ROUTE)


class ClassifyRequest(_ClassifyOptions):
    input: str | Items[str | Pair]

    unsupported: ClassVar = {
        **UNSUPPORTED_IN_POOLING,
        **refuse("activation use_activation softmax", "scores have the model's own activation", idle=(True,)),
        **refuse("raw_scores messages"),
    }


class Classified(TypedDict):
    index: int
    label: str
    probs: list[float]
    truncated: NotRequired[bool]


class ClassifyResponse(TypedDict):
    model: str
    labels: list[str]
    data: list[Classified]
    usage: PooledUsage


@router.post(CLASSIFY_ROUTE, **documented(ClassifyResponse))
async def classify(body: ClassifyRequest, http: fastapi.Request) -> Response:
    """For each text or pair, its best label, and every label's probability in the order of `labels`."""
    exchange = Exchange(http, body, "classify")
    options = ClassifyOptions.from_keywords(given_options(ClassifyOptions, CLASSIFY_ROUTE, body))
    make, labels = exchange.served.pooling_builder.for_classifying(options)
    items = as_list(body.input)

    def convert(vector: np.ndarray) -> Json:
        probs = vector.tolist()
        return {"label": classification(labels, probs).label, "probs": probs}

    requests = await exchange.prepare(len(items), map(make, items))
    results = await exchange.pool(requests, convert)
    return exchange.pooled_response({"labels": labels, "data": indexed(results, requests)}, requests)

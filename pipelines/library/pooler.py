"""Embedding and reranking, which both kinds of loaded model offer if their checkpoint says how."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from pipelines.engine.request import PoolingRequest
from pipelines.errors import OptionError
from pipelines.options import EmbeddingOptions, RerankOptions
from pipelines.runtime.hosted import HostedModel
from pipelines.runtime.replies import all_finished
from pipelines.runtime.results import Ranked, ranking


class Pooler:
    _hosted: HostedModel

    def embed(
        self,
        texts: str | Sequence[str],
        *,
        pooling: str | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = True,
    ) -> np.ndarray:
        """A float32 vector for a text, or one row for each of several. Unset options are the model's own."""
        options = EmbeddingOptions(
            pooling=pooling, normalize=normalize, prompt_name=prompt_name, dimensions=dimensions, truncate=truncate
        )
        make, width = self._hosted.pooling_builder.for_embedding(options)
        if isinstance(texts, str):
            return self._run([make(texts)], width)[0]
        check_texts("texts", texts)
        return self._run([make(text) for text in texts], width)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        truncate: bool = True,
        instruction: str | None = None,
    ) -> list[Ranked]:
        """The documents by a cross-encoder's score, best first."""
        options = RerankOptions(top_n=top_n, truncate=truncate, instruction=instruction)
        check_texts("documents", documents)
        make = self._hosted.pooling_builder.for_reranking(query, options)
        scores = self._run([make(document) for document in documents], width=1)
        return ranking(scores[:, 0].tolist(), top_n)

    def _run(self, requests: list[PoolingRequest], width: int) -> np.ndarray:
        self._hosted.pooling_builder.warn_of_cuts(sum(request.truncated for request in requests))
        vectors = [reply.vector for reply in all_finished(self._hosted, requests)]
        return np.array(vectors, np.float32).reshape(-1, width)


def check_texts(name: str, texts: object) -> None:
    if not isinstance(texts, Iterable) or isinstance(texts, str | bytes | Mapping) or getattr(texts, "ndim", 1) == 0:
        raise OptionError(name, f"must be a list of texts, not {type(texts).__name__}")

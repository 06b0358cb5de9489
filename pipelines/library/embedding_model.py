"""A loaded model that gives embeddings, or a cross-encoder's scores."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from pipelines.checks import check_switch
from pipelines.engine.request import PoolingRequest
from pipelines.errors import OptionError, user_errors
from pipelines.library.text_encoder import TextEncoder
from pipelines.options import EmbeddingOptions, RerankOptions
from pipelines.runtime.embedder import HostedEmbedder
from pipelines.runtime.replies import all_finished
from pipelines.runtime.results import Ranked, ranking


class EmbeddingModel:
    """Made by `pipelines.load`. Safe to call from several threads, whose texts run in one batch."""

    def __init__(self, hosted: HostedEmbedder) -> None:
        self._hosted = hosted
        self._model = hosted.model

    @property
    def max_length(self) -> int:
        return self._model.max_length

    @user_errors()
    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        check_switch("add_special_tokens", add_special_tokens)
        return self._model.tokenizer.encode(text, add_special_tokens=bool(add_special_tokens))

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
        make, width = self._hosted.builder.for_embedding(options)
        if isinstance(texts, str):
            return self._run([make(texts)], width)[0]
        _check_texts("texts", texts)
        return self._run([make(text) for text in texts], width)

    def rerank(
        self, query: str, documents: Sequence[str], *, top_n: int | None = None, truncate: bool = True
    ) -> list[Ranked]:
        """The documents by a cross-encoder's score, best first."""
        options = RerankOptions(top_n=top_n, truncate=truncate)
        _check_texts("documents", documents)
        make = self._hosted.builder.for_reranking(query, options)
        scores = self._run([make(document) for document in documents], width=1)
        return ranking(scores[:, 0].tolist(), top_n)

    def text_encoder(self, *, granularity: int = 32) -> TextEncoder:
        """For callers that need a state for every token."""
        longest = self._model.length_limit("max_length", self._model.options.max_length)
        return TextEncoder(self._hosted, longest, granularity)

    def _run(self, requests: list[PoolingRequest], width: int) -> np.ndarray:
        self._hosted.builder.warn_of_cuts(sum(request.truncated for request in requests))
        vectors = [reply.vector for reply in all_finished(self._hosted, requests)]
        return np.array(vectors, np.float32).reshape(-1, width)


def _check_texts(name: str, texts: object) -> None:
    if not isinstance(texts, Iterable) or isinstance(texts, str | bytes | Mapping) or getattr(texts, "ndim", 1) == 0:
        raise OptionError(name, f"must be a list of texts, not {type(texts).__name__}")

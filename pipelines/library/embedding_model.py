"""A loaded encoder: embeddings, or a cross-encoder's scores."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pipelines.bundle.resolve import Bundle
from pipelines.errors import OptionError, user_errors
from pipelines.library.embedder import Embedder, Task
from pipelines.library.results import Ranked, ranking
from pipelines.library.text_encoder import TextEncoder
from pipelines.models.encoder import EncoderModel
from pipelines.options import LoadOptions, check_number, check_switch


class EmbeddingModel:
    """Made by `pipelines.load`. Safe to call from several threads."""

    def __init__(self, bundle: Bundle, options: LoadOptions) -> None:
        self._model = EncoderModel(bundle, options)
        self._embedder = Embedder(self._model)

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
        make, width = self._embedder.embedding_tasks(
            pooling=pooling, normalize=normalize, prompt_name=prompt_name, dimensions=dimensions, truncate=truncate
        )
        _check_texts("texts", [texts] if isinstance(texts, str) else texts)
        vectors = self._run([make(text) for text in ([texts] if isinstance(texts, str) else texts)])
        return vectors[0] if isinstance(texts, str) else np.array(vectors, np.float32).reshape(-1, width)

    def rerank(
        self, query: str, documents: Sequence[str], *, top_n: int | None = None, truncate: bool = True
    ) -> list[Ranked]:
        """The documents by a cross-encoder's score, best first."""
        check_number("top_n", top_n, 1, whole=True)
        _check_texts("documents", documents)
        make = self._embedder.reranking_tasks(query, truncate=truncate)
        return ranking(self._run([make(document) for document in documents]), top_n)

    def text_encoder(self, *, granularity: int = 32) -> TextEncoder:
        """For callers that need a state for every token."""
        longest = self._model.length_limit("max_length", self._model.options.max_length)
        return TextEncoder(self._model, longest, granularity, self._embedder.exclusive)

    def _run(self, tasks: list[Task]) -> list[Any]:
        self._embedder.warn_of_cuts(sum(task.truncated for task in tasks))
        return self._embedder.run(tasks)


def _check_texts(name: str, texts: object) -> None:
    if not isinstance(texts, Iterable) or isinstance(texts, str | bytes | Mapping) or getattr(texts, "ndim", 1) == 0:
        raise OptionError(name, f"must be a list of texts, not {type(texts).__name__}")

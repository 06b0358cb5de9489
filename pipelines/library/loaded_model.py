"""What every loaded model has: a tokenizer, adapters, and embedding and reranking if its checkpoint says how."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, cast

import numpy as np

from pipelines.checkpoints.adapter_files import find_adapter
from pipelines.checks import PathLike, check_switch
from pipelines.engine.request import PoolingRequest
from pipelines.errors import OptionError, user_errors
from pipelines.library.tokenizing import made_beside
from pipelines.models.adapters import LoadedAdapter
from pipelines.options import EmbeddingOptions, LoadOptions, RerankOptions
from pipelines.prompts.pooling import PoolingBuilder
from pipelines.runtime.hosted import HostedModel
from pipelines.runtime.replies import all_finished
from pipelines.runtime.results import Ranked, ranking

_log = logging.getLogger("pipelines")


class LoadedModel:
    def __init__(self, hosted: HostedModel, adapter: LoadedAdapter | None) -> None:
        self._hosted = hosted
        self._adapter = adapter

    @property
    def max_length(self) -> int:
        return self._hosted.model.max_length

    @user_errors()
    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        check_switch("add_special_tokens", add_special_tokens)
        return self._hosted.model.tokenizer.encode(text, add_special_tokens=bool(add_special_tokens))

    @user_errors()
    def with_adapter(self, adapter: PathLike | None) -> Self:
        """This model with a LoRA adapter (a folder or a hub id) in place of any that it has, or with none.

        The two share their weights, their cache's memory and their batches. Nothing is compiled.
        """
        LoadOptions.check("adapter", adapter)
        loaded = None if adapter is None else self._hosted.model.load_adapter(find_adapter(os.fspath(adapter)))
        return type(self)(self._hosted, loaded)

    def embed(
        self,
        texts: str | Sequence[str],
        *,
        pooling: str | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool | None = None,
    ) -> np.ndarray:
        """A float32 vector for a text, or one row for each of several. Unset options are the model's own."""
        options = EmbeddingOptions(
            pooling=pooling, normalize=normalize, prompt_name=prompt_name, dimensions=dimensions, truncate=truncate
        )
        make, width = self._pooling_builder.for_embedding(options)
        items = [texts] if isinstance(texts, str) else texts
        check_texts("texts", items)
        vectors, truncated = self._run(make, items, width)
        if cut := np.flatnonzero(truncated).tolist():  # An array cannot say it.
            _log.warning(
                "The texts at %s were cut to the model's limit of %d tokens.", cut, self._pooling_builder.limit
            )
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        truncate: bool | None = None,
        instruction: str | None = None,
    ) -> list[Ranked]:
        """The documents by a cross-encoder's score, best first."""
        options = RerankOptions(top_n=top_n, truncate=truncate, instruction=instruction)
        check_texts("documents", documents)
        make = self._pooling_builder.for_reranking(query, options)
        scores, truncated = self._run(make, documents, width=1)
        return ranking(scores[:, 0].tolist(), truncated, top_n)

    @property
    def _pooling_builder(self) -> PoolingBuilder:
        return PoolingBuilder(self._hosted.model, self._adapter)

    def _run(
        self, make: Callable[[Any], PoolingRequest], items: Iterable[Any], width: int
    ) -> tuple[np.ndarray, list[bool]]:
        """Each item's vector, and whether it was cut."""
        with contextlib.closing(made_beside(make, items)) as requests:
            replies = all_finished(self._hosted, requests)
        vectors = np.array([reply.vector for reply in replies], np.float32).reshape(-1, width)
        return vectors, [cast(PoolingRequest, reply.request).truncated for reply in replies]


def check_texts(name: str, texts: object) -> None:
    if not isinstance(texts, Iterable) or isinstance(texts, str | bytes | Mapping) or getattr(texts, "ndim", 1) == 0:
        raise OptionError(name, f"must be a list of texts, not {type(texts).__name__}")

"""A loaded model that gives embeddings, a cross-encoder's scores or a classifier's labels."""

from collections.abc import Sequence
from typing import Any, overload

from pipelines.library.loaded_model import LoadedModel, check_texts
from pipelines.library.text_encoder import TextEncoder
from pipelines.options import ClassifyOptions
from pipelines.runtime.results import Classification, classification


class EmbeddingModel(LoadedModel):
    """Made by `pipelines.load`. Safe to call from several threads, whose texts run in one batch."""

    @overload
    def classify(self, texts: str, *, truncate: bool | None = None) -> Classification: ...

    @overload
    def classify(self, texts: Sequence[str | Sequence[str]], *, truncate: bool | None = None) -> Any: ...

    def classify(self, texts: Any, *, truncate: bool | None = None) -> Classification | list[Classification]:
        """A text's label and scores; or a list of those, for a list in which each item is a text or a pair."""
        make, labels = self._pooling_builder.for_classifying(ClassifyOptions(truncate=truncate))
        items = [texts] if isinstance(texts, str) else texts
        check_texts("texts", items)
        rows, truncated = self._run(make, items, len(labels))
        results = [classification(labels, row, cut) for row, cut in zip(rows.tolist(), truncated, strict=True)]
        return results[0] if isinstance(texts, str) else results

    def text_encoder(self, *, granularity: int = 32) -> TextEncoder:
        """For callers that need a state for every token."""
        longest = self._hosted.model.length_limit("max_length", self._hosted.model.options.max_length)
        return TextEncoder(self._hosted, self._adapter, longest, granularity)

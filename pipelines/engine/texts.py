"""From a user's texts and options to requests that the pooling engine can trust. Safe on any thread."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from dataprocessing.tokenizer import Excerpt
from pipelines.bundle.manifest import Embedding
from pipelines.checks import check_kind, check_number
from pipelines.engine.request import PoolingRequest
from pipelines.errors import ContextLengthError, OptionError, PipelinesError, user_errors
from pipelines.models.heads import apply_steps, head_logit, normalized, pool, relevance
from pipelines.models.pooling import PoolingModel, Segment
from pipelines.options import EmbeddingOptions, RerankOptions

_log = logging.getLogger("pipelines")


class PoolingBuilder:
    def __init__(self, model: PoolingModel) -> None:
        self.model = model
        self.name = model.bundle.name
        self.recipe = model.bundle.contents.embedding or Embedding()

    def for_embedding(self, options: EmbeddingOptions) -> tuple[Callable[[str | Sequence[int]], PoolingRequest], int]:
        """The function that makes a text's request, and the vectors' width."""
        if self.model.bundle.task == "rerank":
            raise PipelinesError(f"{self.name} is a cross-encoder: it reranks, and has no embeddings")
        pooling, normalize, dimensions = options.pooling, options.normalize, options.dimensions
        recipe, prompt = self.recipe, self._prompt(options.prompt_name)
        modes = [pooling] if pooling else recipe.pooling
        ends_normalized = bool(recipe.steps) and recipe.steps[-1].kind == "normalize"
        steps = recipe.steps[:-1] if ends_normalized else recipe.steps
        width = len(modes) * self.model.config.hidden_size
        for step in steps:
            if step.kind == "dense":
                if step.inputs != width:
                    raise OptionError("pooling", f"gives {width} values, but a dense layer takes {step.inputs}")
                width = step.outputs
        check_number("dimensions", dimensions, 1, width, whole=True)
        skip = self._unpooled(prompt)
        # sentence-transformers cuts a model's own `truncate_dim` off last, and leaves the rest shorter than 1.
        cuts_last = dimensions is None and normalize is None
        width = dimensions or min(recipe.dimensions or width, width)

        normalizes = ends_normalized if normalize is None else normalize

        def head(states: np.ndarray) -> np.ndarray:
            vector = apply_steps(pool(states, modes, min(skip, len(states) - 1)), steps, self.model.graphs.weights)
            if not cuts_last:
                vector = vector[:width]
            if normalizes:
                vector = normalized(vector)
            return vector[:width]

        def make(text: str | Sequence[int]) -> PoolingRequest:
            if isinstance(text, str):
                return self._request([self._excerpt(prompt + text)], head, options.truncate)
            if not isinstance(text, list | tuple | np.ndarray):
                raise PipelinesError(f"expected text or token ids, not {type(text).__name__}")
            if prompt:
                raise PipelinesError(f"the prompt {prompt!r} can be put before text, but not before token ids")
            ids = self.model.checked_ids(text)
            self._check_length(len(ids), truncate=False)
            return PoolingRequest(Segment(ids), head, truncated=False)

        return make, width

    def for_reranking(
        self, query: str, options: RerankOptions, *, document_limit: int | None = None
    ) -> Callable[[str], PoolingRequest]:
        """The function that makes a document's request. The query is tokenized once."""
        if self.model.bundle.task != "rerank":
            raise PipelinesError(f"{self.name} is not a cross-encoder with one score, so it cannot rerank")
        check_kind("query", query, str, "text", optional=False)
        recipe, prompt = self.recipe, self._prompt(None)
        asked, skip = self._excerpt(prompt + query), self._unpooled(prompt)

        def head(states: np.ndarray) -> np.ndarray:
            weights = self.model.graphs.weights
            if activation := self.model.config.score_head:
                logit = head_logit(states, activation, weights)
            else:
                logit = apply_steps(pool(states, recipe.pooling, min(skip, len(states) - 1)), recipe.steps, weights)
            return relevance(logit, recipe.score_activation)

        def make(document: str) -> PoolingRequest:
            if document_limit is None or document_limit >= self.model.max_length:
                return self._request([asked, self._excerpt(document)], head, options.truncate)
            kept = self._excerpt(document, document_limit)
            return self._request([asked, replace(kept, length=len(kept.encoding), whole=True)], head, options.truncate)

        return make

    def warn_of_cuts(self, count: int) -> None:
        if count:
            texts = "1 text was" if count == 1 else f"{count} texts were"
            _log.warning("%s cut to the model's limit of %d tokens.", texts, self.model.max_length)

    def _prompt(self, name: str | None) -> str:
        prompts = self.recipe.prompts
        if name is None:
            name = self.recipe.default_prompt
        if name is not None and name not in prompts:
            raise OptionError("prompt_name", f"{name!r} is not among the model's: {', '.join(prompts) or 'none'}")
        return "" if name is None else prompts[name]

    def _unpooled(self, prompt: str) -> int:
        """How many of a text's first tokens its pooling leaves out."""
        if not prompt or self.recipe.pool_prompt:
            return 0
        ids = self.model.tokenizer.encode(prompt)
        return len(ids) - self.model.tokenizer.is_special(ids[-1])

    @user_errors()
    def _excerpt(self, text: str, limit: int | None = None) -> Excerpt:
        return self.model.tokenizer.excerpt(text, limit or self.model.max_length)

    @user_errors()
    def _request(
        self, excerpts: list[Excerpt], head: Callable[[np.ndarray], np.ndarray], truncate: bool
    ) -> PoolingRequest:
        encoding, length = self.model.tokenizer.framed(excerpts, self.model.max_length)
        self._check_length(length, truncate=truncate, exact=all(excerpt.whole for excerpt in excerpts))
        if not len(encoding):
            raise PipelinesError("a text has no tokens")
        known_types = self.model.config.segment_count
        has_types = known_types > 1 and self.model.bundle.contents.tokenizing.segment_ids
        types = encoding.type_ids if has_types else None
        if types and max(types) >= known_types:
            raise PipelinesError(f"the tokenizer gives segment ids beyond the model's {known_types}")
        return PoolingRequest(
            Segment(self.model.checked_ids(encoding.ids), types), head, length > self.model.max_length
        )

    def _check_length(self, length: int, *, truncate: bool, exact: bool = True) -> None:
        limit = self.model.max_length
        if not length:
            raise PipelinesError("a text has no tokens")
        if length > limit and not truncate:
            size = f"has {length} tokens" if exact else "is too long to be read whole"
            raise ContextLengthError(f"a text {size}; the model takes {limit} tokens", limit)

"""From a user's texts and options to requests that an engine can trust. Safe on any thread."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from kvcache.prefix import AnyAdapter, Caller
from pipelines.checkpoints.contents import Embedding
from pipelines.checkpoints.uses import check_use
from pipelines.checks import check_kind, check_number
from pipelines.engine.request import PoolingRequest
from pipelines.errors import OptionError, PipelinesError
from pipelines.models.base import PipelineModel
from pipelines.models.decoder import DecoderModel
from pipelines.models.heads import activated, apply_steps, head_logits, normalized, pool, states_needed
from pipelines.options import ClassifyOptions, EmbeddingOptions, RerankOptions
from pipelines.prompts.framing import Framed, Framer

Head = Callable[[np.ndarray], np.ndarray]
Merge = Callable[[np.ndarray, list[int]], np.ndarray]
"""Takes the windows' vectors and lengths."""


class PoolingBuilder:
    def __init__(self, model: PipelineModel, adapter: AnyAdapter | None, *, most_tokens: int | None = None) -> None:
        """`most_tokens` limits one input's windows together."""
        self.model = model
        self.name = model.bundle.name
        if not model.bundle.pools:
            raise PipelinesError(f"{self.name} only generates: it has no sentence-transformers modules that pool")
        self.recipe = model.bundle.contents.embedding or Embedding()
        model.checked_ids(self.recipe.score_tokens)
        self.adapter = adapter
        self.most_tokens = most_tokens

    def for_embedding(self, options: EmbeddingOptions) -> tuple[Callable[[str | Sequence[int]], PoolingRequest], int]:
        """The function that makes a text's request, and the vectors' width."""
        if self.model.bundle.reranks:
            raise PipelinesError(f"{self.name} is a cross-encoder: it reranks, and has no embeddings")
        pooling, normalize, dimensions = options.pooling, options.normalize, options.dimensions
        recipe, framer = self.recipe, self._framer(self._prompt(options.prompt_name), options.truncate)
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
        skip = framer.unpooled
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

        request = self._requester(head, _mean_direction if normalizes else _mean, states_needed(modes, skip))

        def make(text: str | Sequence[int]) -> PoolingRequest:
            if not isinstance(text, str | list | tuple | np.ndarray):
                raise PipelinesError(f"expected text or token ids, not {type(text).__name__}")
            return request(framer.frame(text) if isinstance(text, str) else framer.frame_ids(text))

        return make, width

    def for_reranking(
        self, query: str, options: RerankOptions, *, document_limit: int | None = None
    ) -> Callable[[str], PoolingRequest]:
        """The function that makes a document's request."""
        if not self.model.bundle.reranks:
            raise PipelinesError(f"{self.name} is not a cross-encoder with one score, so it cannot rerank")
        check_kind("query", query, str, "text", optional=False)
        prompt = self._prompt(None) if options.instruction is None else options.instruction
        framer = self._framer(prompt, options.truncate)

        def head(states: np.ndarray) -> np.ndarray:
            return activated(self._relevance_logit(states, framer.unpooled), self.recipe.score_activation)

        request = self._requester(head, lambda scores, _: scores.max(axis=0), self._needed_to_score)
        return lambda document: request(framer.frame(query, document, second_limit=document_limit, overlaps=True))

    def for_classifying(
        self, options: ClassifyOptions
    ) -> tuple[Callable[[str | Sequence[str]], PoolingRequest], Sequence[str]]:
        """The function that makes the request of a text or a pair, and the labels that its vector is for."""
        config = self.model.config
        check_use(self.name, "classify", generates=False, pools=True, classifies=config.score_head is not None)
        framer = self._framer(self._prompt(None), options.truncate)

        def head(states: np.ndarray) -> np.ndarray:
            return activated(head_logits(states, config, self.model.graphs.weights), config.label_activation)

        request = self._requester(head, _mean, self._needed_to_score)

        def make(item: str | Sequence[str]) -> PoolingRequest:
            is_pair = isinstance(item, list | tuple) and len(item) == 2
            if not is_pair and not isinstance(item, str):
                raise PipelinesError(f"expected a text or a pair of texts, not {item!r:.60}")
            return request(framer.frame(item) if isinstance(item, str) else framer.frame(*item))

        return make, config.labels or ("LABEL_0",)

    def _prompt(self, name: str | None) -> str:
        prompts = self.recipe.prompts
        if name is None:
            name = self.recipe.default_prompt
        if name is not None and name not in prompts:
            raise OptionError("prompt_name", f"{name!r} is not among the model's: {', '.join(prompts) or 'none'}")
        return "" if name is None else prompts[name]

    def _framer(self, prompt: str, truncate: bool | None) -> Framer:
        return Framer(self.model, self.recipe, prompt, self.limit, truncate=truncate, most_tokens=self.most_tokens)

    @property
    def limit(self) -> int:
        """A model that also generates may have a longer context than its modules allow."""
        own = None if self.model.options.max_length else self.model.bundle.contents.token_limit
        return min(self.model.max_length, own or self.model.max_length)

    @property
    def _needed_to_score(self) -> int | None:
        head = self.model.config.score_head
        return states_needed([head.pooling]) if head else None

    def _relevance_logit(self, states: np.ndarray, skip: int) -> np.ndarray:
        model, recipe = self.model, self.recipe
        if model.config.score_head:
            return head_logits(states, model.config, model.graphs.weights)
        if recipe.score_tokens:
            assert isinstance(model, DecoderModel)
            logits = model.graphs.head(states[-1:].copy()).logits[0, recipe.score_tokens]
            return logits[:1] - logits[1:].sum()
        return apply_steps(pool(states, recipe.pooling, min(skip, len(states) - 1)), recipe.steps, model.graphs.weights)

    def _requester(self, head: Head, merge: Merge, needed: int | None) -> Callable[[Framed], PoolingRequest]:
        caller = Caller()

        def request(framed: Framed) -> PoolingRequest:
            windows = [replace(window, adapter=self.adapter, needed=needed) for window in framed.windows]
            lengths = framed.lengths
            return PoolingRequest(windows, head, lambda vectors: merge(vectors, lengths), framed.truncated, caller)

        return request


def _mean(vectors: np.ndarray, lengths: list[int]) -> np.ndarray:
    return np.average(vectors, axis=0, weights=lengths).astype(np.float32)


def _mean_direction(vectors: np.ndarray, lengths: list[int]) -> np.ndarray:
    """As long as the vectors are: 1, unless the model cuts them short after it normalizes."""
    return normalized(_mean(vectors, lengths)) * _mean(np.linalg.norm(vectors, axis=1), lengths)

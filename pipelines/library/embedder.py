"""Turns texts into tasks for an encoder, and runs them. The library, the command and the server share it."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from architectures.bert import BertConfig
from dataprocessing.tokenizer import Excerpt
from pipelines.bundle.manifest import Embedding
from pipelines.errors import ContextLengthError, OptionError, PipelinesError, user_errors
from pipelines.models.compiled import check_not_forked
from pipelines.models.encoder import EncoderModel, Segment
from pipelines.models.pooling import apply_steps, head_logit, normalized, pool, relevance
from pipelines.options import POOLINGS, check_choice, check_kind, check_number, check_switch

_log = logging.getLogger("pipelines")


@dataclass(frozen=True, eq=False)
class Task:
    """A segment, and what to make of its token states."""

    segment: Segment
    reduce: Callable[[np.ndarray], Any]
    truncated: bool


class Embedder:
    """Tasks may be prepared on any thread."""

    def __init__(self, model: EncoderModel) -> None:
        self.model = model
        self.name = model.bundle.name
        self.recipe = model.bundle.contents.embedding or Embedding()
        self._head = model.config.scorer if isinstance(model.config, BertConfig) else None
        self._reranks = self._head is not None or self.recipe.scores
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        check_not_forked()
        with self._lock:
            yield

    def embedding_tasks(
        self,
        *,
        pooling: str | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = True,
    ) -> tuple[Callable[[str | Sequence[int]], Task], int]:
        """Checks the options. Returns the function that makes a text's task, and the vectors' width."""
        if self._reranks:
            raise PipelinesError(f"{self.name} is a cross-encoder: it reranks, and has no embeddings")
        check_choice("pooling", pooling, POOLINGS)
        check_switch("normalize", normalize)
        check_switch("truncate", truncate)
        recipe, prompt = self.recipe, self._prompt(prompt_name)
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

        def reduce(states: np.ndarray) -> np.ndarray:
            vector = apply_steps(pool(states, modes, min(skip, len(states) - 1)), steps, self.model.graphs.weights)
            vector = vector if cuts_last else vector[:width]
            return (normalized(vector) if (ends_normalized if normalize is None else normalize) else vector)[:width]

        def make(text: str | Sequence[int]) -> Task:
            if isinstance(text, str):
                return self._task([self._excerpt(prompt + text)], reduce, truncate)
            if not isinstance(text, list | tuple | np.ndarray):
                raise PipelinesError(f"expected text or token ids, not {type(text).__name__}")
            if prompt:
                raise PipelinesError(f"the prompt {prompt!r} can be put before text, but not before token ids")
            ids = self.model.checked_ids(text)
            self._check_length(len(ids), truncate=False)
            return Task(Segment(ids), reduce, truncated=False)

        return make, width

    def reranking_tasks(
        self, query: str, *, truncate: bool = True, document_limit: int | None = None
    ) -> Callable[[str], Task]:
        """The function that makes a document's task. The query is tokenized once."""
        if not self._reranks:
            raise PipelinesError(f"{self.name} is not a cross-encoder with one score, so it cannot rerank")
        check_kind("query", query, str, "text", optional=False)
        check_switch("truncate", truncate)
        recipe, prompt = self.recipe, self._prompt(None)
        asked, skip = self._excerpt(prompt + query), self._unpooled(prompt)

        def reduce(states: np.ndarray) -> float:
            weights = self.model.graphs.weights
            if self._head:
                logit = head_logit(states, self._head, weights)
            else:
                logit = apply_steps(pool(states, recipe.pooling, min(skip, len(states) - 1)), recipe.steps, weights)
            return relevance(logit, recipe.score_activation)

        def make(document: str) -> Task:
            if document_limit is None or document_limit >= self.model.max_length:
                return self._task([asked, self._excerpt(document)], reduce, truncate)
            kept = self._excerpt(document, document_limit)
            return self._task([asked, replace(kept, length=len(kept.encoding), whole=True)], reduce, truncate)

        return make

    def run_batch(self, tasks: Sequence[Task]) -> list[Any]:
        """The results of as many of the first tasks as make one batch."""
        batch = tasks[: self.model.batch_size([len(task.segment.tokens) for task in tasks])]
        with self.exclusive():
            states = self.model.encode([task.segment for task in batch])
        return [task.reduce(each) for task, each in zip(batch, states, strict=True)]

    def run(self, tasks: Sequence[Task]) -> list[Any]:
        results: list[Any] = []
        while len(results) < len(tasks):
            results += self.run_batch(tasks[len(results) : len(results) + self.model.max_batch_size])
        return results

    def warn_of_cuts(self, count: int) -> None:
        if count:
            texts = "1 text was" if count == 1 else f"{count} texts were"
            _log.warning("%s cut to the model's limit of %d tokens.", texts, self.model.max_length)

    def _prompt(self, name: str | None) -> str:
        check_kind("prompt_name", name, str, "text")
        name, prompts = self.recipe.default_prompt if name is None else name, self.recipe.prompts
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
    def _task(self, excerpts: list[Excerpt], reduce: Callable[[np.ndarray], Any], truncate: bool) -> Task:
        encoding, length = self.model.tokenizer.framed(excerpts, self.model.max_length)
        self._check_length(length, truncate=truncate, exact=all(excerpt.whole for excerpt in excerpts))
        if not len(encoding):
            raise PipelinesError("a text has no tokens")
        types = encoding.type_ids if self.model.bundle.contents.tokenizing.segment_ids else None
        return Task(Segment(self.model.checked_ids(encoding.ids), types), reduce, length > self.model.max_length)

    def _check_length(self, length: int, *, truncate: bool, exact: bool = True) -> None:
        limit = self.model.max_length
        if not length:
            raise PipelinesError("a text has no tokens")
        if length > limit and not truncate:
            size = f"has {length} tokens" if exact else "is too long to be read whole"
            raise ContextLengthError(f"a text {size}; the model takes {limit} tokens", limit)

"""Turns texts into tasks for an encoder, and runs them. The library, the command and the server share it."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from architectures.bert import BertConfig
from pipelines.bundle.manifest import Embedding
from pipelines.errors import OptionError, PipelinesError, user_errors
from pipelines.models.encoder import EncoderModel, Segment
from pipelines.models.pooling import apply_steps, normalized, pool, relevance
from pipelines.options import POOLINGS, check_choice, check_number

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
        self.scorer = model.config.scorer if isinstance(model.config, BertConfig) else None
        self.lock = threading.Lock()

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
        if self.scorer:
            raise PipelinesError(f"{self.name} is a cross-encoder: it reranks, and has no embeddings")
        check_choice("pooling", pooling, POOLINGS)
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
        skip = 0
        if prompt and not recipe.pool_prompt:
            ids = self.model.tokenizer.encode(prompt)
            skip = len(ids) - self.model.tokenizer.is_special(ids[-1])

        def reduce(states: np.ndarray) -> np.ndarray:
            vector = pool(states, modes, min(skip, len(states) - 1))
            vector = apply_steps(vector, steps, self.model.graphs.weights)[:dimensions]
            return normalized(vector) if (ends_normalized if normalize is None else normalize) else vector

        def make(text: str | Sequence[int]) -> Task:
            if isinstance(text, str):
                return self._task(prompt + text, None, reduce, truncate)
            if not isinstance(text, list | tuple | np.ndarray):
                raise PipelinesError(f"expected text or token ids, not {type(text).__name__}")
            if prompt:
                raise PipelinesError(f"the prompt {prompt!r} can be put before text, but not before token ids")
            self._check_length(len(text), truncate=False)
            return Task(Segment(self.model.checked_ids(text)), reduce, truncated=False)

        return make, dimensions or width

    def reranking_tasks(self, query: str, documents: Sequence[str], *, truncate: bool = True) -> list[Task]:
        scorer = self.scorer
        if scorer is None:
            raise PipelinesError(f"{self.name} is not a cross-encoder with one score, so it cannot rerank")
        if isinstance(documents, str) or not all(isinstance(text, str) for text in (query, *documents)):
            raise PipelinesError("the query must be text, and the documents a list of texts")

        def reduce(states: np.ndarray) -> float:
            return relevance(states, scorer, self.model.graphs.weights)

        return [self._task(query, document, reduce, truncate) for document in documents]

    def run_batch(self, tasks: Sequence[Task]) -> list[Any]:
        """The results of as many of the first tasks as make one batch."""
        batch = tasks[: self.model.batch_size([len(task.segment.tokens) for task in tasks])]
        with self.lock:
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
        name, prompts = self.recipe.default_prompt if name is None else name, self.recipe.prompts
        if name is not None and name not in prompts:
            raise OptionError("prompt_name", f"{name!r} is not among the model's: {', '.join(prompts) or 'none'}")
        return "" if name is None else prompts[name]

    @user_errors()
    def _task(self, text: str, pair: str | None, reduce: Callable[[np.ndarray], Any], truncate: bool) -> Task:
        encoding, length = self.model.tokenizer.encode_within(text, self.model.max_length, pair)
        self._check_length(length, truncate=truncate)
        segment = Segment(self.model.checked_ids(encoding.ids), encoding.type_ids)
        return Task(segment, reduce, length > self.model.max_length)

    def _check_length(self, length: int, *, truncate: bool) -> None:
        if not length:
            raise PipelinesError("a text has no tokens")
        if length > self.model.max_length and not truncate:
            raise PipelinesError(f"a text has {length} tokens, but the model takes {self.model.max_length}")

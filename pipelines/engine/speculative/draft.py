"""A draft: a cheaper model, whose guesses the full one then checks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from architectures.weights.specs import head_name
from kvcache.groups import UNLIMITED
from pipelines.bundle.resolve import Bundle
from pipelines.engine.speculative.shortlist import shortlist_size
from pipelines.models.batcher import ModelInputs
from pipelines.models.compiled import Greedy, GreedyRun
from pipelines.models.context import TextContext
from pipelines.models.decoder import DecoderModel


class Draft(ABC):
    """A round of guesses is `prepare`, `begin`, any number of `go_on`, and `finish`."""

    _inputs: ModelInputs
    _last: GreedyRun

    def __init__(self, model: DecoderModel, bundle: Bundle) -> None:
        self.model = model
        plan = bundle.plan
        name = head_name(plan.body.tensors)
        head = plan.body.tensors[name]
        self.head_panels, panel_bytes = head.stored_shape
        self.scored_panels = shortlist_size(head, model.bundle.weight_bytes)
        layers = sum(info.size for each, info in plan.tensors.items() if each not in (name, "embeddings"))
        self.share = (layers + self.scored_panels * panel_bytes) / model.bundle.weight_bytes
        """The weights that a pass reads, over the model's."""

    @property
    def cache_bytes(self) -> int:
        """What a cache of its own may grow to."""
        return 0

    def most_steps(self, sequences: int) -> int:
        """The passes that it has room for, for so many sequences at once."""
        return UNLIMITED

    def reset(self) -> None:  # noqa: B027
        """Follows the model's `configure`."""

    def prepare(self, contexts: Sequence[TextContext], steps: int) -> list[TextContext]:
        """Those for which it can now run this many passes. The model has room reserved for them."""
        return list(contexts)

    @abstractmethod
    def begin(self, contexts: Sequence[TextContext], panels: np.ndarray, greedy: Greedy) -> GreedyRun:
        """The first pass, and perhaps more. It scores these panels of its head, or all if there are none."""

    @abstractmethod
    def go_on(self, tokens: Sequence[int], greedy: Greedy) -> GreedyRun:
        """With a token for each sequence, chosen from the last pass."""

    def finish(self) -> None:
        """After the last pass. Its inputs would keep a cache alive that has been replaced."""
        vars(self).pop("_inputs", None)

    def _states(self, context: TextContext, start: int, end: int) -> np.ndarray:
        """The model's final hidden states, from which it chose the tokens after these positions."""
        cache = self.model.cache
        return cache.hidden[cache.rows(context.held, start, end)]

"""A bundle's MEF (MAX's file of compiled graphs), bound to weights. Each backend has a subclass that runs it."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from max import driver, engine

from architectures.weights.positions import LONG_ROPE
from architectures.weights.specs import HOST_PREFIX
from pipelines.bundle.manifest import MEF
from pipelines.bundle.resolve import Bundle
from pipelines.models.batcher import Batcher, ModelInputs
from pipelines.models.logprobs import HeadOutputs
from pipelines.system.cores import relaxed_timers
from pipelines.system.forks import note_threads_started

Weights = Mapping[str, np.ndarray]
NO_WEIGHTS: Weights = {}


@dataclass(frozen=True)
class ModelOutputs:
    hidden: np.ndarray
    """The final hidden states, one row for each token of the inputs, or for each that is needed."""
    head: HeadOutputs | None = None
    """For the rows that the caller chose."""


class Greedy(NamedTuple):
    """How long a graph goes on feeding itself its best tokens. A pass whose output is not finite is always the last."""

    passes: int = 1
    """At most."""
    watched: frozenset[int] = frozenset()
    """A pass is the last if any sequence's best token is one of these."""
    least_margin: float = 0.0
    """Or if it leads the second best by less than this. Only the CPU's graphs, which run drafts, heed that."""


@dataclass(frozen=True)
class GreedyRun:
    tokens: np.ndarray
    """[passes but the last, sequences]: the best ones."""
    margins: np.ndarray
    """By how much each of those led, on the CPU's graphs."""
    hidden: np.ndarray
    """[passes, sequences, width]"""
    head: HeadOutputs
    """Of the last pass, with a row for each sequence. The caller chooses from it."""

    @classmethod
    def of_one_pass(cls, hidden: np.ndarray, head: HeadOutputs) -> "GreedyRun":
        return cls(np.zeros((0, len(hidden)), np.int32), np.zeros((0, len(hidden)), np.float32), hidden[None], head)

    @property
    def passes(self) -> int:
        return len(self.hidden)


class CompiledGraphs(ABC):
    """For one thread at a time."""

    def __init__(
        self, bundle: Bundle, device: driver.Device, *, long_context: bool, model: Weights = NO_WEIGHTS
    ) -> None:
        """A draft borrows some of the weights of its `model`."""
        note_threads_started(self)
        self._plan = bundle.plan
        self._device = device
        self._long_context = long_context
        self._compiled = engine.read(bundle.find_graphs().path / MEF)
        self._session = engine.InferenceSession(devices=[device])
        self._input_names = {graph: tuple(self._plan.inputs(graph)) for graph in self._plan.graphs}
        self._has_run = False
        borrowed = {name: model[theirs] for name, theirs in self._plan.borrowed.items()}
        self.bind(bundle.weights.map_weights() | borrowed)

    def bind(self, weights: Weights) -> None:
        """Takes each tensor's bytes, in its stored shape. MAX reads them in place."""
        registry = {}
        for name, info in self._plan.body.tensors.items():
            assert weights[name].shape == info.stored_shape
            if not name.startswith(HOST_PREFIX):
                registry[name] = weights[name].view(np.float32) if info.layout == "plain" else weights[name]
        if self._long_context:
            registry["rope"] = weights[LONG_ROPE].view(np.float32)
        self._models = self._session.init_all(self._compiled, weights_registry=registry)
        self._registry = registry
        self.weights = weights

    @abstractmethod
    def forward(self, inputs: ModelInputs, head_rows: Sequence[int] = ()) -> ModelOutputs:
        """One pass, with the output head for these of its rows."""

    @abstractmethod
    def head(self, hidden: np.ndarray) -> HeadOutputs: ...

    @abstractmethod
    def run_greedily(self, inputs: ModelInputs, greedy: Greedy) -> GreedyRun:
        """Passes that are each fed the best tokens of the one before. `inputs` have one token a sequence."""

    def encode(self, inputs: ModelInputs, bucket: "Bucket") -> np.ndarray:
        """The hidden states of a batch that fits the bucket."""
        return self.forward(inputs).hidden

    def _timers(self) -> contextlib.AbstractContextManager[None]:
        """The first execution starts MAX's log thread, which would poll every 100 µs, interrupting the kernels."""
        is_first, self._has_run = not self._has_run, True
        return relaxed_timers(0.5) if is_first else contextlib.nullcontext()


@dataclass(frozen=True, eq=False)
class Bucket:
    """Scratch memory in which whole texts are encoded."""

    batcher: Batcher
    shape: tuple[int, int] | None = None
    """If set, no batch has more sequences or longer ones, so a GPU can replay one captured graph for all."""

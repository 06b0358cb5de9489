"""A bundle's MEF (MAX's file of compiled graphs), bound to weights. Each backend has a subclass that runs it."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from max import driver, engine
from max.driver import Buffer

from architectures.weights.positions import LONG_ROPE
from architectures.weights.specs import HOST_PREFIX
from pipelines.bundle.manifest import MEF
from pipelines.bundle.resolve import Bundle
from pipelines.models.batcher import Batcher, ModelInputs
from pipelines.models.logprobs import HeadOutputs
from pipelines.system.cores import relaxed_timers
from pipelines.system.forks import note_threads_started

Accept = Callable[[list[int]], bool]
"""Says whether every sequence takes its best token, and goes on."""


@dataclass(frozen=True)
class ModelOutputs:
    hidden: np.ndarray
    """The final hidden states, one row for each token of the inputs, or for each that is needed."""
    head: HeadOutputs | None = None
    """For the rows that the caller chose."""


@dataclass(frozen=True)
class GreedyRun:
    tokens: list[list[int]]
    """For every pass but the last, each sequence's best token."""
    hidden: list[Buffer]
    """For every pass."""
    head: HeadOutputs
    """Of the last pass, with a row for each sequence. The caller chooses from it."""


class CompiledGraphs(ABC):
    """For one thread at a time."""

    runs_ahead = False
    """Whether `run_greedily` makes all its passes before it asks if their tokens are accepted."""

    def __init__(self, bundle: Bundle, device: driver.Device, *, long_context: bool) -> None:
        note_threads_started(self)
        self._plan = bundle.plan
        self._device = device
        self._long_context = long_context
        self._compiled = engine.read(bundle.find_graphs().path / MEF)
        self._session = engine.InferenceSession(devices=[device])
        self._input_names = {graph: tuple(self._plan.inputs(graph)) for graph in self._plan.graphs}
        self._has_run = False
        self.bind(bundle.weights.map_weights())

    def bind(self, weights: Mapping[str, np.ndarray]) -> None:
        """Takes each tensor's bytes, in its stored shape. MAX reads them in place."""
        registry = {}
        for name, info in self._plan.tensors.items():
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
    def run_greedily(self, inputs: ModelInputs, steps: int, accept: Accept, deadline: float) -> GreedyRun:
        """Several passes, each fed the best tokens of the one before. `inputs` have one token a sequence.

        A pass is the last if its best tokens are not accepted, or if its output is not finite.
        """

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

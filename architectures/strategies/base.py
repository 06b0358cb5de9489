"""What a strategy provides: its graphs' inputs, a `Net` that reads them, and a `Batcher` that fills them."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

import numpy as np

from architectures.layers.body import Body
from kvcache.manager import CachedSequence, KVCacheManager
from kvcache.params import Capacity, KVCacheParams

if TYPE_CHECKING:  # It imports MAX's graph builder, which a start from a bundle does without.
    from architectures.layers.net import Net

StrategyName = Literal["continuous", "naive"]
Chunks = Sequence[Sequence[int]]
"""Some tokens of each sequence of a batch."""


@dataclass(frozen=True)
class Input:
    dtype: str
    shape: tuple[int | str, ...]
    """A name stands for a size that is given at run time."""
    mutable: bool = False


@dataclass(frozen=True)
class Padding:
    """For a strategy that pads."""

    multiple: int = 1
    shape: tuple[int, int] | None = None
    """If set, every batch is padded to this many sequences of this length."""


class DeviceTensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def to_numpy(self) -> np.ndarray: ...


@dataclass(frozen=True)
class ModelInputs:
    graph: str
    sequences: Sequence[CachedSequence]
    chunks: Chunks
    sources: Sequence[CachedSequence]
    """For an encoder-decoder, what each sequence attends to."""
    row_offsets: np.ndarray
    """Where each sequence's rows start in the outputs, and where the last ends."""
    arrays: dict[str, Any]
    """By the names of the graph's inputs."""


class Batcher(ABC):
    """Every sequence has room reserved for its chunk, and every id has been checked."""

    cache: KVCacheManager
    fixed_shape: tuple[int, int] | None = None
    """If set, all its batches give inputs of the same sizes."""

    @abstractmethod
    def decoder_inputs(
        self, sequences: Sequence[CachedSequence], chunks: Chunks, sources: Sequence[CachedSequence] = ()
    ) -> ModelInputs: ...

    @abstractmethod
    def next_inputs(self, previous: ModelInputs, tokens: Sequence[int], row_offsets: np.ndarray) -> ModelInputs:
        """One more token for each sequence of the batch that has just run."""

    def fed_back(self, inputs: ModelInputs, tokens: DeviceTensor, steps: int) -> dict[str, Any]:
        """For a batch of single tokens, the arrays so many steps later, with tokens that are still on the device."""
        raise NotImplementedError("this strategy runs on the host")

    @abstractmethod
    def encoder_inputs(
        self,
        sequences: Sequence[CachedSequence],
        chunks: Chunks,
        segments: Chunks | None = None,
        positions: Chunks | None = None,
    ) -> ModelInputs:
        """Segments default to zeros, and positions count from zero."""

    @abstractmethod
    def head_inputs(self, rows: int) -> dict[str, Any]:
        """What the `head` graph takes beside so many hidden states."""

    @abstractmethod
    def collect(
        self, inputs: ModelInputs, results: Sequence[DeviceTensor]
    ) -> tuple[np.ndarray, Sequence[DeviceTensor]]:
        """The hidden states, one row a token, and the output head's results if the graph ends with it."""


class Strategy(ABC):
    name: ClassVar[StrategyName]
    devices: ClassVar[tuple[str, ...]]
    uses_kernels: ClassVar[bool]
    """Whether it runs on our CPU kernels, which read quantized weights and have threads of their own."""
    frees_windows: ClassVar[bool]
    keeps_prefixes: ClassVar[bool]
    refused_options: ClassVar[Mapping[str, str]]
    """The options of loading that mean nothing here, each with the reason."""

    @abstractmethod
    def inputs(self, graph: str, body: Body) -> dict[str, Input]:
        """A graph's inputs, in order."""

    @abstractmethod
    def net_type(self) -> "type[Net]": ...

    @abstractmethod
    def batcher(
        self, params: KVCacheParams, capacity: Capacity, *, prefix_cache: bool, padding: Padding, gpu: int | None
    ) -> Batcher:
        """With a new cache of its own."""

    @abstractmethod
    def cache_bytes(self, params: KVCacheParams, capacity: Capacity) -> int: ...


def token_inputs(graph: str, *shape: str) -> dict[str, Input]:
    names = ("tokens", "positions", "segments") if graph == "encode" else ("tokens", "positions")
    return dict.fromkeys(names, Input("int32", shape))


def ragged_tokens(chunks: Chunks) -> tuple[np.ndarray, np.ndarray]:
    """One vector of all tokens, and the offsets at which each chunk starts and the last ends."""
    offsets = np.array([0, *itertools.accumulate(map(len, chunks))], np.int32)
    return np.fromiter(itertools.chain.from_iterable(chunks), np.int32, offsets[-1]), offsets

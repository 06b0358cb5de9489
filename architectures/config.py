"""What every family's config has in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from architectures.errors import CheckpointError
from kvcache.params import TOP_SCORES

HubConfig = Mapping[str, Any]
"""A `config.json` with transformers' defaults and current spellings."""

NOT_IN_GRAPH = {"in_graph": False}
"""Field metadata for values that only shape the weights, so that they share a compiled graph."""

MAX_HEAD_DIM = 256
UNBOUNDED = 1 << 24
"""The `max_positions` of a config that names no limit and needs none."""
_ACTIVATIONS = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Bundles store these fields by name: never rename one, and give a new one a default."""

    norm: ClassVar[Literal["rms", "layer"]]
    relative_positions: ClassVar[bool] = False
    """If so, `max_positions` is only the length that the model was trained on, and not a limit."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    activation: str
    max_positions: int = field(metadata=NOT_IN_GRAPH)

    def __post_init__(self) -> None:
        sizes = ("hidden_size", "intermediate_size", "layers", "heads", "kv_heads", "head_dim", "max_positions")
        for name in sizes:
            if getattr(self, name) < 1:
                raise CheckpointError(f"the config gives {name} = {getattr(self, name)}; it must be positive")
        if self.vocab_size < TOP_SCORES:
            raise CheckpointError(f"a vocabulary of {self.vocab_size} is under the minimum of {TOP_SCORES}")
        if self.heads % self.kv_heads:
            raise CheckpointError(f"{self.heads} attention heads do not divide among {self.kv_heads} KV heads")
        if self.head_dim > MAX_HEAD_DIM:
            raise CheckpointError(f"head_dim {self.head_dim} is not supported; the most is {MAX_HEAD_DIM}")

    @property
    def bounded(self) -> bool:
        return self.max_positions < UNBOUNDED

    @property
    def segment_count(self) -> int:
        """How many segment ids, which tell the texts of a pair apart, the model has embeddings for."""
        return 0

    @property
    def score_head(self) -> str | None:
        """If the weights include a head that gives a text one score, the activation inside it."""
        return None

    def without_score_head(self) -> Self:
        return self

    def position_ids(self, tokens: Sequence[int]) -> Sequence[int] | None:
        """Those of a whole text, unless they simply count from zero."""
        return None


def parse_activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise CheckpointError(f"activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def require(hub: HubConfig, **supported: object) -> None:
    """Refuses a config in which one of these keys is set to another value."""
    for key, value in supported.items():
        if hub.get(key) is not None and hub[key] != value:
            raise CheckpointError(f"the config sets {key} = {hub[key]!r}; only {value!r} is supported")

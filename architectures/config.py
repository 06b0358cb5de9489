"""What every family's config has in common, and the record that describes a family."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

from architectures.errors import CheckpointError
from kvcache.params import TOP_SCORES, KVCacheParams

if TYPE_CHECKING:
    from architectures.layers.net import Net, Value
    from architectures.weights.specs import Spec

Kind = Literal["decoder", "seq2seq", "encoder"]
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

    def kv_params(self) -> KVCacheParams:
        return KVCacheParams(self.layers, self.kv_heads, self.head_dim, self.hidden_size)


Config = TypeVar("Config", bound=ModelConfig)


def _as_stored(names: Collection[str]) -> dict[str, str]:
    return {name: name for name in names}


def with_own_head(config: Any, names: tuple[str, ...]) -> Any:
    return replace(config, tied=False)


def with_own_tensors(config: Any, names: tuple[str, ...]) -> Any:
    return replace(config, untied=names)


@dataclass(frozen=True, kw_only=True)
class Architecture(Generic[Config]):
    """One family of models. With `decode` it generates; with only `encode` it embeds."""

    config_type: type[Config]
    parse: Callable[[HubConfig], Config]
    weights: Callable[[Config], dict[str, Spec]]
    encode: Callable[[Net, Config], Value] | None = None
    decode: Callable[[Net, Config], Value] | None = None
    names: Callable[[Collection[str]], dict[str, str]] = _as_stored
    """Maps the tensor names that `weights` uses to a checkpoint's own spellings of them."""
    ties: tuple[str, ...] = ()
    """The embeddings' name, then the tensors that may be tied to them, in the order that they stand in for them."""
    untie: Callable[[Config, tuple[str, ...]], Config] = with_own_head
    """The config of a checkpoint in which these tied tensors have values of their own."""

    @property
    def kind(self) -> Kind:
        return "encoder" if self.decode is None else "decoder" if self.encode is None else "seq2seq"


def parse_activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise CheckpointError(f"activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def require(hub: HubConfig, **supported: object) -> None:
    """Refuses a config in which one of these keys is set to another value."""
    for key, value in supported.items():
        if hub.get(key) is not None and hub[key] != value:
            raise CheckpointError(f"the config sets {key} = {hub[key]!r}; only {value!r} is supported")

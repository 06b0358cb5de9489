"""What every family's config has in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from architectures.errors import CheckpointError
from kvcache.params import TOP_SCORES

HubConfig = Mapping[str, Any]
"""A `config.json` with transformers' defaults and current spellings."""

NOT_IN_GRAPH = {"in_graph": False}
"""Field metadata for values that only shape the weights, so that they share a compiled graph."""

MAX_HEAD_DIM = 512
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
class ScoreHead:
    """Turns a text's states into a logit for each label: pooling, perhaps a dense layer and a norm, then a matrix.

    Their tensors are `host.pooler.dense`, `host.pooler.norm` and `host.classifier`.
    """

    pooling: str = "cls"
    activation: str | None = None
    """That of the dense layer, if there is one."""
    normalizes: bool = False
    skipped_id: int | None = None
    """A token that is not pooled at the end of a text."""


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
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    """A soft bound on the logits; 0 for none."""
    labels: tuple[str, ...] = field(default=(), metadata=NOT_IN_GRAPH)
    """Those of a classification head."""
    label_activation: Literal["softmax", "sigmoid", "identity"] = field(default="sigmoid", metadata=NOT_IN_GRAPH)

    def __post_init__(self) -> None:
        sizes = ("hidden_size", "intermediate_size", "layers", "heads", "kv_heads", "head_dim", "max_positions")
        check_positive(self, *sizes)
        if self.vocab_size < TOP_SCORES:
            raise CheckpointError(f"a vocabulary of {self.vocab_size} is under the minimum of {TOP_SCORES}")
        if self.heads % self.kv_heads:
            raise CheckpointError(f"{self.heads} attention heads do not divide among {self.kv_heads} KV heads")
        check_head_dim(self.head_dim)

    @property
    def bounded(self) -> bool:
        return self.max_positions < UNBOUNDED

    @property
    def segment_count(self) -> int:
        """How many segment ids, which tell the texts of a pair apart, the model has embeddings for."""
        return 0

    @property
    def skips_rows(self) -> bool:
        """Whether its forward pass calls `Net.keep_needed_rows`."""
        return False

    @property
    def states_size(self) -> int:
        """For a built-in draft, the width of its model's hidden states."""
        return self.hidden_size

    @property
    def short_positions(self) -> int:
        """With long RoPE, the longest context for the table `rope`. A longer one takes `host.long_rope`."""
        return 0

    @property
    def position_axes(self) -> int:
        """How many numbers a position has. A picture's rows may count their height and width apart."""
        return 1

    @property
    def features(self) -> tuple[str, ...]:
        """Those that not every backend runs."""
        return ()

    @property
    def score_head(self) -> ScoreHead | None:
        """If the weights include a classification head."""
        return None

    def without_score_head(self) -> Self:
        return replace(self, labels=())

    def position_ids(self, tokens: Sequence[int]) -> Sequence[int] | None:
        """Those of a whole text, unless they simply count from zero."""
        return None


def check_head_dim(size: int) -> None:
    if size > MAX_HEAD_DIM:
        raise CheckpointError(f"head_dim {size} is not supported; the most is {MAX_HEAD_DIM}")


def parse_sizes(hub: HubConfig) -> dict[str, Any]:
    """The fields of `ModelConfig` that most families spell alike."""
    heads = hub["num_attention_heads"]
    return {
        "vocab_size": hub["vocab_size"],
        "hidden_size": hub["hidden_size"],
        "intermediate_size": hub["intermediate_size"],
        "layers": hub["num_hidden_layers"],
        "heads": heads,
        "kv_heads": hub.get("num_key_value_heads") or heads,
        "head_dim": hub.get("head_dim") or hub["hidden_size"] // heads,
        "max_positions": hub["max_position_embeddings"],
    }


def parse_labels(hub: HubConfig) -> dict[str, Any]:
    """The fields of a sequence classifier, or none. Its activation is that of transformers' pipeline."""
    if not any(name.endswith("ForSequenceClassification") for name in hub.get("architectures") or ()):
        return {}
    names = {int(number): str(name) for number, name in hub["id2label"].items()}
    labels = tuple(names.get(number, f"LABEL_{number}") for number in range(len(names)))
    if len(set(labels)) < len(labels):  # Scores are given by name.
        labels = tuple(f"{label} ({number})" for number, label in enumerate(labels))
    problem = hub.get("problem_type")
    if problem == "regression":
        return {"labels": labels, "label_activation": "identity"}
    exclusive = len(labels) > 1 and problem != "multi_label_classification"
    return {"labels": labels, "label_activation": "softmax" if exclusive else "sigmoid"}


def full_layers(hub: HubConfig) -> tuple[int, ...]:
    """The layers to which a window does not apply."""
    return tuple(i for i, kind in enumerate(hub.get("layer_types") or ()) if kind == "full_attention")


def recurrent_layers(hub: HubConfig, kind: str = "linear_attention") -> tuple[int, ...]:
    kinds = hub["layer_types"]
    if len(kinds) != hub["num_hidden_layers"] or set(kinds) - {kind, "full_attention"}:
        raise CheckpointError(f"layer_types must be {kind} or full_attention for each layer")
    return tuple(i for i, each in enumerate(kinds) if each == kind)


def check_positive(config: object, *names: str) -> None:
    for name in names:
        if getattr(config, name) < 1:
            raise CheckpointError(f"the config gives {name} = {getattr(config, name)}; it must be positive")


def parse_activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise CheckpointError(f"activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def require(hub: HubConfig, **supported: object) -> None:
    """Refuses a config in which one of these keys is set to another value."""
    for key, value in supported.items():
        if hub.get(key) is not None and hub[key] != value:
            raise CheckpointError(f"the config sets {key} = {hub[key]!r}; only {value!r} is supported")

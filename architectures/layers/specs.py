"""How a family declares the layers that look beyond their own token, and so the state that they keep."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from architectures.config import ModelConfig


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Each strategy's `Net` reads its options from here. Tensors are named as in the family's `weights`."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    sees: Literal["past", "all", "source"] = "past"
    """The tokens up to its own, which it caches; its whole sequence, of which it keeps nothing; or the encoder's."""
    window: int = 0
    """A query sees the keys that are nearer than this, on either side if it sees all; 0 for no limit."""
    rope: str | None = None
    """The table of rotary frequencies. If it has too few for a head, the head's first values turn."""
    cap: float = 0.0
    """A soft bound on the scores; 0 for none."""
    head_norms: str | None = None
    """The gains of a norm on each query head, then of one on each key head."""
    norms_values: bool = False
    """`head_norms` has a third row, for each value head."""
    shares: str | None = None
    """An earlier layer, whose keys and values this one reads. It keeps none of its own."""
    bias: str | None = None
    """A table of scores by head and distance."""

    @classmethod
    def of(cls, config: ModelConfig, **options: Any) -> "Attention":
        """With the config's heads and the usual scale, unless the options say otherwise."""
        usual = {"heads": config.heads, "kv_heads": config.kv_heads, "head_dim": config.head_dim}
        settled = usual | options
        return cls(**{"scale": settled["head_dim"] ** -0.5, **settled})


@dataclass(frozen=True)
class Recurrent:
    """A layer that folds all earlier tokens into one state."""

    state_shape: tuple[int, ...]


Layers = Mapping[str, Attention | Recurrent]
"""In the order of the forward pass. A layer that keeps no state needs no entry."""

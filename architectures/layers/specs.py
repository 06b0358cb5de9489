"""How a family declares the layers that look beyond their own token, and so the state that they keep."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from architectures.config import ModelConfig, check_positive
from architectures.errors import CheckpointError
from architectures.weights.specs import PANEL


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Each backend's `Net` reads its options from here. Tensors are named as in the family's `weights`."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    sees: Literal["past", "all", "source", "model"] = "past"
    """The tokens up to its own, which it caches; its whole sequence, of which it keeps nothing; the encoder's; or, in
    a draft, the tokens before its own, as the last such layer of the model has cached them."""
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
    sinks: str | None = None
    """For each head, the score of one more key, whose value is zero."""
    gated: bool = False
    """Each query head is followed by a gate of its size, whose sigmoid multiplies the head's result."""

    @classmethod
    def of(cls, config: ModelConfig, **options: Any) -> "Attention":
        """With the config's heads and the usual scale, unless the options say otherwise."""
        usual = {"heads": config.heads, "kv_heads": config.kv_heads, "head_dim": config.head_dim}
        settled = usual | options
        return cls(**{"scale": settled["head_dim"] ** -0.5, **settled})


@dataclass(frozen=True, kw_only=True)
class Recurrent:
    """A layer that folds all earlier tokens into one state. `kernels/recurrent/ops.mojo` has the rules.

    Its tensors are its own name with `.filters`, `.filters.bias`, `.dynamics` and `.norm`.
    """

    rule: Literal["convolution", "mamba2", "delta"]
    channels: int
    taps: int
    """These two are of the convolution. The rest are of the scan, if one follows it."""
    heads: int = 0
    head_dim: int = 0
    key_heads: int = 0
    key_dim: int = 0
    tiled: bool = False
    """Head i has key head `i % key_heads`, as in GGUF files; otherwise neighbours share one."""

    def check(self) -> None:
        """For a layer with a scan."""
        check_positive(self, "taps", "heads", "head_dim", "key_heads", "key_dim")
        if self.heads % self.key_heads:
            raise CheckpointError(f"{self.heads} recurrent heads do not divide among {self.key_heads} key heads")

    @property
    def outputs(self) -> int:
        return self.heads * self.head_dim or self.channels

    @property
    def state_shape(self) -> tuple[int, ...]:
        """Each head's matrix in whole panels, then the convolution's last inputs, padded to a multiple of 32."""
        matrices = self.heads * math.ceil(self.head_dim / PANEL) * PANEL * self.key_dim
        history = (self.taps - 1) * self.channels
        return (matrices + math.ceil(history / PANEL) * PANEL,)


Layers = Mapping[str, Attention | Recurrent]
"""In the order of the forward pass. A layer that keeps no state needs no entry."""

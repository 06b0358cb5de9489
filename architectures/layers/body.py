"""All that a backend may know of a model."""

from collections.abc import Mapping
from dataclasses import dataclass

from architectures.config import ModelConfig
from architectures.layers.layout import CacheLayout
from architectures.layers.specs import Attention, Layers
from architectures.weights.specs import TensorInfo


@dataclass(frozen=True)
class Body:
    config: ModelConfig
    tensors: Mapping[str, TensorInfo]
    layers: Layers
    cache: CacheLayout

    @property
    def attends_to_source(self) -> bool:
        return any(isinstance(layer, Attention) and layer.sees == "source" for layer in self.layers.values())

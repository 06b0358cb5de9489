"""Everything that decides a model's graphs."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from architectures.config import ModelConfig
from architectures.family import Architecture
from architectures.layers.body import Body
from architectures.layers.layout import lay_out_cache
from architectures.layers.specs import Recurrent
from architectures.registry import ARCHITECTURES
from architectures.strategies.base import Input, Strategy
from architectures.weights.specs import HOST_PREFIX, TensorInfo

Device = Literal["cpu", "gpu"]


@dataclass(frozen=True)
class GraphPlan:
    family: str
    config: ModelConfig
    tensors: Mapping[str, TensorInfo]
    strategy: Strategy
    device: Device

    @property
    def architecture(self) -> Architecture[Any]:
        return ARCHITECTURES[self.family]

    @functools.cached_property
    def body(self) -> Body:
        layers = self.architecture.layers(self.config)
        cache = lay_out_cache(layers, self.config.hidden_size, frees_windows=self.strategy.frees_windows)
        return Body(self.config, self.tensors, layers, cache)

    @property
    def graphs(self) -> tuple[str, ...]:
        return {
            "decoder": ("decode", "head"),
            "seq2seq": ("encode", "decode", "head"),
            "encoder": ("encode",),
        }[self.architecture.kind]

    @property
    def weight_bytes(self) -> int:
        """The memory that the weights take while it runs."""
        return sum(info.size for info in self.tensors.values())

    @property
    def has_tiled_heads(self) -> bool:
        """Whether recurrent layers keep a GGUF file's order of heads, which is not the checkpoint's."""
        return any(isinstance(layer, Recurrent) and layer.tiled for layer in self.body.layers.values())

    def traits(self) -> dict[str, Any]:
        """The values that shape the graphs. Checkpoints that agree on them share a compiled file."""
        traits: dict[str, Any] = {"kind": self.architecture.kind, "config": type(self.config).__name__}
        for field in dataclasses.fields(self.config):
            if field.metadata.get("in_graph", True):
                traits[field.name] = getattr(self.config, field.name)
        for name, info in self.tensors.items():
            if not name.startswith(HOST_PREFIX):
                traits[f"tensor {name}"] = f"{info.dtype} {info.layout} {list(info.shape)}"
        return traits

    def signature(self) -> str:
        described = json.dumps([self.strategy.name, self.device, self.traits()], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()

    def inputs(self, graph: str) -> dict[str, Input]:
        """A graph's inputs, in order."""
        return self.strategy.inputs(graph, self.body)


@functools.cache
def source_fingerprint(*others: Path) -> str:
    """Identifies all source that can shape a graph: this package, the cache's shapes, and the caller's files."""
    root = Path(__file__).parents[1]
    files = [*(root / "architectures").rglob("*"), root / "kvcache" / "params.py", root / "kvcache" / "types.py"]
    digest = hashlib.sha256()
    for path in sorted([*files, *others]):
        if path.suffix in (".py", ".mojo") and path.is_file():
            digest.update(path.relative_to(root).as_posix().encode())
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()

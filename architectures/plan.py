"""Everything that a graph builder may read, and the inputs of the graphs that it makes."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from architectures.config import Architecture, ModelConfig
from architectures.registry import ARCHITECTURES
from architectures.weights.specs import HOST_PREFIX, TensorInfo

Strategy = Literal["continuous", "naive"]
Device = Literal["cpu", "gpu"]
CREW_WORDS = 64
"""The thread count, then memory in which the kernels' threads meet."""


@dataclass(frozen=True)
class Input:
    dtype: Literal["int32", "int64", "float32"]
    shape: tuple[int | str, ...]
    """A name stands for a size that is given at run time."""
    mutable: bool = False


@dataclass(frozen=True)
class GraphPlan:
    family: str
    config: ModelConfig
    tensors: Mapping[str, TensorInfo]
    strategy: Strategy = "continuous"
    device: Device = "cpu"

    @property
    def architecture(self) -> Architecture[Any]:
        return ARCHITECTURES[self.family]

    @property
    def graphs(self) -> tuple[str, ...]:
        return {
            "decoder": ("decode", "head"),
            "seq2seq": ("encode", "decode", "head"),
            "encoder": ("encode",),
        }[self.architecture.kind]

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
        described = json.dumps([self.strategy, self.device, self.traits()], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()

    def inputs(self, graph: str) -> dict[str, Input]:
        """A graph's inputs, in order."""
        if graph == "head":
            inputs = {"hidden": Input("float32", ("rows", self.config.hidden_size))}
        elif self.strategy == "continuous":
            inputs = self._ragged_inputs(graph)
        else:
            inputs = self._padded_inputs(graph)
        if self.strategy == "continuous":
            inputs["crew"] = Input("int64", (CREW_WORDS,), mutable=True)
        return inputs

    def _token_inputs(self, graph: str, *shape: str) -> dict[str, Input]:
        names = ("tokens", "positions", "segments") if graph == "encode" else ("tokens", "positions")
        return dict.fromkeys(names, Input("int32", shape))

    def _ragged_inputs(self, graph: str) -> dict[str, Input]:
        inputs = self._token_inputs(graph, "tokens")
        inputs["row_offsets"] = Input("int32", ("offsets",))
        inputs["lengths"] = Input("int32", ("batch",))
        inputs["page_table"] = Input("int32", ("batch", "width"))
        inputs["pool"] = Input("float32", ("pages", *self.config.kv_params().page_shape), mutable=True)
        if graph == "decode":
            inputs["head_rows"] = Input("int32", ("rows",))
        if graph == "decode" and "encode" in self.graphs:
            inputs["source_offsets"] = Input("int32", ("source_offsets",))
            inputs["source_lengths"] = Input("int32", ("sources",))
            inputs["source_table"] = Input("int32", ("sources", "source_width"))
        return inputs

    def _padded_inputs(self, graph: str) -> dict[str, Input]:
        kv = self.config.kv_params()
        keys = "keys" if graph == "decode" else "steps"
        inputs = self._token_inputs(graph, "batch", "steps")
        inputs["mask"] = Input("float32", ("batch", "steps", keys))
        inputs["distances"] = Input("int32", ("batch", "steps", keys))
        if graph == "decode":
            inputs["past"] = Input("float32", (2 * kv.layers, "batch", kv.kv_heads, "past", kv.head_dim))
            if "encode" in self.graphs:
                inputs["source"] = Input("float32", (2 * kv.layers, "batch", kv.kv_heads, "source", kv.head_dim))
                inputs["source_mask"] = Input("float32", ("batch", 1, "source"))
        return inputs


@functools.cache
def source_fingerprint(*others: Path) -> str:
    """Identifies all source that can shape a graph: this package, the one that it imports, and the caller's files."""
    root = Path(__file__).parents[1]
    files = [path for package in ("architectures", "kvcache") for path in (root / package).rglob("*")]
    digest = hashlib.sha256()
    for path in sorted([*files, *others]):
        if path.suffix in (".py", ".mojo") and path.is_file():
            digest.update(path.relative_to(root).as_posix().encode())
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()

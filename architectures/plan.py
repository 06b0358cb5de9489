"""Everything that decides a model's graphs."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from architectures.backends.backend import Backend
from architectures.backends.inputs import Input, batch_inputs
from architectures.config import ModelConfig
from architectures.family import Architecture
from architectures.layers.layout import Body, any_sees, lay_out_cache, places_in
from architectures.layers.specs import Recurrent
from architectures.registry import ARCHITECTURES
from architectures.weights.specs import EXACT_HEAD, HOST_PREFIX, TensorInfo, head_name

Device = Literal["cpu", "gpu"]


@dataclass(frozen=True)
class GraphPlan:
    family: str
    config: ModelConfig
    tensors: Mapping[str, TensorInfo]
    backend: Backend
    device: Device
    model: "GraphPlan | None" = None
    """For a built-in draft or a quantized copy, the model that it guesses for."""

    @property
    def architecture(self) -> Architecture[Any]:
        return ARCHITECTURES[self.family]

    @functools.cached_property
    def body(self) -> Body:
        layers = self.architecture.layers(self.config)
        model = self.model
        if model is None:
            return Body(self.config, self.tensors, layers, lay_out_cache(layers, self.config.hidden_size))
        tensors = {**self.tensors, **{name: model.tensors[theirs] for name, theirs in self.borrowed.items()}}
        if any_sees(layers, "model"):
            cache = places_in(model.body.cache, layers)
        else:
            cache = lay_out_cache(layers, self.config.hidden_size)
        states_size = self.config.states_size if self.architecture.guesses_for else 0
        return Body(self.config, tensors, layers, cache, states_size)

    @property
    def borrowed(self) -> dict[str, str]:
        """The tensors that a draft reads in its model's weights, each with its name there."""
        if self.model is None:
            return {}
        head = head_name(self.model.tensors)
        if self.architecture.guesses_for:
            return {name: name for name in ("embeddings", head) if name not in self.tensors}
        return {EXACT_HEAD: head} if self.tensors[head] != self.model.tensors[head] else {}

    def model_traits(self) -> str:
        """What a draft's graphs take for granted about its model."""
        if self.model is None:
            return ""
        described = [f"{name} {self.body.tensors[name]}" for name in self.borrowed]
        return "; ".join([*described, str(self.body.cache)] if self.body.attends_to_model else described)

    @property
    def graphs(self) -> tuple[str, ...]:
        return {
            "decoder": ("decode", "head"),
            "seq2seq": ("encode", "decode", "head"),
            "encoder": ("encode",),
        }[self.architecture.kind]

    @functools.cached_property
    def skips_rows(self) -> bool:
        """Whether a forward pass can leave out, towards its end, the rows that no one reads."""
        return "needed_rows" in self.inputs(self.graphs[0])

    @property
    def weight_bytes(self) -> int:
        """The memory that the weights take while it runs."""
        return sum(info.size for info in self.tensors.values())

    @property
    def has_tiled_heads(self) -> bool:
        """Whether recurrent layers keep a GGUF file's order of heads, which is not the checkpoint's."""
        return any(isinstance(layer, Recurrent) and layer.tiled for layer in self.body.layers.values())

    def config_traits(self) -> dict[str, Any]:
        fields = [field.name for field in dataclasses.fields(self.config) if field.metadata.get("in_graph", True)]
        values = {name: getattr(self.config, name) for name in fields}
        return {"kind": self.architecture.kind, "config": type(self.config).__name__, **values}

    def traits(self) -> dict[str, Any]:
        """The values that shape the graphs. Checkpoints that agree on them share a compiled file."""
        traits = self.config_traits()
        for name, info in self.tensors.items():
            if not name.startswith(HOST_PREFIX):
                traits[f"tensor {name}"] = f"{info.dtype} {info.layout} {list(info.shape)}"
        return traits

    def signature(self) -> str:
        described = json.dumps([self.backend.name, self.device, self.traits()], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()

    def inputs(self, graph: str) -> dict[str, Input]:
        """A graph's inputs, in order."""
        return batch_inputs(graph, self.body) | self.backend.own_inputs(graph, self.body)

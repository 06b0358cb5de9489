"""Granite: Llama with four multipliers. A `granitemoehybrid` model of attention alone, without experts, is one too."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from architectures.config import HubConfig
from architectures.errors import CheckpointError
from architectures.families import llama
from architectures.family import Architecture, decoder_names
from architectures.layers.specs import Attention, Layers
from architectures.weights.specs import Spec, linear

if TYPE_CHECKING:
    from architectures.layers.net import Net, Value


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(llama.LlamaConfig):
    embedding_scale: float
    attention_scale: float
    residual_scale: float
    rotates: bool = True


def parse(hub: HubConfig) -> GraniteConfig:
    fields = vars(llama.parse(hub)) | {"logit_scale": 1 / hub["logits_scaling"]}
    return GraniteConfig(
        **fields,
        embedding_scale=float(hub["embedding_multiplier"]),
        attention_scale=float(hub["attention_multiplier"]),
        residual_scale=float(hub["residual_multiplier"]),
        rotates=hub.get("position_embedding_type", "rope") == "rope",
    )


def parse_hybrid(hub: HubConfig) -> GraniteConfig:
    if hub["num_local_experts"]:
        raise CheckpointError("this granitemoehybrid model is a mixture of experts, which is not supported")
    if set(hub["layer_types"]) != {"full_attention"}:
        raise CheckpointError("this granitemoehybrid model has Mamba layers, which are not supported")
    return parse({**hub, "intermediate_size": hub["shared_intermediate_size"]})


def hybrid_weights(c: GraniteConfig) -> dict[str, Spec]:
    hidden, inner = c.hidden_size, c.intermediate_size
    specs = llama.weights(c)
    for i in range(c.layers):
        mlp = f"model.layers.{i}.shared_mlp"
        specs |= linear(f"{i}.up", {f"{mlp}.input_linear": 2 * inner}, hidden, gated=True)
        specs |= linear(f"{i}.down", {f"{mlp}.output_linear": hidden}, inner)
    return specs


def layers(c: GraniteConfig) -> Layers:
    attention = Attention.of(c, scale=c.attention_scale, rope="rope" if c.rotates else None)
    return {f"{i}.attention": attention for i in range(c.layers)}


def decode(net: Net, c: GraniteConfig) -> Value:
    return llama.decode(net, c, embedding_scale=c.embedding_scale, residual_scale=c.residual_scale)


GRANITE = Architecture(
    config_type=GraniteConfig,
    parse=parse,
    weights=llama.weights,
    layers=layers,
    decode=decode,
    names=decoder_names,
    ties=llama.LLAMA.ties,
)
GRANITE_HYBRID = replace(GRANITE, parse=parse_hybrid, weights=hybrid_weights)

"""Granite: Llama with four multipliers. It may have experts beside its MLP or in place of it, and Mamba2 layers."""

import math
from dataclasses import dataclass, replace
from typing import Any

from architectures.config import HubConfig, recurrent_layers, require
from architectures.errors import CheckpointError
from architectures.families.decoders import blocks, llama
from architectures.family import Architecture, decoder_names
from architectures.layers.net import Net, Value
from architectures.layers.specs import Attention, Layers, Recurrent
from architectures.weights.specs import Spec, convolution, linear, stacked


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(llama.LlamaConfig):
    embedding_scale: float
    attention_scale: float
    residual_scale: float
    rotates: bool = True
    has_mlp: bool = True
    mamba_heads: int = 0
    mamba_head_dim: int = 0
    mamba_groups: int = 0
    mamba_state_size: int = 0
    mamba_taps: int = 0
    mamba_convolution_bias: bool = False
    mamba_projection_bias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recurrent_layers:
            self.mamba.check()

    @property
    def mamba(self) -> Recurrent:
        return Recurrent(
            rule="mamba2",
            channels=self.mamba_heads * self.mamba_head_dim + 2 * self.mamba_groups * self.mamba_state_size,
            taps=self.mamba_taps,
            heads=self.mamba_heads,
            head_dim=self.mamba_head_dim,
            key_heads=self.mamba_groups,
            key_dim=self.mamba_state_size,
        )


def parse(hub: HubConfig) -> GraniteConfig:
    fields = vars(llama.parse(hub)) | {"logit_scale": 1 / hub["logits_scaling"]}
    return GraniteConfig(
        **fields,
        embedding_scale=float(hub["embedding_multiplier"]),
        attention_scale=float(hub["attention_multiplier"]),
        residual_scale=float(hub["residual_multiplier"]),
        rotates=hub.get("position_embedding_type", "rope") == "rope",
    )


def parse_moe(hub: HubConfig) -> GraniteConfig:
    """Its `intermediate_size` is each expert's, and the MLP is the shared expert."""
    shared, count = hub.get("shared_intermediate_size"), hub["num_local_experts"]
    mixture: dict[str, Any] = {}
    if count or not shared:
        mixture = blocks.parse_experts(count, hub["num_experts_per_tok"], hub["intermediate_size"])
    dense = parse({**hub, "intermediate_size": shared or hub["intermediate_size"]})
    return replace(dense, **mixture, has_mlp=bool(shared))


def parse_hybrid(hub: HubConfig) -> GraniteConfig:
    if not (mamba_layers := recurrent_layers(hub)):
        return parse_moe(hub)
    require(hub, hidden_act="silu")
    if tuple(limits := hub.get("time_step_limit") or (0, math.inf)) != (0, math.inf):
        raise CheckpointError(f"the config sets time_step_limit = {limits}; a limit is not supported")
    return replace(
        parse_moe(hub),
        recurrent_layers=mamba_layers,
        mamba_heads=hub["mamba_n_heads"],
        mamba_head_dim=hub["mamba_d_head"],
        mamba_groups=hub["mamba_n_groups"],
        mamba_state_size=hub["mamba_d_state"],
        mamba_taps=hub["mamba_d_conv"],
        mamba_convolution_bias=bool(hub["mamba_conv_bias"]),
        mamba_projection_bias=bool(hub["mamba_proj_bias"]),
    )


def moe_weights(c: GraniteConfig) -> dict[str, Spec]:
    hidden, inner = c.hidden_size, c.intermediate_size
    specs = llama.outer_weights(c)
    for i in range(c.layers):
        specs |= _mamba_weights(c, i) if i in c.recurrent_layers else llama.attention_weights(c, i)
        if c.has_mlp:
            mlp = f"model.layers.{i}.shared_mlp"
            specs |= linear(f"{i}.up", {f"{mlp}.input_linear": 2 * inner}, hidden, gated=True)
            specs |= linear(f"{i}.down", {f"{mlp}.output_linear": hidden}, inner)
        if c.experts:
            specs |= blocks.expert_weights(c, i, "block_sparse_moe.experts", "block_sparse_moe.router")
    return specs


def _mamba_weights(c: GraniteConfig, i: int) -> dict[str, Spec]:
    layer, module, bias = c.mamba, f"model.layers.{i}.mamba", c.mamba_projection_bias
    projected, filters = layer.outputs + layer.channels + layer.heads, f"{i}.recurrent.filters"
    return {
        **linear(f"{i}.in", {f"{module}.in_proj": projected}, c.hidden_size, bias=bias),
        **convolution(filters, f"{module}.conv1d", layer.channels, layer.taps, bias=c.mamba_convolution_bias),
        f"{i}.recurrent.dynamics": stacked(layer.heads, f"{module}.A_log", f"{module}.dt_bias", f"{module}.D"),
        f"{i}.recurrent.norm": stacked(layer.outputs, f"{module}.norm.weight"),
        **linear(f"{i}.out", {f"{module}.out_proj": c.hidden_size}, layer.outputs, bias=bias),
    }


def layers(c: GraniteConfig) -> Layers:
    attention = Attention.of(c, scale=c.attention_scale, rope="rope" if c.rotates else None)
    return blocks.layers(c, c.mamba, lambda _: attention)


def decode(net: Net, c: GraniteConfig) -> Value:
    scale = c.residual_scale
    x = net.embed_inputs(scale=c.embedding_scale)
    for i in range(c.layers):
        x = blocks.mixer(net, c, x, i, scale=scale)
        with_mlp = blocks.mlp(net, c, x, i, scale=scale) if c.has_mlp else x
        x = blocks.experts(net, c, x, i, scale=scale, residual=with_mlp) if c.experts else with_mlp
    return net.norm(x, "norm")


GRANITE = Architecture(
    config_type=GraniteConfig,
    parse=parse,
    weights=llama.weights,
    layers=layers,
    decode=decode,
    names=decoder_names,
    ties=llama.LLAMA.ties,
)
GRANITE_MOE = replace(GRANITE, parse=parse_moe, weights=moe_weights)
GRANITE_HYBRID = replace(GRANITE_MOE, parse=parse_hybrid)

"""Gemma 4: Gemma 3's blocks, with embeddings for each layer, and late layers that read earlier ones' keys."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from architectures.config import HubConfig, check_head_dim, require
from architectures.errors import CheckpointError
from architectures.families.decoders import blocks, gemma, llama
from architectures.family import Architecture, decoder_names
from architectures.layers.net import Net, Value
from architectures.layers.specs import Attention, Layers
from architectures.weights.positions import rope_table
from architectures.weights.specs import Array, Matrix, Spec, linear, stacked


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(gemma.GemmaConfig):
    caches: ClassVar[bool] = True
    """Whether it has any keys and values of its own."""

    full_head_dim: int
    full_kv_heads: int
    """These two are for the layers without a window."""
    keys_are_values: bool
    """Those layers have no matrix for values."""
    caching_layers: int
    """The layers from here on share keys and values."""
    sharing_intermediate_size: int
    per_layer_size: int
    """The width of each layer's own embeddings; 0 for none."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_head_dim(self.full_head_dim)
        if self.full_kv_heads < 1 or self.heads % self.full_kv_heads:
            raise CheckpointError(f"{self.heads} attention heads do not divide among {self.full_kv_heads} KV heads")
        if self.caches and any(self.last_to_cache(i) is None for i in range(self.layers)):
            raise CheckpointError("a layer shares keys and values, but no earlier layer of its type has any")

    @property
    def skips_rows(self) -> bool:
        return self.caches and self.caching_layers < self.layers

    def last_to_cache(self, layer: int) -> int | None:
        """Of the layers of this one's type."""
        is_full = layer in self.full_layers
        return max((i for i in range(self.caching_layers) if (i in self.full_layers) == is_full), default=None)


def parse(hub: HubConfig) -> Gemma4Config:
    return Gemma4Config(**parse_fields(hub))


def parse_fields(hub: HubConfig) -> dict[str, Any]:
    require(hub, is_causal=True, use_bidirectional_attention="vision")
    if hub["hidden_size_per_layer_input"]:
        require(hub, vocab_size_per_layer_input=hub["vocab_size"])
    fields = gemma.shared_fields(hub)
    if hub.get("enable_moe_block"):
        fields |= blocks.parse_experts(hub["num_experts"], hub["top_k_experts"], hub["moe_intermediate_size"])
    full = _full_layer_settings(hub, fields["full_layers"])
    return fields | {
        "full_head_dim": full.get("head_dim", fields["head_dim"]),
        "full_kv_heads": full.get("num_key_value_heads", fields["kv_heads"]),
        "keys_are_values": bool(hub["attention_k_eq_v"]),
        "caching_layers": fields["layers"] - hub["num_kv_shared_layers"],
        "sharing_intermediate_size": fields["intermediate_size"] * (2 if hub["use_double_wide_mlp"] else 1),
        "per_layer_size": hub["hidden_size_per_layer_input"] or 0,
    }


def _full_layer_settings(hub: HubConfig, full_layers: tuple[int, ...]) -> HubConfig:
    by_layer = {int(number): settings for number, settings in (hub.get("per_layer_config") or {}).items() if settings}
    settings: HubConfig = next(iter(by_layer.values()), {})
    is_uniform = not by_layer or by_layer == dict.fromkeys(full_layers, settings)
    if not is_uniform or settings.keys() - {"head_dim", "num_key_value_heads"}:
        raise CheckpointError("per_layer_config may only set the heads of all full_attention layers alike")
    return settings


def attention(c: Gemma4Config, i: int) -> Attention:
    layer = gemma.attention(c, i)
    if i in c.full_layers:
        layer = replace(layer, head_dim=c.full_head_dim, kv_heads=c.full_kv_heads)
    if i >= c.caching_layers:
        return replace(layer, shares=f"{c.last_to_cache(i)}.attention")
    return replace(layer, norms_values=True)


def layers(c: Gemma4Config) -> Layers:
    return {f"{i}.attention": attention(c, i) for i in range(c.layers)}


def weights(c: Gemma4Config) -> dict[str, Spec]:
    hidden = c.hidden_size
    specs = llama.weights(replace(c, rope=c.local_rope)) | gemma.sandwich_norms(c, offset=0)
    specs |= {"rope": rope_table(c.rope, c.full_head_dim), "local_rope": rope_table(c.local_rope, c.head_dim)}
    for i in range(c.layers):
        layer = f"model.layers.{i}"
        inner = c.intermediate_size if i < c.caching_layers else c.sharing_intermediate_size
        specs |= _attention_weights(c, i)
        up = {f"{layer}.mlp.gate_proj": inner, f"{layer}.mlp.up_proj": inner}
        specs |= linear(f"{i}.up", up, hidden, gated=True)
        specs |= linear(f"{i}.down", {f"{layer}.mlp.down_proj": hidden}, inner)
        specs[f"{i}.factor"] = stacked(1, f"{layer}.layer_scalar")
        if c.experts:
            specs |= _expert_weights(c, i)
    return specs | (_per_layer_weights(c) if c.per_layer_size else {})


def _attention_weights(c: Gemma4Config, i: int) -> dict[str, Spec]:
    layer, attn = attention(c, i), f"model.layers.{i}.self_attn"
    dim, queries = layer.head_dim, layer.heads * layer.head_dim
    projections, norms = {f"{attn}.q_proj": queries}, stacked(dim, f"{attn}.q_norm.weight")
    if not layer.shares:
        projections[f"{attn}.k_proj"] = layer.kv_heads * dim
        if not (c.keys_are_values and i in c.full_layers):
            projections[f"{attn}.v_proj"] = layer.kv_heads * dim
        gains = dict.fromkeys((f"{attn}.q_norm.weight", f"{attn}.k_norm.weight"), (dim,))
        norms = Array(gains, (3, dim), lambda query, key: np.stack([query, key, np.ones_like(key)]))
    return {
        **linear(f"{i}.qkv", projections, c.hidden_size, bias=c.qkv_bias),
        **linear(f"{i}.out", {f"{attn}.o_proj": c.hidden_size}, queries, bias=c.out_bias),
        f"{i}.head_norms": norms,
    }


def _expert_weights(c: Gemma4Config, i: int) -> dict[str, Spec]:
    hidden, layer = c.hidden_size, f"model.layers.{i}"
    return blocks.expert_weights(c, i, "experts", "router.proj") | {
        f"{i}.router_norm": stacked(hidden, f"{layer}.router.scale", scale=hidden**-0.5),
        f"{i}.experts.factors": stacked(c.experts, f"{layer}.router.per_expert_scale"),
        f"{i}.experts_norm": stacked(hidden, f"{layer}.pre_feedforward_layernorm_2.weight"),
        f"{i}.dense_norm": stacked(hidden, f"{layer}.post_feedforward_layernorm_1.weight"),
        f"{i}.routed_norm": stacked(hidden, f"{layer}.post_feedforward_layernorm_2.weight"),
    }


def _per_layer_weights(c: Gemma4Config) -> dict[str, Spec]:
    hidden, size = c.hidden_size, c.per_layer_size
    specs: dict[str, Spec] = {
        "per_layer.embeddings": Matrix(
            {"model.embed_tokens_per_layer.weight": c.vocab_size}, c.layers * size, "vocabulary"
        ),
        **linear("per_layer.projection", {"model.per_layer_model_projection": c.layers * size}, hidden),
        "per_layer.norm": stacked(size, "model.per_layer_projection_norm.weight"),
        "per_layer.factor": Array({}, (1, 1), lambda: np.full((1, 1), 0.5**0.5)),
    }
    for i in range(c.layers):
        layer = f"model.layers.{i}"
        specs |= linear(f"{i}.gate", {f"{layer}.per_layer_input_gate": size}, hidden)
        specs |= linear(f"{i}.inject", {f"{layer}.per_layer_projection": hidden}, size)
        specs[f"{i}.inject_norm"] = stacked(hidden, f"{layer}.post_per_layer_input_norm.weight")
    return specs


def spare(c: Gemma4Config) -> list[str]:
    sharing = range(c.caching_layers, c.layers)
    return [f"model.layers.{i}.self_attn.{name}.weight" for i in sharing for name in ("k_proj", "v_proj", "k_norm")]


def decode(net: Net, c: Gemma4Config) -> Value:
    x = net.embed_inputs(scale=c.hidden_size**0.5)
    if not c.per_layer_size:
        for i in range(c.layers):
            if i == c.caching_layers:
                (x,) = net.keep_needed_rows(x)
            x = gemma.block(net, c, x, i, factor=f"{i}.factor")
        return net.norm(x, "norm")

    own = net.embed("per_layer.embeddings", net.tokens, scale=c.per_layer_size**0.5)  # [tokens, layers * size]
    projected = net.linear(x, "per_layer.projection", scale=c.hidden_size**-0.5)
    per_layer = net.norm(projected, "per_layer.norm", residual=own, factor="per_layer.factor")
    for i in range(c.layers):
        if i == c.caching_layers:
            x, per_layer = net.keep_needed_rows(x, per_layer)
        x = gemma.block(net, c, x, i)
        gate = net.linear(x, f"{i}.gate", activation=c.activation)  # [tokens, size]
        injected = net.linear(net.multiply(gate, per_layer, i * c.per_layer_size), f"{i}.inject")
        x = net.norm(injected, f"{i}.inject_norm", residual=x, factor=f"{i}.factor")
    return net.norm(x, "norm")


GEMMA4: Architecture[Any] = Architecture(
    config_type=Gemma4Config,
    parse=parse,
    weights=weights,
    layers=layers,
    decode=decode,
    names=decoder_names,
    ties=llama.LLAMA.ties,
    spare=spare,
)

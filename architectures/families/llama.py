"""Llama, and the families that differ from it by a setting: Mistral, Qwen2 and Qwen3."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from architectures.config import NOT_IN_GRAPH, HubConfig, ModelConfig, parse_activation, require
from architectures.errors import CheckpointError
from architectures.family import Architecture
from architectures.layers.specs import Attention, Layers
from architectures.weights.positions import Rope, parse_rope, rope_table
from architectures.weights.specs import Spec, linear, stacked, vocabulary

if TYPE_CHECKING:
    from architectures.layers.net import Net, Value


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(ModelConfig):
    norm = "rms"

    tied: bool
    rope: Rope = field(metadata=NOT_IN_GRAPH)
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    window: int = 0
    """How many keys a query sees, its own included; 0 for all."""
    full_layers: tuple[int, ...] = ()
    """Layers to which the window does not apply."""


def parse(hub: HubConfig) -> LlamaConfig:
    require(hub, rope_interleaved=False, is_causal=True)
    family = hub["model_type"]
    head_dim = hub.get("head_dim") or hub["hidden_size"] // hub["num_attention_heads"]
    if head_dim % 2:
        raise CheckpointError(f"head_dim {head_dim} is odd, but RoPE turns pairs")
    window = 0 if family == "llama" else hub.get("sliding_window") or 0
    layer_types = hub.get("layer_types") if window and family != "mistral" else None
    attention_bias = family in ("llama", "qwen3") and bool(hub.get("attention_bias"))
    rope = parse_rope(hub)
    # Qwen's makers add YaRN to a config and leave its max_position_embeddings as it was.
    stretched = int(rope.factor * rope.original_positions) if rope.scaling == "yarn" else 0
    return LlamaConfig(
        vocab_size=hub["vocab_size"],
        hidden_size=hub["hidden_size"],
        intermediate_size=hub["intermediate_size"],
        layers=hub["num_hidden_layers"],
        heads=hub["num_attention_heads"],
        kv_heads=hub["num_key_value_heads"],
        head_dim=head_dim,
        norm_eps=hub["rms_norm_eps"],
        activation=parse_activation(hub["hidden_act"]),
        max_positions=max(hub["max_position_embeddings"], stretched),
        tied=bool(hub["tie_word_embeddings"]),
        rope=rope,
        qkv_bias=family == "qwen2" or attention_bias,
        out_bias=attention_bias,
        mlp_bias=family == "llama" and bool(hub.get("mlp_bias")),
        head_norms=family == "qwen3",
        window=window,
        full_layers=tuple(i for i, kind in enumerate(layer_types or ()) if kind == "full_attention"),
    )


def weights(c: LlamaConfig) -> dict[str, Spec]:
    hidden, inner = c.hidden_size, c.intermediate_size
    queries, keys = c.heads * c.head_dim, c.kv_heads * c.head_dim
    specs: dict[str, Spec] = {
        "embeddings": vocabulary("model.embed_tokens.weight", c),
        "rope": rope_table(c.rope, c.head_dim),
    }
    for i in range(c.layers):
        layer = f"model.layers.{i}"
        attn, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        qkv = {f"{attn}.q_proj": queries, f"{attn}.k_proj": keys, f"{attn}.v_proj": keys}
        up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        specs[f"{i}.attention_norm"] = stacked(hidden, f"{layer}.input_layernorm.weight")
        specs[f"{i}.mlp_norm"] = stacked(hidden, f"{layer}.post_attention_layernorm.weight")
        if c.head_norms:
            specs[f"{i}.head_norms"] = stacked(c.head_dim, f"{attn}.q_norm.weight", f"{attn}.k_norm.weight")
        specs |= linear(f"{i}.qkv", qkv, hidden, bias=c.qkv_bias)
        specs |= linear(f"{i}.out", {f"{attn}.o_proj": hidden}, queries, bias=c.out_bias)
        specs |= linear(f"{i}.up", up, hidden, bias=c.mlp_bias, gated=True)
        specs |= linear(f"{i}.down", {f"{mlp}.down_proj": hidden}, inner, bias=c.mlp_bias)
    specs["norm"] = stacked(hidden, "model.norm.weight")
    if not c.tied:
        specs["head"] = vocabulary("lm_head.weight", c)
    return specs


def layers(c: LlamaConfig) -> Layers:
    return {
        f"{i}.attention": Attention.of(
            c,
            rope="rope",
            head_norms=f"{i}.head_norms" if c.head_norms else None,
            window=0 if i in c.full_layers else c.window,
        )
        for i in range(c.layers)
    }


def decode(net: Net, c: LlamaConfig) -> Value:
    x = net.embed("embeddings", net.tokens)  # [tokens, hidden]
    for i in range(c.layers):
        qkv = net.linear(x, f"{i}.qkv", norm=f"{i}.attention_norm")  # [tokens, (heads + 2 kv_heads) head_dim]
        mixed = net.attention(qkv, f"{i}.attention")  # [tokens, heads * head_dim]
        x = net.linear(mixed, f"{i}.out", residual=x)
        inner = net.linear(x, f"{i}.up", norm=f"{i}.mlp_norm", activation=c.activation)  # silu(gate) * up
        x = net.linear(inner, f"{i}.down", residual=x)
    return net.norm(x, "norm")


LLAMA = Architecture(
    config_type=LlamaConfig,
    parse=parse,
    weights=weights,
    layers=layers,
    decode=decode,
    ties=("model.embed_tokens.weight", "lm_head.weight"),
)

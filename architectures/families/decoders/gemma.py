"""Gemma 2 and 3: a norm on each side of every block, and layers with a window between layers without.

EmbeddingGemma is a Gemma 3 that looks both ways.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from architectures.config import NOT_IN_GRAPH, HubConfig, full_layers, parse_activation, parse_sizes, require
from architectures.families.decoders import blocks, llama
from architectures.family import Architecture, decoder_names
from architectures.layers.net import Net, Value
from architectures.layers.specs import Attention, Layers
from architectures.weights.positions import Rope, parse_rope, rope_table
from architectures.weights.specs import Spec, stacked

_NORMS = {
    "attention_norm": "input_layernorm",
    "out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "down_norm": "post_feedforward_layernorm",
}


@dataclass(frozen=True, kw_only=True)
class GemmaConfig(llama.LlamaConfig):
    local_rope: Rope = field(metadata=NOT_IN_GRAPH)
    """For the layers with a window."""
    attention_scale: float = 1.0
    attention_cap: float = 0.0
    causal: bool = True


def shared_fields(hub: HubConfig) -> dict[str, Any]:
    """What all generations spell alike."""
    by_layer = hub["model_type"] != "gemma2"
    return {
        **parse_sizes(hub),
        "norm_eps": hub["rms_norm_eps"],
        "activation": parse_activation(hub["hidden_activation"]),
        "logit_cap": float(hub["final_logit_softcapping"] or 0),
        "tied": bool(hub["tie_word_embeddings"]),
        "rope": parse_rope(hub, "full_attention" if by_layer else None),
        "local_rope": parse_rope(hub, "sliding_attention" if by_layer else None),
        "qkv_bias": bool(hub.get("attention_bias")),
        "out_bias": bool(hub.get("attention_bias")),
        "head_norms": by_layer,
        "window": hub["sliding_window"] or 0,
        "full_layers": full_layers(hub),
    }


def parse(hub: HubConfig) -> GemmaConfig:
    require(hub, is_causal=True, use_bidirectional_attention=False)
    # Gemma 3's config has this setting too, but its model does not use it.
    cap = hub["attn_logit_softcapping"] if hub["model_type"] == "gemma2" else None
    scale = hub["query_pre_attn_scalar"] ** -0.5
    return GemmaConfig(**shared_fields(hub), attention_scale=scale, attention_cap=float(cap or 0))


def parse_encoder(hub: HubConfig) -> GemmaConfig:
    """Its window reaches half as far to each side."""
    config = parse({**hub, "is_causal": None, "use_bidirectional_attention": None})
    return replace(config, causal=False, tied=True, window=config.window // 2 + 1)


def sandwich_norms(c: GemmaConfig, *, offset: float) -> dict[str, Spec]:
    specs: dict[str, Spec] = {"norm": stacked(c.hidden_size, "model.norm.weight", offset=offset)}
    for i in range(c.layers):
        for name, module in _NORMS.items():
            specs[f"{i}.{name}"] = stacked(c.hidden_size, f"model.layers.{i}.{module}.weight", offset=offset)
    return specs


def weights(c: GemmaConfig) -> dict[str, Spec]:
    """A checkpoint holds each gain less one."""
    specs = llama.weights(c) | sandwich_norms(c, offset=1)
    specs["local_rope"] = rope_table(c.local_rope, c.head_dim)
    for i in range(c.layers if c.head_norms else 0):
        attn = f"model.layers.{i}.self_attn"
        specs[f"{i}.head_norms"] = stacked(c.head_dim, f"{attn}.q_norm.weight", f"{attn}.k_norm.weight", offset=1)
    return specs


def attention(c: GemmaConfig, i: int) -> Attention:
    is_full = i in c.full_layers
    return Attention.of(
        c,
        sees="past" if c.causal else "all",
        scale=c.attention_scale,
        cap=c.attention_cap,
        window=0 if is_full else c.window,
        rope="rope" if is_full else "local_rope",
        head_norms=f"{i}.head_norms" if c.head_norms else None,
    )


def layers(c: GemmaConfig) -> Layers:
    return {f"{i}.attention": attention(c, i) for i in range(c.layers)}


def block(net: Net, c: GemmaConfig, x: Value, i: int, *, factor: str | None = None) -> Value:
    mixed = net.attention(net.linear(x, f"{i}.qkv", norm=f"{i}.attention_norm"), f"{i}.attention")
    x = net.norm(net.linear(mixed, f"{i}.out"), f"{i}.out_norm", residual=x)
    inner = net.linear(x, f"{i}.up", norm=f"{i}.mlp_norm", activation=c.activation)
    added = net.linear(inner, f"{i}.down")
    if c.experts:  # Some Gemma 4 models have them beside the MLP.
        routed = blocks.experts(net, c, x, i, router_norm=f"{i}.router_norm", norm=f"{i}.experts_norm", residual=None)
        added = net.norm(routed, f"{i}.routed_norm", residual=net.norm(added, f"{i}.dense_norm"))
    return net.norm(added, f"{i}.down_norm", residual=x, factor=factor)


def forward(net: Net, c: GemmaConfig) -> Value:
    x = net.embed_inputs(scale=c.hidden_size**0.5)
    for i in range(c.layers):
        x = block(net, c, x, i)
    return net.norm(x, "norm")


GEMMA = Architecture(
    config_type=GemmaConfig,
    parse=parse,
    weights=weights,
    layers=layers,
    decode=forward,
    names=decoder_names,
    ties=llama.LLAMA.ties,
)
GEMMA_ENCODER = replace(GEMMA, parse=parse_encoder, encode=forward, decode=None, ties=())

"""Nomic's BERT: RoPE in place of a table of positions, gated MLPs, and no biases in its matrices."""

from collections.abc import Collection
from dataclasses import dataclass, field

from architectures.config import NOT_IN_GRAPH, HubConfig, parse_activation, parse_labels, parse_sizes, require
from architectures.families.encoders import bert
from architectures.family import Architecture
from architectures.layers.net import Net, Value
from architectures.layers.specs import Attention, Layers
from architectures.weights.positions import Rope, parse_rope, rope_table
from architectures.weights.specs import Spec, layer_norm, linear, table, vocabulary

_OWN_SPELLINGS = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "layer_norm_epsilon": "layer_norm_eps",
}


@dataclass(frozen=True, kw_only=True)
class NomicConfig(bert.BertConfig):
    rope: Rope = field(metadata=NOT_IN_GRAPH)


def parse(hub: HubConfig) -> NomicConfig:
    # Nomic's own code has these settings. transformers runs only these values of them.
    require(hub, causal=False, prenorm=False, parallel_block=False, use_rms_norm=False, activation_function="swiglu")
    require(hub, qkv_proj_bias=False, mlp_fc1_bias=False, mlp_fc2_bias=False, moe_every_n_layers=0)
    require(hub, rotary_emb_fraction=1.0, rotary_emb_interleaved=False, is_causal=False)
    hub = {**hub, **{usual: hub[own] for own, usual in _OWN_SPELLINGS.items() if hub.get(own)}}
    if hub.get("n_embd"):  # transformers has worked these two out from its defaults.
        rope = {**hub["rope_parameters"], "rope_theta": hub["rotary_emb_base"]}
        hub = {**hub, "head_dim": None, "rope_parameters": rope}
    labels = parse_labels(hub)
    return NomicConfig(
        **parse_sizes(hub),
        **labels,
        norm_eps=hub["layer_norm_eps"],
        activation=parse_activation(hub["hidden_act"]),
        segment_types=hub["type_vocab_size"],
        scorer="tanh" if labels else None,
        rope=parse_rope(hub),
    )


def names(stored: Collection[str]) -> dict[str, str]:
    return {name.removeprefix("nomic_bert.").removeprefix("bert."): name for name in stored}


def weights(c: NomicConfig) -> dict[str, Spec]:
    hidden, inner, queries = c.hidden_size, c.intermediate_size, c.heads * c.head_dim
    specs: dict[str, Spec] = {
        "embeddings": vocabulary("embeddings.word_embeddings.weight", c),
        "segments": table("embeddings.token_type_embeddings.weight", c.segment_types, hidden),
        "norm": layer_norm("emb_ln", hidden),
        "rope": rope_table(c.rope, c.head_dim),
    }
    for i in range(c.layers):
        layer = f"encoder.layers.{i}"
        specs |= linear(f"{i}.qkv", {f"{layer}.attn.Wqkv": 3 * queries}, hidden)
        specs |= linear(f"{i}.out", {f"{layer}.attn.out_proj": hidden}, queries)
        specs[f"{i}.attention_norm"] = layer_norm(f"{layer}.norm1", hidden)
        specs |= linear(f"{i}.up", {f"{layer}.mlp.fc12": inner, f"{layer}.mlp.fc11": inner}, hidden, gated=True)
        specs |= linear(f"{i}.down", {f"{layer}.mlp.fc2": hidden}, inner)
        specs[f"{i}.mlp_norm"] = layer_norm(f"{layer}.norm2", hidden)
    return specs | bert.head_weights(c)


def layers(c: NomicConfig) -> Layers:
    return {f"{i}.attention": Attention.of(c, sees="all", rope="rope") for i in range(c.layers)}


def encode(net: Net, c: NomicConfig) -> Value:
    x = net.embed("segments", net.segments, onto=net.embed_inputs())
    return bert.blocks(net, c, net.norm(x, "norm"))


NOMIC_BERT = Architecture(
    config_type=NomicConfig, parse=parse, weights=weights, layers=layers, encode=encode, names=names
)

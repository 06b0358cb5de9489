"""GPT-NeoX and Pythia: RoPE on a part of each head, and attention beside the MLP rather than before it."""

from collections.abc import Collection
from dataclasses import dataclass, field

from architectures.config import NOT_IN_GRAPH, HubConfig, ModelConfig, parse_activation, parse_sizes, require
from architectures.family import Architecture
from architectures.layers.net import Net, Value
from architectures.layers.specs import Attention, Layers
from architectures.weights.positions import Rope, parse_rope, rope_table
from architectures.weights.specs import Spec, layer_norm, linear, vocabulary


@dataclass(frozen=True, kw_only=True)
class NeoXConfig(ModelConfig):
    norm = "layer"

    tied: bool
    rope: Rope = field(metadata=NOT_IN_GRAPH)
    parallel: bool
    attention_bias: bool


def parse(hub: HubConfig) -> NeoXConfig:
    require(hub, is_causal=True)
    return NeoXConfig(
        **parse_sizes(hub),
        norm_eps=hub["layer_norm_eps"],
        activation=parse_activation(hub["hidden_act"]),
        tied=bool(hub["tie_word_embeddings"]),
        rope=parse_rope(hub, partial=True),
        parallel=bool(hub["use_parallel_residual"]),
        attention_bias=bool(hub["attention_bias"]),
    )


def names(stored: Collection[str]) -> dict[str, str]:
    return {name.removeprefix("gpt_neox.").replace("embed_out.", "lm_head."): name for name in stored}


def weights(c: NeoXConfig) -> dict[str, Spec]:
    hidden, inner = c.hidden_size, c.intermediate_size
    specs: dict[str, Spec] = {"embeddings": vocabulary("embed_in.weight", c), "rope": rope_table(c.rope, c.head_dim)}
    for i in range(c.layers):
        layer = f"layers.{i}"
        qkv = {f"{layer}.attention.query_key_value": 3 * hidden}
        specs[f"{i}.attention_norm"] = layer_norm(f"{layer}.input_layernorm", hidden)
        specs[f"{i}.mlp_norm"] = layer_norm(f"{layer}.post_attention_layernorm", hidden)
        specs |= linear(f"{i}.qkv", qkv, hidden, bias=c.attention_bias, interleaved_heads=c.heads)
        specs |= linear(f"{i}.out", {f"{layer}.attention.dense": hidden}, hidden, bias=c.attention_bias)
        specs |= linear(f"{i}.up", {f"{layer}.mlp.dense_h_to_4h": inner}, hidden, bias=True)
        specs |= linear(f"{i}.down", {f"{layer}.mlp.dense_4h_to_h": hidden}, inner, bias=True)
    specs["norm"] = layer_norm("final_layer_norm", hidden)
    if not c.tied:
        specs["head"] = vocabulary("lm_head.weight", c)
    return specs


def layers(c: NeoXConfig) -> Layers:
    return {f"{i}.attention": Attention.of(c, rope="rope") for i in range(c.layers)}


def decode(net: Net, c: NeoXConfig) -> Value:
    x = net.embed_inputs()
    for i in range(c.layers):
        mixed = net.attention(net.linear(x, f"{i}.qkv", norm=f"{i}.attention_norm"), f"{i}.attention")
        attended = net.linear(mixed, f"{i}.out", residual=x)
        inner = net.linear(x if c.parallel else attended, f"{i}.up", norm=f"{i}.mlp_norm", activation=c.activation)
        x = net.linear(inner, f"{i}.down", residual=attended)
    return net.norm(x, "norm")


GPT_NEOX = Architecture(
    config_type=NeoXConfig,
    parse=parse,
    weights=weights,
    layers=layers,
    decode=decode,
    names=names,
    ties=("embed_in.weight", "lm_head.weight"),
)

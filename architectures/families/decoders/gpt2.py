"""GPT-2."""

from collections.abc import Collection
from dataclasses import dataclass

from architectures.config import HubConfig, ModelConfig, parse_activation, require
from architectures.family import Architecture
from architectures.layers.net import Net, Value
from architectures.layers.specs import Attention, Layers
from architectures.weights.specs import Spec, layer_norm, linear, table, vocabulary


@dataclass(frozen=True, kw_only=True)
class GPT2Config(ModelConfig):
    norm = "layer"

    tied: bool


def parse(hub: HubConfig) -> GPT2Config:
    require(hub, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    require(hub, is_causal=True)
    return GPT2Config(
        vocab_size=hub["vocab_size"],
        hidden_size=hub["n_embd"],
        intermediate_size=hub["n_inner"] or 4 * hub["n_embd"],
        layers=hub["n_layer"],
        heads=hub["n_head"],
        kv_heads=hub["n_head"],
        head_dim=hub["n_embd"] // hub["n_head"],
        norm_eps=hub["layer_norm_epsilon"],
        activation=parse_activation(hub["activation_function"]),
        max_positions=hub["n_positions"],
        tied=bool(hub["tie_word_embeddings"]),
    )


def names(stored: Collection[str]) -> dict[str, str]:
    return {name.removeprefix("transformer."): name for name in stored}


def weights(c: GPT2Config) -> dict[str, Spec]:
    hidden, inner = c.hidden_size, c.intermediate_size
    specs: dict[str, Spec] = {
        "embeddings": vocabulary("wte.weight", c),
        "positions": table("wpe.weight", c.max_positions, hidden),
    }
    for i in range(c.layers):
        specs[f"{i}.attention_norm"] = layer_norm(f"h.{i}.ln_1", hidden)
        specs[f"{i}.mlp_norm"] = layer_norm(f"h.{i}.ln_2", hidden)
        for name, module, outputs, inputs in (
            ("qkv", "attn.c_attn", 3 * hidden, hidden),
            ("out", "attn.c_proj", hidden, hidden),
            ("up", "mlp.c_fc", inner, hidden),
            ("down", "mlp.c_proj", hidden, inner),
        ):
            specs |= linear(f"{i}.{name}", {f"h.{i}.{module}": outputs}, inputs, bias=True, transposed=True)
    specs["norm"] = layer_norm("ln_f", hidden)
    if not c.tied:
        specs["head"] = vocabulary("lm_head.weight", c)
    return specs


def layers(c: GPT2Config) -> Layers:
    return {f"{i}.attention": Attention.of(c) for i in range(c.layers)}


def decode(net: Net, c: GPT2Config) -> Value:
    x = net.embed("positions", net.positions, onto=net.embed_inputs())
    for i in range(c.layers):
        qkv = net.linear(x, f"{i}.qkv", norm=f"{i}.attention_norm")
        mixed = net.attention(qkv, f"{i}.attention")
        x = net.linear(mixed, f"{i}.out", residual=x)
        inner = net.linear(x, f"{i}.up", norm=f"{i}.mlp_norm", activation=c.activation)
        x = net.linear(inner, f"{i}.down", residual=x)
    return net.norm(x, "norm")


GPT2 = Architecture(
    config_type=GPT2Config,
    parse=parse,
    weights=weights,
    layers=layers,
    decode=decode,
    names=names,
    ties=("wte.weight", "lm_head.weight"),
)

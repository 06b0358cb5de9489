"""ModernBERT: an encoder with RoPE and gated MLPs, most of whose layers see only a window to either side."""

from collections.abc import Collection
from dataclasses import dataclass, field

from architectures.config import (
    NOT_IN_GRAPH,
    HubConfig,
    ModelConfig,
    ScoreHead,
    full_layers,
    parse_activation,
    parse_labels,
    parse_sizes,
    require,
)
from architectures.family import Architecture
from architectures.layers.net import Net, Value
from architectures.layers.specs import Attention, Layers
from architectures.weights.positions import Rope, parse_rope, rope_table
from architectures.weights.specs import HOST_PREFIX, Spec, host_linear, layer_norm, linear, vocabulary


@dataclass(frozen=True, kw_only=True)
class ModernBertConfig(ModelConfig):
    norm = "layer"

    rope: Rope = field(metadata=NOT_IN_GRAPH)
    local_rope: Rope = field(metadata=NOT_IN_GRAPH)
    window: int
    full_layers: tuple[int, ...]
    attention_bias: bool
    mlp_bias: bool
    norm_bias: bool = field(metadata=NOT_IN_GRAPH)
    head: ScoreHead = field(metadata=NOT_IN_GRAPH)
    head_bias: bool = field(metadata=NOT_IN_GRAPH)

    @property
    def skips_rows(self) -> bool:
        return True

    @property
    def score_head(self) -> ScoreHead | None:
        return self.head if self.labels else None


def parse(hub: HubConfig) -> ModernBertConfig:
    require(hub, is_causal=False)
    head_activation = parse_activation(hub["classifier_activation"])
    return ModernBertConfig(
        **parse_sizes(hub),
        **parse_labels(hub),
        norm_eps=hub["norm_eps"],
        activation=parse_activation(hub["hidden_activation"]),
        rope=parse_rope(hub, "full_attention"),
        local_rope=parse_rope(hub, "sliding_attention"),
        window=hub["local_attention"] // 2 + 1,
        full_layers=full_layers(hub),
        attention_bias=bool(hub["attention_bias"]),
        mlp_bias=bool(hub["mlp_bias"]),
        norm_bias=bool(hub["norm_bias"]),
        head=ScoreHead(pooling=hub["classifier_pooling"], activation=head_activation, normalizes=True),
        head_bias=bool(hub["classifier_bias"]),
    )


def names(stored: Collection[str]) -> dict[str, str]:
    return {name.removeprefix("model."): name for name in stored}


def weights(c: ModernBertConfig) -> dict[str, Spec]:
    hidden, inner = c.hidden_size, c.intermediate_size
    specs: dict[str, Spec] = {
        "embeddings": vocabulary("embeddings.tok_embeddings.weight", c),
        "embedding_norm": layer_norm("embeddings.norm", hidden, bias=c.norm_bias),
        "rope": rope_table(c.rope, c.head_dim),
        "local_rope": rope_table(c.local_rope, c.head_dim),
    }
    for i in range(c.layers):
        layer = f"layers.{i}"
        if i:
            specs[f"{i}.attention_norm"] = layer_norm(f"{layer}.attn_norm", hidden, bias=c.norm_bias)
        specs[f"{i}.mlp_norm"] = layer_norm(f"{layer}.mlp_norm", hidden, bias=c.norm_bias)
        specs |= linear(f"{i}.qkv", {f"{layer}.attn.Wqkv": 3 * hidden}, hidden, bias=c.attention_bias)
        specs |= linear(f"{i}.out", {f"{layer}.attn.Wo": hidden}, hidden, bias=c.attention_bias)
        specs |= linear(f"{i}.up", {f"{layer}.mlp.Wi": 2 * inner}, hidden, bias=c.mlp_bias, gated=True)
        specs |= linear(f"{i}.down", {f"{layer}.mlp.Wo": hidden}, inner, bias=c.mlp_bias)
    specs["norm"] = layer_norm("final_norm", hidden, bias=c.norm_bias)
    if c.labels:
        specs |= host_linear("pooler.dense", hidden, hidden, bias=c.head_bias, module="head.dense")
        specs[f"{HOST_PREFIX}pooler.norm"] = layer_norm("head.norm", hidden, bias=c.norm_bias)
        specs |= host_linear("classifier", len(c.labels), hidden)
    return specs


def layers(c: ModernBertConfig) -> Layers:
    full = Attention.of(c, sees="all", rope="rope")
    local = Attention.of(c, sees="all", rope="local_rope", window=c.window)
    return {f"{i}.attention": full if i in c.full_layers else local for i in range(c.layers)}


def encode(net: Net, c: ModernBertConfig) -> Value:
    x = net.norm(net.embed_inputs(), "embedding_norm")
    for i in range(c.layers):
        qkv = net.linear(x, f"{i}.qkv", norm=f"{i}.attention_norm" if i else None)
        mixed = net.attention(qkv, f"{i}.attention")
        if i == c.layers - 1:
            x, mixed = net.keep_needed_rows(x, mixed)
        x = net.linear(mixed, f"{i}.out", residual=x)
        inner = net.linear(x, f"{i}.up", norm=f"{i}.mlp_norm", activation=c.activation)
        x = net.linear(inner, f"{i}.down", residual=x)
    return net.norm(x, "norm")


MODERNBERT = Architecture(
    config_type=ModernBertConfig, parse=parse, weights=weights, layers=layers, encode=encode, names=names
)

"""Llama, and the families that differ from it by a setting: Mistral, Qwen2, Qwen3 and SmolLM3."""

from dataclasses import dataclass, field
from typing import Any

from architectures.config import (
    NOT_IN_GRAPH,
    HubConfig,
    ModelConfig,
    ScoreHead,
    check_positive,
    full_layers,
    parse_activation,
    parse_labels,
    parse_sizes,
    require,
)
from architectures.errors import CheckpointError
from architectures.family import Architecture, decoder_names
from architectures.layers.net import Net, Value
from architectures.layers.specs import Attention, Layers
from architectures.weights.positions import Rope, parse_rope, rope_table
from architectures.weights.specs import Spec, host_linear, linear, stacked, vocabulary

_WITH_WINDOWS = ("mistral", "qwen2", "qwen3", "smollm3", "gpt_oss")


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
    layers_without_rope: tuple[int, ...] = ()
    padding_id: int | None = field(default=None, metadata=NOT_IN_GRAPH)
    """A classifier scores the last token that is not this one."""
    # The rest are for the families that build on this one.
    experts: int = 0
    chosen_experts: int = 0
    expert_size: int = 0
    normalizes_experts: bool = True
    """Whether the weights of a token's experts add up to 1."""
    recurrent_layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.experts:
            check_positive(self, "chosen_experts", "expert_size")
            if self.chosen_experts > self.experts:
                raise CheckpointError(f"a token cannot have {self.chosen_experts} of {self.experts} experts")

    @property
    def features(self) -> tuple[str, ...]:
        used = {"recurrent layers": self.recurrent_layers, "a mixture of experts": self.experts}
        return tuple(name for name in used if used[name])

    @property
    def score_head(self) -> ScoreHead | None:
        return ScoreHead(pooling="last", skipped_id=self.padding_id) if self.labels else None


def parse(hub: HubConfig) -> LlamaConfig:
    require(hub, rope_interleaved=False, is_causal=True)
    family, sizes = hub["model_type"], parse_sizes(hub)
    if sizes["head_dim"] % 2:
        raise CheckpointError(f"head_dim {sizes['head_dim']} is odd, but RoPE turns pairs")
    window = 0
    if family in _WITH_WINDOWS:
        window = hub.get("sliding_window") or 0
    attention_bias = family not in ("mistral", "qwen2") and bool(hub.get("attention_bias"))
    rope = parse_rope(hub)
    sizes["max_positions"] = rope.reach(sizes["max_positions"])
    labels = parse_labels(hub)
    # SmolLM3's `no_rope_layers` is true for the layers that do have RoPE.
    rotates = hub["no_rope_layers"] if family == "smollm3" else ()
    return LlamaConfig(
        **sizes,
        **labels,
        norm_eps=hub["rms_norm_eps"],
        activation=parse_activation(hub["hidden_act"]),
        tied=bool(hub["tie_word_embeddings"]),
        rope=rope,
        qkv_bias=family == "qwen2" or attention_bias,
        out_bias=attention_bias,
        mlp_bias=family in ("llama", "smollm3", "granite") and bool(hub.get("mlp_bias")),
        head_norms=family == "qwen3",
        window=window,
        full_layers=full_layers(hub) if window and family != "mistral" else (),
        layers_without_rope=tuple(i for i, rotate in enumerate(rotates) if not rotate),
        padding_id=hub.get("pad_token_id") if labels else None,
    )


def weights(c: LlamaConfig) -> dict[str, Spec]:
    specs = outer_weights(c)
    for i in range(c.layers):
        specs |= attention_weights(c, i) | mlp_weights(c, i)
    return specs


def outer_weights(c: LlamaConfig) -> dict[str, Spec]:
    """Those around the layers, and the norms that start each layer's two blocks."""
    hidden = c.hidden_size
    specs: dict[str, Spec] = {
        "embeddings": vocabulary("model.embed_tokens.weight", c),
        "rope": rope_table(c.rope, c.head_dim),
        "norm": stacked(hidden, "model.norm.weight"),
    }
    for i in range(c.layers):
        specs[f"{i}.attention_norm"] = stacked(hidden, f"model.layers.{i}.input_layernorm.weight")
        specs[f"{i}.mlp_norm"] = stacked(hidden, f"model.layers.{i}.post_attention_layernorm.weight")
    if not c.tied:
        specs["head"] = vocabulary("lm_head.weight", c)
    if c.labels:
        specs |= host_linear("classifier", len(c.labels), hidden, bias=False, module="score")
    return specs


def attention_weights(c: LlamaConfig, i: int, *, gated: bool = False) -> dict[str, Spec]:
    attn = f"model.layers.{i}.self_attn"
    queries, keys = c.heads * c.head_dim, c.kv_heads * c.head_dim
    qkv = {f"{attn}.q_proj": 2 * queries if gated else queries, f"{attn}.k_proj": keys, f"{attn}.v_proj": keys}
    specs = linear(f"{i}.qkv", qkv, c.hidden_size, bias=c.qkv_bias)
    specs |= linear(f"{i}.out", {f"{attn}.o_proj": c.hidden_size}, queries, bias=c.out_bias)
    if c.head_norms:
        specs[f"{i}.head_norms"] = stacked(c.head_dim, f"{attn}.q_norm.weight", f"{attn}.k_norm.weight")
    return specs


def mlp_weights(c: LlamaConfig, i: int, module: str = "mlp") -> dict[str, Spec]:
    hidden, inner, mlp = c.hidden_size, c.intermediate_size, f"model.layers.{i}.{module}"
    up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
    specs = linear(f"{i}.up", up, hidden, bias=c.mlp_bias, gated=True)
    return specs | linear(f"{i}.down", {f"{mlp}.down_proj": hidden}, inner, bias=c.mlp_bias)


def layers(c: LlamaConfig) -> Layers:
    return {
        f"{i}.attention": Attention.of(
            c,
            rope=None if i in c.layers_without_rope else "rope",
            head_norms=f"{i}.head_norms" if c.head_norms else None,
            window=0 if i in c.full_layers else c.window,
        )
        for i in range(c.layers)
    }


def decode(net: Net, c: LlamaConfig) -> Value:
    x = net.embed_inputs()  # [tokens, hidden]
    for i in range(c.layers):
        qkv = net.linear(x, f"{i}.qkv", norm=f"{i}.attention_norm")  # [tokens, (heads + 2 kv_heads) head_dim]
        mixed = net.attention(qkv, f"{i}.attention")  # [tokens, heads * head_dim]
        x = net.linear(mixed, f"{i}.out", residual=x)
        inner = net.linear(x, f"{i}.up", norm=f"{i}.mlp_norm", activation=c.activation)  # silu(gate) * up
        x = net.linear(inner, f"{i}.down", residual=x)
    return net.norm(x, "norm")


LLAMA: Architecture[Any] = Architecture(
    config_type=LlamaConfig,
    parse=parse,
    weights=weights,
    layers=layers,
    decode=decode,
    names=decoder_names,
    ties=("model.embed_tokens.weight", "lm_head.weight"),
)

"""Phi-3 and Phi-4: Llama with joined matrices, and RoPE that may be partial or long."""

from dataclasses import dataclass, field, replace

from architectures.config import NOT_IN_GRAPH, HubConfig, parse_activation, parse_sizes, require
from architectures.families.decoders import llama
from architectures.weights.positions import LONG_ROPE, Rope, parse_long_rope, parse_rope, rope_table
from architectures.weights.specs import Spec, linear


@dataclass(frozen=True, kw_only=True)
class Phi3Config(llama.LlamaConfig):
    long_rope: Rope | None = field(default=None, metadata=NOT_IN_GRAPH)

    @property
    def short_positions(self) -> int:
        return self.rope.original_positions if self.long_rope else 0


def parse(hub: HubConfig) -> Phi3Config:
    require(hub, is_causal=True)
    is_long = hub["rope_parameters"]["rope_type"] == "longrope"
    rope, long_rope = parse_long_rope(hub) if is_long else (parse_rope(hub, partial=True), None)
    window = hub.get("sliding_window") or 0
    return Phi3Config(
        **parse_sizes(hub),
        norm_eps=hub["rms_norm_eps"],
        activation=parse_activation(hub["hidden_act"]),
        tied=bool(hub["tie_word_embeddings"]),
        rope=rope,
        long_rope=long_rope,
        window=window if window < hub["max_position_embeddings"] else 0,
    )


def weights(c: Phi3Config) -> dict[str, Spec]:
    specs = llama.weights(c)
    projected = (c.heads + 2 * c.kv_heads) * c.head_dim
    for i in range(c.layers):
        layer = f"model.layers.{i}"
        specs |= linear(f"{i}.qkv", {f"{layer}.self_attn.qkv_proj": projected}, c.hidden_size)
        specs |= linear(f"{i}.up", {f"{layer}.mlp.gate_up_proj": 2 * c.intermediate_size}, c.hidden_size, gated=True)
    if c.long_rope:
        specs[LONG_ROPE] = rope_table(c.long_rope, c.head_dim)
    return specs


PHI3 = replace(llama.LLAMA, config_type=Phi3Config, parse=parse, weights=weights)

"""Qwen3.5: three layers in four are gated delta nets, and attention is gated. Its MLP may be a mixture of experts."""

from dataclasses import dataclass, replace
from typing import Any

from architectures.config import HubConfig, parse_sizes, recurrent_layers, require
from architectures.families.decoders import blocks, llama
from architectures.layers.net import Net, Value
from architectures.layers.specs import Attention, Layers, Recurrent
from architectures.weights.positions import parse_rope
from architectures.weights.specs import Array, Spec, convolution, linear, stacked


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(llama.LlamaConfig):
    """With experts, `intermediate_size` is that of the shared one."""

    taps: int
    value_heads: int
    value_dim: int
    key_heads: int
    key_dim: int
    tiled_heads: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.delta_net.check()

    @property
    def delta_net(self) -> Recurrent:
        return Recurrent(
            rule="delta",
            channels=2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim,
            taps=self.taps,
            heads=self.value_heads,
            head_dim=self.value_dim,
            key_heads=self.key_heads,
            key_dim=self.key_dim,
            tiled=self.tiled_heads,
        )


def parse(hub: HubConfig) -> Qwen35Config:
    """For text alone, the three axes of its RoPE have one position, which makes it the usual kind."""
    require(hub, is_causal=True, hidden_act="silu")
    mixture: dict[str, Any] = {}
    if hub["model_type"] == "qwen3_5_moe_text":
        hub = {**hub, "intermediate_size": hub["shared_expert_intermediate_size"]}
        mixture = blocks.parse_experts(hub["num_experts"], hub["num_experts_per_tok"], hub["moe_intermediate_size"])
    rope, sizes = parse_rope(hub, partial=True), parse_sizes(hub)
    sizes["max_positions"] = rope.reach(sizes["max_positions"])
    return Qwen35Config(
        **sizes,
        **mixture,
        norm_eps=hub["rms_norm_eps"],
        activation="silu",
        tied=bool(hub["tie_word_embeddings"]),
        rope=rope,
        qkv_bias=bool(hub.get("attention_bias")),
        out_bias=bool(hub.get("attention_bias")),
        head_norms=True,
        recurrent_layers=recurrent_layers(hub),
        taps=hub["linear_conv_kernel_dim"],
        value_heads=hub["linear_num_value_heads"],
        value_dim=hub["linear_value_head_dim"],
        key_heads=hub["linear_num_key_heads"],
        key_dim=hub["linear_key_head_dim"],
    )


def weights(c: Qwen35Config) -> dict[str, Spec]:
    specs = llama.outer_weights(c)
    for i in range(c.layers):
        specs |= _delta_net_weights(c, i) if i in c.recurrent_layers else llama.attention_weights(c, i, gated=True)
        specs |= llama.mlp_weights(c, i, "mlp.shared_expert" if c.experts else "mlp")
        if c.experts:
            gate = {f"model.layers.{i}.mlp.shared_expert_gate": 1}
            specs |= linear(f"{i}.shared_gate", gate, c.hidden_size, role="router")
            specs |= blocks.expert_weights(c, i, "mlp.experts", "mlp.gate")
    for name, spec in specs.items():  # A checkpoint holds each gain less one, but for the delta net's own.
        if isinstance(spec, Array) and name.endswith(("norm", "norms")) and ".recurrent." not in name:
            specs[name] = replace(spec, offset=1)
    return specs


def _delta_net_weights(c: Qwen35Config, i: int) -> dict[str, Spec]:
    layer, module = c.delta_net, f"model.layers.{i}.linear_attn"
    widths = {"qkv": layer.channels, "z": layer.outputs, "b": layer.heads, "a": layer.heads}
    return {
        **linear(f"{i}.in", {f"{module}.in_proj_{part}": width for part, width in widths.items()}, c.hidden_size),
        **convolution(f"{i}.recurrent.filters", f"{module}.conv1d", layer.channels, layer.taps, bias=False),
        f"{i}.recurrent.dynamics": stacked(layer.heads, f"{module}.A_log", f"{module}.dt_bias"),
        f"{i}.recurrent.norm": stacked(layer.head_dim, f"{module}.norm.weight"),
        **linear(f"{i}.out", {f"{module}.out_proj": c.hidden_size}, layer.outputs),
    }


def layers(c: Qwen35Config) -> Layers:
    return blocks.layers(
        c, c.delta_net, lambda i: Attention.of(c, rope="rope", head_norms=f"{i}.head_norms", gated=True)
    )


def decode(net: Net, c: Qwen35Config) -> Value:
    x = net.embed_inputs()
    for i in range(c.layers):
        x = block(net, c, x, i)
    return net.norm(x, "norm")


def block(net: Net, c: Qwen35Config, x: Value, i: int) -> Value:
    x = blocks.mixer(net, c, x, i)
    return _mixture(net, c, x, i) if c.experts else blocks.mlp(net, c, x, i)


def _mixture(net: Net, c: Qwen35Config, x: Value, i: int) -> Value:
    share = net.linear(x, f"{i}.shared_gate", norm=f"{i}.mlp_norm", activation="sigmoid")  # [tokens, 1]
    inner = net.linear(x, f"{i}.up", norm=f"{i}.mlp_norm", activation=c.activation)
    with_shared = net.linear(net.multiply(inner, share, 0), f"{i}.down", residual=x)
    return blocks.experts(net, c, x, i, residual=with_shared)


QWEN3_5 = replace(llama.LLAMA, config_type=Qwen35Config, parse=parse, weights=weights, layers=layers, decode=decode)

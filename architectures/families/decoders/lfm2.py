"""LFM2: most layers have a short, gated convolution in place of attention."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from architectures.config import HubConfig, check_positive, parse_sizes, recurrent_layers, require
from architectures.families.decoders import blocks, llama
from architectures.family import decoder_names
from architectures.layers.net import Net, Value
from architectures.layers.specs import Attention, Layers, Recurrent
from architectures.weights.positions import parse_rope
from architectures.weights.specs import Spec, convolution, linear

_AS_IN_LLAMA = {
    "embedding_norm": "norm",
    "operator_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "self_attn.out_proj": "self_attn.o_proj",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
}
_OWN_NAMES = re.compile("|".join(map(re.escape, _AS_IN_LLAMA)))


@dataclass(frozen=True, kw_only=True)
class Lfm2Config(llama.LlamaConfig):
    taps: int
    convolution_bias: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self, "taps")


def parse(hub: HubConfig) -> Lfm2Config:
    require(hub, is_causal=True)
    return Lfm2Config(
        **parse_sizes({**hub, "intermediate_size": _intermediate_size(hub)}),
        norm_eps=hub["norm_eps"],
        activation="silu",
        tied=bool(hub["tie_word_embeddings"]),
        rope=parse_rope(hub),
        head_norms=True,
        recurrent_layers=recurrent_layers(hub, "conv"),
        taps=hub["conv_L_cache"],
        convolution_bias=bool(hub["conv_bias"]),
    )


def _intermediate_size(hub: HubConfig) -> int:
    size: int = hub["intermediate_size"]
    if not hub["block_auto_adjust_ff_dim"]:
        return size
    size = 2 * size // 3
    if hub["block_ffn_dim_multiplier"] is None:
        return size
    multiple: int = hub["block_multiple_of"]
    return math.ceil(int(hub["block_ffn_dim_multiplier"] * size) / multiple) * multiple


def names(stored: Collection[str]) -> dict[str, str]:
    renamed = {_OWN_NAMES.sub(lambda own: _AS_IN_LLAMA[own[0]], name): name for name in stored}
    return {name: renamed[spelling] for name, spelling in decoder_names(renamed).items()}


def weights(c: Lfm2Config) -> dict[str, Spec]:
    hidden, bias = c.hidden_size, c.convolution_bias
    specs = llama.outer_weights(c)
    for i in range(c.layers):
        module = f"model.layers.{i}.conv"
        if i in c.recurrent_layers:
            specs |= linear(f"{i}.in", {f"{module}.in_proj": 3 * hidden}, hidden, bias=bias)
            specs |= convolution(f"{i}.recurrent.filters", f"{module}.conv", hidden, c.taps, bias=bias)
            specs |= linear(f"{i}.out", {f"{module}.out_proj": hidden}, hidden, bias=bias)
        else:
            specs |= llama.attention_weights(c, i)
        specs |= llama.mlp_weights(c, i)
    return specs


def layers(c: Lfm2Config) -> Layers:
    recurrent = Recurrent(rule="convolution", channels=c.hidden_size, taps=c.taps)
    return blocks.layers(c, recurrent, lambda i: Attention.of(c, rope="rope", head_norms=f"{i}.head_norms"))


def decode(net: Net, c: Lfm2Config) -> Value:
    x = net.embed_inputs()
    for i in range(c.layers):
        x = blocks.mixer(net, c, x, i)
        x = blocks.mlp(net, c, x, i)
    return net.norm(x, "norm")


LFM2 = replace(
    llama.LLAMA, config_type=Lfm2Config, parse=parse, weights=weights, layers=layers, decode=decode, names=names
)

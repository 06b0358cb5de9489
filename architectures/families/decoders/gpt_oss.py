"""gpt-oss: experts with biases and a clamped SwiGLU, attention sinks, and a window in every other layer."""

from dataclasses import dataclass, replace

from architectures.config import HubConfig, require
from architectures.families.decoders import blocks, llama
from architectures.layers.net import Net, Value
from architectures.layers.specs import Attention, Layers
from architectures.weights.specs import Spec, stacked


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(llama.LlamaConfig):
    activation_bound: float


def parse(hub: HubConfig) -> GptOssConfig:
    require(hub, swiglu_alpha=1.702)
    mixture = blocks.parse_experts(hub["num_local_experts"], hub["num_experts_per_tok"], hub["intermediate_size"])
    mixture["activation"] = "clamped_swiglu"
    return GptOssConfig(**vars(llama.parse(hub)) | mixture, activation_bound=float(hub["swiglu_limit"]))


def weights(c: GptOssConfig) -> dict[str, Spec]:
    specs = llama.outer_weights(c)
    for i in range(c.layers):
        specs |= llama.attention_weights(c, i) | blocks.expert_weights(c, i, "mlp.experts", "mlp.router", bias=True)
        specs[f"{i}.sinks"] = stacked(c.heads, f"model.layers.{i}.self_attn.sinks")
    return specs


def layers(c: GptOssConfig) -> Layers:
    return {
        f"{i}.attention": Attention.of(c, rope="rope", window=0 if i in c.full_layers else c.window, sinks=f"{i}.sinks")
        for i in range(c.layers)
    }


def decode(net: Net, c: GptOssConfig) -> Value:
    x = net.embed_inputs()
    for i in range(c.layers):
        x = blocks.mixer(net, c, x, i)
        x = blocks.experts(net, c, x, i, bound=c.activation_bound)
    return net.norm(x, "norm")


GPT_OSS = replace(
    llama.LLAMA,
    config_type=GptOssConfig,
    parse=parse,
    weights=weights,
    layers=layers,
    decode=decode,
    interleaves_experts=True,
)

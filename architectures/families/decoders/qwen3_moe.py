"""Qwen3 with a mixture of experts in place of the MLP, in all its layers or in most."""

from dataclasses import dataclass, replace

from architectures.config import HubConfig
from architectures.families.decoders import blocks, llama
from architectures.layers.net import Net, Value
from architectures.weights.specs import Spec


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(llama.LlamaConfig):
    dense_layers: tuple[int, ...] = ()


def parse(hub: HubConfig) -> Qwen3MoeConfig:
    dense = llama.parse({**hub, "model_type": "qwen3", "layer_types": None})
    mixture = blocks.parse_experts(hub["num_local_experts"], hub["num_experts_per_tok"], hub["moe_intermediate_size"])
    mixture["normalizes_experts"] = bool(hub["norm_topk_prob"])
    plain = (i for i in range(dense.layers) if (i + 1) % hub["decoder_sparse_step"] or i in hub["mlp_only_layers"])
    return Qwen3MoeConfig(**vars(dense) | mixture, dense_layers=tuple(plain))


def weights(c: Qwen3MoeConfig) -> dict[str, Spec]:
    specs = llama.outer_weights(c)
    for i in range(c.layers):
        specs |= llama.attention_weights(c, i)
        if i in c.dense_layers:
            specs |= llama.mlp_weights(c, i)
        else:
            specs |= blocks.expert_weights(c, i, "mlp.experts", "mlp.gate")
    return specs


def decode(net: Net, c: Qwen3MoeConfig) -> Value:
    x = net.embed_inputs()
    for i in range(c.layers):
        x = blocks.mixer(net, c, x, i)
        x = blocks.mlp(net, c, x, i) if i in c.dense_layers else blocks.experts(net, c, x, i)
    return net.norm(x, "norm")


QWEN3_MOE = replace(llama.LLAMA, config_type=Qwen3MoeConfig, parse=parse, weights=weights, decode=decode)

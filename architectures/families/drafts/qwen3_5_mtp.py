"""Qwen3.5's multi-token prediction (MTP): one more layer of attention and MLP, with the model's embeddings and head.

From a token and the hidden state that it was chosen from, it gives the state for the token after it.
"""

import re
from collections.abc import Collection
from dataclasses import replace

from architectures.families.decoders import qwen3_5
from architectures.families.decoders.qwen3_5 import Qwen35Config
from architectures.layers.net import Net, Value
from architectures.weights.specs import Spec, linear, stacked

_PREFIX = re.compile(r"^(model\.)?mtp\.")


def config_for(model: Qwen35Config) -> Qwen35Config:
    return replace(model, layers=1, recurrent_layers=(), tiled_heads=False, tied=True)


def names(stored: Collection[str]) -> dict[str, str]:
    """Its tensors are spelled as those of a model with one layer."""
    return {_PREFIX.sub("model.", name): name for name in stored if _PREFIX.match(name)}


def weights(c: Qwen35Config) -> dict[str, Spec]:
    hidden, specs = c.hidden_size, qwen3_5.weights(c)
    del specs["embeddings"]
    return specs | {
        "embedding_norm": stacked(hidden, "model.pre_fc_norm_embedding.weight", offset=1),
        "states_norm": stacked(hidden, "model.pre_fc_norm_hidden.weight", offset=1),
        **linear("projection", {"model.fc": hidden}, 2 * hidden),
    }


def decode(net: Net, c: Qwen35Config) -> Value:
    embedded = net.norm(net.embed("embeddings", net.tokens), "embedding_norm")
    x = net.linear(net.join(embedded, net.norm(net.states, "states_norm")), "projection")
    return net.norm(qwen3_5.block(net, c, x, 0), "norm")


QWEN3_5_MTP = replace(
    qwen3_5.QWEN3_5,
    weights=weights,
    decode=decode,
    names=names,
    ties=(),
    guesses_for=("qwen3_5_text", "qwen3_5_moe_text"),
)

"""BERT, and the encoders that share its blocks: RoBERTa, XLM-RoBERTa, DistilBERT and MPNet."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from architectures.config import (
    NOT_IN_GRAPH,
    HubConfig,
    ModelConfig,
    ScoreHead,
    parse_activation,
    parse_labels,
    require,
)
from architectures.family import Architecture
from architectures.layers.net import Net, Value
from architectures.layers.specs import Attention, Layers
from architectures.weights.positions import relative_bias
from architectures.weights.specs import Spec, host_linear, layer_norm, linear, table, vocabulary

# The other families' tensor names, as BERT spells them.
_RESPELLINGS = (
    (r"^(bert|roberta|distilbert|mpnet)\.", ""),
    (r"\.gamma$", ".weight"),
    (r"\.beta$", ".bias"),
    (r"^transformer\.", "encoder."),
    (r"\.(q_lin|attn\.q)\.", ".self.query."),
    (r"\.(k_lin|attn\.k)\.", ".self.key."),
    (r"\.(v_lin|attn\.v)\.", ".self.value."),
    (r"\.(out_lin|attn\.o)\.", ".output.dense."),
    (r"\.(sa_layer_norm|attention\.LayerNorm)\.", ".attention.output.LayerNorm."),
    (r"\.ffn\.lin1\.", ".intermediate.dense."),
    (r"\.ffn\.lin2\.", ".output.dense."),
    (r"\.output_layer_norm\.", ".output.LayerNorm."),
    (r"^(pre_classifier|classifier\.dense)\.", "pooler.dense."),
    (r"^classifier\.out_proj\.", "classifier."),
)


@dataclass(frozen=True, kw_only=True)
class BertConfig(ModelConfig):
    norm = "layer"

    segment_types: int
    relative_buckets: int = 0
    padding_id: int | None = field(default=None, metadata=NOT_IN_GRAPH)
    """Where set, positions are numbered from the one after it."""
    scorer: str | None = field(default=None, metadata=NOT_IN_GRAPH)
    """For a classifier or a cross-encoder, the activation inside its head."""

    @property
    def segment_count(self) -> int:
        return self.segment_types

    @property
    def skips_rows(self) -> bool:
        return True

    @property
    def score_head(self) -> ScoreHead | None:
        return ScoreHead(activation=self.scorer) if self.scorer else None

    def without_score_head(self) -> Self:
        return replace(self, scorer=None, labels=())

    def position_ids(self, tokens: Sequence[int]) -> Sequence[int] | None:
        """In RoBERTa's numbering, a padding token that is typed in the text takes no position."""
        if self.padding_id is None:
            return None
        real = np.array(tokens) != self.padding_id
        return (np.cumsum(real) * real + self.padding_id).tolist()


def parse(hub: HubConfig) -> BertConfig:
    require(hub, position_embedding_type="absolute", is_decoder=False, is_causal=False)
    family = hub["model_type"]
    if family == "distilbert":
        hub = {
            **hub,
            "hidden_size": hub["dim"],
            "intermediate_size": hub["hidden_dim"],
            "num_hidden_layers": hub["n_layers"],
            "num_attention_heads": hub["n_heads"],
            "hidden_act": hub["activation"],
            "layer_norm_eps": 1e-12,
        }
    padding_id = None if family in ("bert", "distilbert") else hub["pad_token_id"]
    labels = parse_labels(hub)
    head_activation = "relu" if family == "distilbert" else "tanh"
    return BertConfig(
        **labels,
        vocab_size=hub["vocab_size"],
        hidden_size=hub["hidden_size"],
        intermediate_size=hub["intermediate_size"],
        layers=hub["num_hidden_layers"],
        heads=hub["num_attention_heads"],
        kv_heads=hub["num_attention_heads"],
        head_dim=hub["hidden_size"] // hub["num_attention_heads"],
        norm_eps=hub["layer_norm_eps"],
        activation=parse_activation(hub["hidden_act"]),
        max_positions=hub["max_position_embeddings"] - _unused_positions(padding_id),
        segment_types=0 if family in ("distilbert", "mpnet") else hub["type_vocab_size"],
        relative_buckets=hub["relative_attention_num_buckets"] if family == "mpnet" else 0,
        padding_id=padding_id,
        scorer=head_activation if labels else None,
    )


def _unused_positions(padding_id: int | None) -> int:
    return 0 if padding_id is None else padding_id + 1


def names(stored: Collection[str]) -> dict[str, str]:
    def respell(name: str) -> str:
        for pattern, replacement in _RESPELLINGS:
            name = re.sub(pattern, replacement, name)
        return name

    # A head's own first layer comes last, so that it wins over a spare pooler.
    return {respell(name): name for name in sorted(stored, key=lambda name: "classifier" in name)}


def weights(c: BertConfig) -> dict[str, Spec]:
    hidden, inner = c.hidden_size, c.intermediate_size
    positions = c.max_positions + _unused_positions(c.padding_id)
    specs: dict[str, Spec] = {
        "embeddings": vocabulary("embeddings.word_embeddings.weight", c),
        "positions": table("embeddings.position_embeddings.weight", positions, hidden),
        "norm": layer_norm("embeddings.LayerNorm", hidden),
    }
    if c.segment_types:
        specs["segments"] = table("embeddings.token_type_embeddings.weight", c.segment_types, hidden)
    if c.relative_buckets:
        specs["distances"] = relative_bias("encoder.relative_attention_bias.weight", c.heads, c.relative_buckets)
    for i in range(c.layers):
        layer = f"encoder.layer.{i}"
        qkv = {f"{layer}.attention.self.{part}": hidden for part in ("query", "key", "value")}
        specs |= linear(f"{i}.qkv", qkv, hidden, bias=True)
        specs |= linear(f"{i}.out", {f"{layer}.attention.output.dense": hidden}, hidden, bias=True)
        specs[f"{i}.attention_norm"] = layer_norm(f"{layer}.attention.output.LayerNorm", hidden)
        specs |= linear(f"{i}.up", {f"{layer}.intermediate.dense": inner}, hidden, bias=True)
        specs |= linear(f"{i}.down", {f"{layer}.output.dense": hidden}, inner, bias=True)
        specs[f"{i}.mlp_norm"] = layer_norm(f"{layer}.output.LayerNorm", hidden)
    return specs | head_weights(c)


def head_weights(c: BertConfig) -> dict[str, Spec]:
    if not c.scorer:
        return {}
    outputs = len(c.labels) or 1  # Before bundle format 4, a head had one output and no label.
    return host_linear("pooler.dense", c.hidden_size, c.hidden_size) | host_linear("classifier", outputs, c.hidden_size)


def layers(c: BertConfig) -> Layers:
    attention = Attention.of(c, sees="all", bias="distances" if c.relative_buckets else None)
    return {f"{i}.attention": attention for i in range(c.layers)}


def encode(net: Net, c: BertConfig) -> Value:
    x = net.embed_inputs()
    if c.segment_types:
        x = net.embed("segments", net.segments, onto=x)
    return blocks(net, c, net.norm(net.embed("positions", net.positions, onto=x), "norm"))


def blocks(net: Net, c: BertConfig, x: Value) -> Value:
    for i in range(c.layers):
        mixed = net.attention(net.linear(x, f"{i}.qkv"), f"{i}.attention")
        if i == c.layers - 1:
            x, mixed = net.keep_needed_rows(x, mixed)
        x = net.norm(net.linear(mixed, f"{i}.out", residual=x), f"{i}.attention_norm")
        inner = net.linear(x, f"{i}.up", activation=c.activation)
        x = net.norm(net.linear(inner, f"{i}.down", residual=x), f"{i}.mlp_norm")
    return x


BERT = Architecture(config_type=BertConfig, parse=parse, weights=weights, layers=layers, encode=encode, names=names)

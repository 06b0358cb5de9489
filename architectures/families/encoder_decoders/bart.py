"""BART."""

from collections.abc import Collection
from dataclasses import dataclass

from architectures.config import HubConfig, ModelConfig, parse_activation, require
from architectures.family import Architecture, with_own_tensors
from architectures.layers.net import Net, Value
from architectures.layers.specs import Attention, Layers
from architectures.weights.specs import Array, Spec, layer_norm, linear, table, untied_vocabularies, vocabulary

_FIRST_POSITION = 2
_TIED = {
    "lm_head.weight": "head",
    "decoder.embed_tokens.weight": "decoder.embeddings",
    "encoder.embed_tokens.weight": "encoder.embeddings",
}


@dataclass(frozen=True, kw_only=True)
class BartConfig(ModelConfig):
    """`layers` and `intermediate_size` are the encoder's."""

    norm = "layer"

    decoder_layers: int
    decoder_intermediate_size: int
    embedding_scale: float
    untied: tuple[str, ...] = ()
    """Checkpoint tensors that differ from the shared embeddings."""


def parse(hub: HubConfig) -> BartConfig:
    heads = hub["encoder_attention_heads"]
    require(hub, decoder_attention_heads=heads, tie_word_embeddings=True, is_encoder_decoder=True)
    return BartConfig(
        vocab_size=hub["vocab_size"],
        hidden_size=hub["d_model"],
        intermediate_size=hub["encoder_ffn_dim"],
        decoder_intermediate_size=hub["decoder_ffn_dim"],
        layers=hub["encoder_layers"],
        decoder_layers=hub["decoder_layers"],
        heads=heads,
        kv_heads=heads,
        head_dim=hub["d_model"] // heads,
        norm_eps=1e-5,
        activation=parse_activation(hub["activation_function"]),
        max_positions=hub["max_position_embeddings"],
        embedding_scale=hub["d_model"] ** 0.5 if hub["scale_embedding"] else 1.0,
    )


def names(stored: Collection[str]) -> dict[str, str]:
    return {name.removeprefix("model."): name for name in stored}


def _stack_weights(c: BartConfig, side: str, depth: int, inner: int) -> dict[str, Spec]:
    hidden = c.hidden_size
    positions = c.max_positions + _FIRST_POSITION
    specs: dict[str, Spec] = {
        f"{side}.positions": table(f"{side}.embed_positions.weight", positions, hidden),
        f"{side}.norm": layer_norm(f"{side}.layernorm_embedding", hidden),
    }
    for i in range(depth):
        name, layer = f"{side}.{i}", f"{side}.layers.{i}"
        own, cross = f"{layer}.self_attn", f"{layer}.encoder_attn"
        specs |= linear(f"{name}.qkv", {f"{own}.{part}_proj": hidden for part in "qkv"}, hidden, bias=True)
        specs |= linear(f"{name}.out", {f"{own}.out_proj": hidden}, hidden, bias=True)
        specs[f"{name}.attention_norm"] = layer_norm(f"{own}_layer_norm", hidden)
        if side == "decoder":
            specs |= linear(f"{name}.cross_q", {f"{cross}.q_proj": hidden}, hidden, bias=True)
            specs |= linear(f"{name}.cross_out", {f"{cross}.out_proj": hidden}, hidden, bias=True)
            specs |= linear(f"{name}.cross_kv", {f"{cross}.{p}_proj": hidden for p in "kv"}, hidden, bias=True)
            specs[f"{name}.cross_norm"] = layer_norm(f"{cross}_layer_norm", hidden)
        specs |= linear(f"{name}.up", {f"{layer}.fc1": inner}, hidden, bias=True)
        specs |= linear(f"{name}.down", {f"{layer}.fc2": hidden}, inner, bias=True)
        specs[f"{name}.mlp_norm"] = layer_norm(f"{layer}.final_layer_norm", hidden)
    return specs


def weights(c: BartConfig) -> dict[str, Spec]:
    row = (1, c.vocab_size)
    return {
        "embeddings": vocabulary("shared.weight", c),
        **untied_vocabularies(_TIED, c.untied, c),
        "head.bias": Array({"final_logits_bias": row}, row, lambda bias: bias, optional=True),
        **_stack_weights(c, "encoder", c.layers, c.intermediate_size),
        **_stack_weights(c, "decoder", c.decoder_layers, c.decoder_intermediate_size),
    }


def layers(c: BartConfig) -> Layers:
    encoder = Attention.of(c, sees="all")
    decoder = Attention.of(c)
    cross = Attention.of(c, sees="source")
    specs = {f"encoder.{i}.attention": encoder for i in range(c.layers)}
    for i in range(c.decoder_layers):
        specs[f"decoder.{i}.attention"] = decoder
        specs[f"decoder.{i}.cross_attention"] = cross
    return specs


def _stack(net: Net, c: BartConfig, side: str, depth: int) -> Value:
    x = net.embed_inputs(net.embeddings_of(side), scale=c.embedding_scale)
    x = net.norm(net.embed(f"{side}.positions", net.positions, shift=_FIRST_POSITION, onto=x), f"{side}.norm")
    for i in range(depth):
        name = f"{side}.{i}"
        mixed = net.attention(net.linear(x, f"{name}.qkv"), f"{name}.attention")
        x = net.norm(net.linear(mixed, f"{name}.out", residual=x), f"{name}.attention_norm")
        if side == "decoder":
            mixed = net.attention(net.linear(x, f"{name}.cross_q"), f"{name}.cross_attention")
            x = net.norm(net.linear(mixed, f"{name}.cross_out", residual=x), f"{name}.cross_norm")
        inner = net.linear(x, f"{name}.up", activation=c.activation)
        x = net.norm(net.linear(inner, f"{name}.down", residual=x), f"{name}.mlp_norm")
    return x


def encode(net: Net, c: BartConfig) -> Value:
    x = _stack(net, c, "encoder", c.layers)
    for i in range(c.decoder_layers):
        net.store_source(net.linear(x, f"decoder.{i}.cross_kv"), f"decoder.{i}.cross_attention")
    return x


def decode(net: Net, c: BartConfig) -> Value:
    return _stack(net, c, "decoder", c.decoder_layers)


BART = Architecture(
    config_type=BartConfig,
    parse=parse,
    weights=weights,
    layers=layers,
    encode=encode,
    decode=decode,
    names=names,
    ties=("shared.weight", *_TIED),
    untie=with_own_tensors,
)

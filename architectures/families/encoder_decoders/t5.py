"""T5: the original with its scaled, tied head, the gated and untied Flan form, and the encoder alone."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from architectures.config import NOT_IN_GRAPH, UNBOUNDED, HubConfig, ModelConfig, parse_activation
from architectures.family import Architecture, with_own_tensors
from architectures.layers.net import Net, Value
from architectures.layers.specs import Attention, Layers
from architectures.weights.positions import relative_bias
from architectures.weights.specs import Spec, linear, stacked, untied_vocabularies, vocabulary

_TIED = {
    "encoder.embed_tokens.weight": "encoder.embeddings",
    "decoder.embed_tokens.weight": "decoder.embeddings",
    "lm_head.weight": "head",
}


@dataclass(frozen=True, kw_only=True)
class T5Config(ModelConfig):
    """`layers` counts the encoder's."""

    norm = "rms"
    relative_positions = True

    decoder_layers: int
    gated: bool
    tied: bool
    """As the config has it, which decides whether the head's input is scaled."""
    buckets: int = field(metadata=NOT_IN_GRAPH)
    max_distance: int = field(metadata=NOT_IN_GRAPH)
    untied: tuple[str, ...] = ()
    """Checkpoint tensors that differ from the shared embeddings, though the config ties them."""


def parse(hub: HubConfig) -> T5Config:
    return T5Config(
        vocab_size=hub["vocab_size"],
        hidden_size=hub["d_model"],
        intermediate_size=hub["d_ff"],
        layers=hub["num_layers"],
        decoder_layers=hub["num_decoder_layers"],
        heads=hub["num_heads"],
        kv_heads=hub["num_heads"],
        head_dim=hub["d_kv"],
        norm_eps=hub["layer_norm_epsilon"],
        activation=parse_activation(hub["dense_act_fn"]),
        max_positions=hub.get("n_positions") or UNBOUNDED,
        gated=hub["is_gated_act"],
        tied=hub["scale_decoder_outputs"],
        buckets=hub["relative_attention_num_buckets"],
        max_distance=hub["relative_attention_max_distance"],
    )


def names(stored: Collection[str]) -> dict[str, str]:
    """Without a head of its own, even the untied form scores with its embeddings."""
    shared = next((name for name in ("shared.weight", *_TIED) if name in stored), None)
    head = {"lm_head.weight": shared} if shared else {}
    return head | {name: name for name in stored}


def _stack_weights(c: T5Config, side: str, depth: int) -> dict[str, Spec]:
    hidden, inner, width = c.hidden_size, c.intermediate_size, c.heads * c.head_dim
    decodes = side == "decoder"
    distances = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    specs: dict[str, Spec] = {
        f"{side}.distances": relative_bias(distances, c.heads, c.buckets, c.max_distance, causal=decodes)
    }
    for i in range(depth):
        name, layer = f"{side}.{i}", f"{side}.block.{i}.layer"
        own, cross, mlp = f"{layer}.0", f"{layer}.1", f"{layer}.{2 if decodes else 1}"
        specs[f"{name}.attention_norm"] = stacked(hidden, f"{own}.layer_norm.weight")
        specs |= linear(f"{name}.qkv", {f"{own}.SelfAttention.{part}": width for part in "qkv"}, hidden)
        specs |= linear(f"{name}.out", {f"{own}.SelfAttention.o": hidden}, width)
        if decodes:
            specs[f"{name}.cross_norm"] = stacked(hidden, f"{cross}.layer_norm.weight")
            specs |= linear(f"{name}.cross_q", {f"{cross}.EncDecAttention.q": width}, hidden)
            specs |= linear(f"{name}.cross_out", {f"{cross}.EncDecAttention.o": hidden}, width)
            specs |= linear(f"{name}.cross_kv", {f"{cross}.EncDecAttention.{p}": width for p in "kv"}, hidden)
        up = {f"{mlp}.DenseReluDense.{part}": inner for part in (("wi_0", "wi_1") if c.gated else ("wi",))}
        specs[f"{name}.mlp_norm"] = stacked(hidden, f"{mlp}.layer_norm.weight")
        specs |= linear(f"{name}.up", up, hidden, gated=c.gated)
        specs |= linear(f"{name}.down", {f"{mlp}.DenseReluDense.wo": hidden}, inner)
    # A tied head takes its input scaled down; the last norm's gains carry that factor.
    scale = hidden**-0.5 if decodes and c.tied else 1.0
    specs[f"{side}.norm"] = stacked(hidden, f"{side}.final_layer_norm.weight", scale=scale)
    return specs


def weights(c: T5Config) -> dict[str, Spec]:
    specs: dict[str, Spec] = {"embeddings": vocabulary("shared.weight", c)}
    specs |= untied_vocabularies(_TIED, c.untied, c)
    specs |= _stack_weights(c, "encoder", c.layers)
    if c.decoder_layers:
        specs |= _stack_weights(c, "decoder", c.decoder_layers)
        if not c.tied:
            specs["head"] = vocabulary("lm_head.weight", c)
    return specs


def layers(c: T5Config) -> Layers:
    encoder = Attention.of(c, sees="all", scale=1.0, bias="encoder.distances")
    decoder = Attention.of(c, scale=1.0, bias="decoder.distances")
    cross = Attention.of(c, sees="source", scale=1.0)
    specs = {f"encoder.{i}.attention": encoder for i in range(c.layers)}
    for i in range(c.decoder_layers):
        specs[f"decoder.{i}.attention"] = decoder
        specs[f"decoder.{i}.cross_attention"] = cross
    return specs


def _stack(net: Net, c: T5Config, side: str, depth: int) -> Value:
    x = net.embed_inputs(net.embeddings_of(side))
    for i in range(depth):
        name = f"{side}.{i}"
        qkv = net.linear(x, f"{name}.qkv", norm=f"{name}.attention_norm")
        mixed = net.attention(qkv, f"{name}.attention")
        x = net.linear(mixed, f"{name}.out", residual=x)
        if side == "decoder":
            queries = net.linear(x, f"{name}.cross_q", norm=f"{name}.cross_norm")
            mixed = net.attention(queries, f"{name}.cross_attention")
            x = net.linear(mixed, f"{name}.cross_out", residual=x)
        inner = net.linear(x, f"{name}.up", norm=f"{name}.mlp_norm", activation=c.activation)
        x = net.linear(inner, f"{name}.down", residual=x)
    return net.norm(x, f"{side}.norm")


def encode(net: Net, c: T5Config) -> Value:
    x = _stack(net, c, "encoder", c.layers)
    for i in range(c.decoder_layers):
        net.store_source(net.linear(x, f"decoder.{i}.cross_kv"), f"decoder.{i}.cross_attention")
    return x


def decode(net: Net, c: T5Config) -> Value:
    return _stack(net, c, "decoder", c.decoder_layers)


T5 = Architecture(
    config_type=T5Config,
    parse=parse,
    weights=weights,
    layers=layers,
    encode=encode,
    decode=decode,
    names=names,
    ties=("shared.weight", *_TIED),
    untie=with_own_tensors,
)
T5_ENCODER = replace(
    T5,
    parse=lambda hub: replace(parse(hub), decoder_layers=0),
    decode=None,
    ties=("shared.weight", "encoder.embed_tokens.weight"),
)

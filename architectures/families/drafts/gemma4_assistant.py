"""Gemma 4's assistant: a few narrow layers of Gemma 4, which read the model's keys and values and keep none.

It takes a token and the hidden state that it was chosen from. All its guesses have that first token's position.
"""

from dataclasses import dataclass, replace

from architectures.config import HubConfig
from architectures.families.decoders import gemma, gemma4
from architectures.layers.net import Net, Value
from architectures.layers.specs import Layers
from architectures.weights.specs import Spec, linear


@dataclass(frozen=True, kw_only=True)
class AssistantConfig(gemma4.Gemma4Config):
    caches = False

    model_size: int
    """The width of the model's hidden states."""

    @property
    def states_size(self) -> int:
        return self.model_size


def parse(hub: HubConfig) -> AssistantConfig:
    """Its clusters of tokens only choose which logits to compute, so we do without them."""
    fields = gemma4.parse_fields(hub.get("text_config") or hub)
    fields |= {"tied": bool(hub["tie_word_embeddings"]), "logit_cap": 0.0, "caching_layers": 0}
    return AssistantConfig(**fields, model_size=hub["backbone_hidden_size"])


def weights(c: AssistantConfig) -> dict[str, Spec]:
    """Its own embeddings serve only as its head."""
    specs = gemma4.weights(c)
    specs.setdefault("head", specs.pop("embeddings"))
    specs |= linear("projection", {"pre_projection": c.hidden_size}, 2 * c.model_size)
    return specs | linear("back_projection", {"post_projection": c.model_size}, c.hidden_size)


def layers(c: AssistantConfig) -> Layers:
    return {f"{i}.attention": replace(gemma4.attention(c, i), sees="model", shares=None) for i in range(c.layers)}


def decode(net: Net, c: AssistantConfig) -> Value:
    embedded = net.embed("embeddings", net.tokens, scale=c.model_size**0.5)
    x = net.linear(net.join(embedded, net.states), "projection")
    for i in range(c.layers):
        x = gemma.block(net, c, x, i, factor=f"{i}.factor")
    return net.norm(x, "norm")


GEMMA4_ASSISTANT = replace(
    gemma4.GEMMA4,
    config_type=AssistantConfig,
    parse=parse,
    weights=weights,
    layers=layers,
    decode=decode,
    hand_on=lambda net, hidden: net.linear(hidden, "back_projection"),
    guesses_for=("gemma4_text",),
)

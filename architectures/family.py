"""The record that describes a family of models."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, TypeVar

from architectures.config import HubConfig, ModelConfig
from architectures.layers.net import Net, Value
from architectures.layers.specs import Layers
from architectures.weights.specs import Spec

Kind = Literal["decoder", "seq2seq", "encoder"]
Config = TypeVar("Config", bound=ModelConfig)
_DECODER_PREFIX = re.compile(r"^(language_model\.model\.|(model\.)?language_model\.|(?=embed_tokens|layers\.|norm\.))")


def _as_stored(names: Collection[str]) -> dict[str, str]:
    return {name: name for name in names}


def decoder_names(names: Collection[str]) -> dict[str, str]:
    """As a causal language model spells them, although it was saved without its head or within a multimodal model."""
    return {_DECODER_PREFIX.sub("model.", name.replace("language_model.lm_head", "lm_head")): name for name in names}


def with_own_head(config: Any, names: tuple[str, ...]) -> Any:
    return replace(config, tied=False)


def without_own_head(config: Any) -> Any:
    return replace(config, tied=True)


def with_own_tensors(config: Any, names: tuple[str, ...]) -> Any:
    return replace(config, untied=names)


@dataclass(frozen=True, kw_only=True)
class Architecture(Generic[Config]):
    """A body that turns tokens into hidden states. What is done with those, the task, is up to the checkpoint."""

    config_type: type[Config]
    parse: Callable[[HubConfig], Config]
    weights: Callable[[Config], dict[str, Spec]]
    layers: Callable[[Config], Layers]
    encode: Callable[[Net, Config], Value] | None = None
    decode: Callable[[Net, Config], Value] | None = None
    names: Callable[[Collection[str]], dict[str, str]] = _as_stored
    """Maps the tensor names that `weights` uses to a checkpoint's own spellings of them."""
    ties: tuple[str, ...] = ()
    """The embeddings' name, then the tensors that may be tied to them, in the order that they stand in for them."""
    untie: Callable[[Config, tuple[str, ...]], Config] = with_own_head
    """The config of a checkpoint in which these tied tensors have values of their own."""
    spare: Callable[[Config], Collection[str]] = lambda config: ()
    """Tensors that a checkpoint may hold to no effect."""
    interleaves_experts: bool = False
    """How a checkpoint lays out an expert's fused matrices; see `weights/stacks.py`."""
    guesses_for: tuple[str, ...] = ()
    """The families whose built-in draft it is. Such a draft cannot run alone: it starts from its model's states."""
    hand_on: Callable[[Net, Value], Value] = lambda net, hidden: hidden
    """The states from which a built-in draft's next guess starts, given those that its head reads."""

    @property
    def kind(self) -> Kind:
        if self.decode is None:
            return "encoder"
        return "decoder" if self.encode is None else "seq2seq"

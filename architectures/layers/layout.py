"""Sorts a model's layers into the cache's groups, and describes the result for a backend."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from architectures.config import ModelConfig
from architectures.errors import CheckpointError
from architectures.layers.specs import Attention, Layers, Recurrent
from architectures.weights.specs import TensorInfo
from kvcache.params import NO_LAYERS, KVCacheParams, PageSpec, SlotSpec


class Place(NamedTuple):
    group: int
    layer: int
    """Among those of the group."""


@dataclass(frozen=True)
class CacheLayout:
    params: KVCacheParams
    places: dict[str, Place]


def lay_out_cache(layers: Layers, hidden_size: int) -> CacheLayout:
    """Layers whose state is of one kind share a group.

    A source is a sequence of its own, so cross-attention uses the same places as self-attention. A layer that sees
    its whole sequence needs its keys only while it runs, so all such layers use their group's first place.
    """
    kinds = {name: _kind_of_state(layer) for name, layer in layers.items()}
    unwindowed = [kind for kind in kinds.values() if isinstance(kind, PageSpec) and not kind.window]
    primary = unwindowed[0] if unwindowed else NO_LAYERS
    groups = list(dict.fromkeys([primary, *kinds.values()]))

    places: dict[str, Place] = {}
    counts: defaultdict[str, int] = defaultdict(int)  # Layers so far, by what they see
    members: defaultdict[tuple[int, str], list[int]] = defaultdict(list)  # Their numbers, by group and what they see
    for name, layer in layers.items():
        if isinstance(layer, Attention) and layer.shares:
            places[name] = places[layer.shares]
            continue
        group = groups.index(kinds[name])
        sees = layer.sees if isinstance(layer, Attention) else "state"
        numbers = members[group, sees]
        if sees != "all" or not numbers:
            numbers.append(counts[sees])
        counts[sees] += 1
        places[name] = Place(group, len(numbers) - 1)

    def layers_of(group: int) -> tuple[int, ...]:
        longest = max((members[group, sees] for sees in ("past", "source", "all", "state")), key=len)
        return tuple(longest)

    others = tuple(replace(kind, layers=layers_of(group)) for group, kind in enumerate(groups) if group)
    return CacheLayout(KVCacheParams(hidden_size, replace(primary, layers=layers_of(0)), others), places)


def places_in(cache: CacheLayout, layers: Layers) -> CacheLayout:
    """For a draft's layers that see the model, whose cache this is."""
    groups = cache.params.groups
    kinds = [replace(group, layers=()) for group in groups]
    places = {}
    for name, layer in layers.items():
        kind = _kind_of_state(layer)
        if kind not in kinds or (isinstance(kind, PageSpec) and kind.window == 1):
            raise CheckpointError(f"the model has no layer with the heads and the window of the draft's {name}")
        group = kinds.index(kind)
        places[name] = Place(group, len(groups[group].layers) - 1)
    return CacheLayout(cache.params, places)


def _kind_of_state(layer: Attention | Recurrent) -> PageSpec | SlotSpec:
    """A group's spec, as yet without layers."""
    if isinstance(layer, Recurrent):
        return SlotSpec((), layer.state_shape)
    window = layer.window if layer.sees in ("past", "model") else 0
    return PageSpec((), layer.kv_heads, layer.head_dim, window)


@dataclass(frozen=True)
class Body:
    """All that a backend may know of a model."""

    config: ModelConfig
    tensors: Mapping[str, TensorInfo]
    layers: Layers
    cache: CacheLayout
    states_size: int = 0
    """For a built-in draft, the width of the model's hidden states."""

    @property
    def attends_to_source(self) -> bool:
        return any_sees(self.layers, "source")

    @property
    def attends_to_model(self) -> bool:
        return any_sees(self.layers, "model")


def any_sees(layers: Layers, what: str) -> bool:
    return any(isinstance(layer, Attention) and layer.sees == what for layer in layers.values())

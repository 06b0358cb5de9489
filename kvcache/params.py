"""The shape and size of the cache: one group for each kind of state that a model's layers keep."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from kvcache.types import BLOCK, CACHE_TYPES

PAGE_SIZE = 32
"""Positions in a page. The attention kernel's tiles are built around it."""
TOP_SCORES = 20
"""Alternatives kept for each scored position."""
PREFILL_CHUNK = 512
"""Prompt tokens in one forward pass: the longest that a prefill keeps other streams waiting."""
CHECKPOINT_INTERVAL = 512
"""Tokens between two checkpoints of recurrent state: the most that a prompt repeats where it parts from another."""
_FLOAT_BYTES = 4


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class Capacity:
    """How many units each group gets, by its kind."""

    pages: int
    window_pages: int | None = None
    """For groups with a window; as many as `pages` by default."""
    slots: int = 0


@dataclass(frozen=True)
class PageSpec:
    """The keys and values of the attention layers that agree in their shape, type and window."""

    layers: tuple[int, ...]
    """The model's numbers for them."""
    kv_heads: int
    head_dim: int
    window: int = 0
    """How many keys a query sees, its own included; 0 for all."""
    cache_type: str = "float32"
    dtype: ClassVar = "uint8"

    @property
    def padded_dim(self) -> int:
        return -(-self.head_dim // BLOCK) * BLOCK

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a page. For each layer and head: the bytes of the keys, then those of the values."""
        kind = CACHE_TYPES[self.cache_type]
        position_bytes = self.padded_dim * np.dtype(kind.numbers).itemsize
        position_bytes += kind.scale_count(self.head_dim) * np.dtype(kind.scales).itemsize
        return len(self.layers), self.kv_heads, 2, PAGE_SIZE * position_bytes

    @property
    def most_pages(self) -> int:
        """What one sequence can hold of a group with a window: it may start and end within a page."""
        return pages_for(self.window + PREFILL_CHUNK) + 2

    def units(self, capacity: Capacity) -> int:
        return capacity.window_pages if self.window and capacity.window_pages else capacity.pages


NO_LAYERS = PageSpec((), kv_heads=0, head_dim=0)


@dataclass(frozen=True)
class SlotSpec:
    """The states of the recurrent layers that agree in their shape. A sequence of any length takes one slot."""

    layers: tuple[int, ...]
    state_shape: tuple[int, ...]
    dtype: str = "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a slot."""
        return len(self.layers), *self.state_shape

    def units(self, capacity: Capacity) -> int:
        return capacity.slots


@dataclass(frozen=True)
class KVCacheParams:
    hidden_size: int
    primary: PageSpec
    """Has no window, and may have no layers. Each position's hidden state and scores lie beside its pages."""
    others: tuple[PageSpec | SlotSpec, ...] = ()

    @property
    def groups(self) -> tuple[PageSpec | SlotSpec, ...]:
        return self.primary, *self.others

    @property
    def windowed(self) -> list[PageSpec]:
        return [spec for spec in self.others if isinstance(spec, PageSpec) and spec.window]

    @property
    def has_slots(self) -> bool:
        return any(isinstance(spec, SlotSpec) for spec in self.others)

    def with_cache_type(self, name: str) -> "KVCacheParams":
        others = (replace(spec, cache_type=name) if isinstance(spec, PageSpec) else spec for spec in self.others)
        return KVCacheParams(self.hidden_size, replace(self.primary, cache_type=name), tuple(others))

    def size_in_bytes(self, capacity: Capacity) -> int:
        states = 0
        for spec in self.groups:
            states += spec.units(capacity) * math.prod(spec.shape) * np.dtype(spec.dtype).itemsize
        beside_each_position = (self.hidden_size + 2 * TOP_SCORES + 2) * _FLOAT_BYTES
        return states + capacity.pages * PAGE_SIZE * beside_each_position

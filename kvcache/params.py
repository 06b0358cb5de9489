"""The shape and size of the cache."""

from dataclasses import dataclass

PAGE_SIZE = 32
"""Positions in a page. The attention kernel's tiles are built around it."""
TOP_SCORES = 20
"""Alternatives kept for each scored position."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class KVCacheParams:
    layers: int
    kv_heads: int
    head_dim: int
    hidden_size: int

    @property
    def padded_dim(self) -> int:
        return -(-self.head_dim // 32) * 32

    @property
    def page_shape(self) -> tuple[int, int, int, int]:
        """For each layer and head: keys as [padded_dim, PAGE_SIZE], then values as [PAGE_SIZE, padded_dim]."""
        return self.layers, self.kv_heads, 2, PAGE_SIZE * self.padded_dim

    def size_in_bytes(self, tokens: int) -> int:
        """Keys and values, with the hidden state and the scores that are kept beside them."""
        floats = 2 * self.layers * self.kv_heads * self.padded_dim + self.hidden_size + 2 * TOP_SCORES + 2
        return pages_for(tokens) * PAGE_SIZE * floats * 4

"""Keys and values in one pool of pages, which the attention kernel reads and writes in place."""

from collections.abc import Sequence

import numpy as np

from kvcache.manager import CachedSequence, KVCacheManager
from kvcache.memory import lazy_zeros
from kvcache.params import PAGE_SIZE, KVCacheParams


class PagedKVCacheManager(KVCacheManager):
    def __init__(self, params: KVCacheParams, pages: int, *, prefix_cache: bool = True) -> None:
        super().__init__(params, pages, prefix_cache=prefix_cache)
        self.storage = lazy_zeros((pages, *params.page_shape), np.float32)
        heads = (pages, params.layers, params.kv_heads)
        # Two views of the storage, both as [page, layer, head, position, dim].
        keys = self.storage[:, :, :, 0].reshape(*heads, params.padded_dim, PAGE_SIZE).swapaxes(3, 4)
        values = self.storage[:, :, :, 1].reshape(*heads, PAGE_SIZE, params.padded_dim)
        self.keys, self.values = keys[..., : params.head_dim], values[..., : params.head_dim]

    def page_table(self, sequences: Sequence[CachedSequence]) -> np.ndarray:
        table = np.zeros((len(sequences), max(len(sequence.pages) for sequence in sequences)), np.int32)
        for row, sequence in zip(table, sequences, strict=True):
            row[: len(sequence.pages)] = sequence.pages
        return table

    def _copy_keys_and_values(self, source: int, target: int, filled: int) -> None:
        self.storage[target, :, :, 0] = self.storage[source, :, :, 0]
        end = filled * self.params.padded_dim
        self.storage[target, :, :, 1, :end] = self.storage[source, :, :, 1, :end]

"""Reads and writes pages from Python. `kernels/attention/cache_types.mojo` has the layout."""

import numpy as np

from kvcache.params import PAGE_SIZE, PageSpec
from kvcache.types import CACHE_TYPES

_WORD_BYTES = 4


class PageLayout:
    """Arrays have a snapshot's names, and are [layer, head, position, dimension or block]."""

    def __init__(self, storage: np.ndarray, spec: PageSpec) -> None:
        kind, width = CACHE_TYPES[spec.cache_type], spec.padded_dim
        size = np.dtype(kind.numbers).itemsize
        together = _WORD_BYTES // size if kind.scales else 1
        heads, end = storage.shape[:3], PAGE_SIZE * width * size
        numbers = storage[..., :end].view(kind.numbers)
        keys = numbers[:, :, :, 0].reshape(*heads, width // together, PAGE_SIZE, together)
        values = numbers[:, :, :, 1].reshape(*heads, PAGE_SIZE // together, width, together)
        # Each view has its positions, then its dimensions. One of the two takes two axes.
        self._views = {"keys": keys.swapaxes(3, 4), "values": values.swapaxes(4, 5)}
        self._widths = dict.fromkeys(self._views, spec.head_dim)
        if kind.scales:
            count = kind.scale_count(spec.head_dim)
            scales = storage[..., end:].view(kind.scales).reshape(*heads, 2, count, PAGE_SIZE).swapaxes(4, 5)
            self._views |= {"key_scales": scales[:, :, :, 0], "value_scales": scales[:, :, :, 1]}
            self._widths |= {"key_scales": count, "value_scales": count}
        self.names = list(self._views)

    def read(self, name: str, page: int) -> np.ndarray:
        return self._padded(name, page)[..., : self._widths[name]]

    def write(self, name: str, page: int, positions: slice, numbers: np.ndarray) -> None:
        stored, padded = self._views[name][page], self._padded(name, page)
        padded[:, :, positions, : self._widths[name]] = numbers
        if not np.may_share_memory(stored, padded):
            stored[:] = padded.reshape(stored.shape)

    def _padded(self, name: str, page: int) -> np.ndarray:
        """A copy, where integers share words."""
        stored = self._views[name][page]
        return stored.reshape(*stored.shape[:2], PAGE_SIZE, -1)

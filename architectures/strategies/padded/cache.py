"""Keys and values in pages on the device. They never come to the host, which only keeps the tables.

All groups of layers follow the primary group's table.
"""

import functools
import math

import numpy as np
from max import driver
from max.driver import Buffer
from max.dtype import DType

from kvcache.manager import KVCacheManager
from kvcache.memory import lazy_zeros
from kvcache.params import NO_LAYERS, PAGE_SIZE, Capacity, KVCacheParams, PageSpec, SlotSpec


def page_shape(group: PageSpec | SlotSpec) -> tuple[int, ...]:
    """As `portable_kernels/attention.mojo` reads it."""
    assert isinstance(group, PageSpec), "the padded strategy has no recurrent state"
    return len(group.layers), group.kv_heads, 2, PAGE_SIZE * group.head_dim


def size_in_bytes(params: KVCacheParams, capacity: Capacity) -> int:
    on_host = KVCacheParams(params.hidden_size, NO_LAYERS).size_in_bytes(capacity)
    return on_host + sum(4 * capacity.pages * math.prod(page_shape(group)) for group in params.groups)


class DevicePages:
    def __init__(self, params: KVCacheParams, capacity: Capacity, gpu: int | None) -> None:
        self._shapes = [(capacity.pages, *page_shape(group)) for group in params.groups]
        self._gpu = gpu

    @functools.cached_property
    def pools(self) -> dict[str, Buffer]:
        """By the names of the graphs' inputs. They are made when first needed, after any cache that this replaces."""
        return {f"pool.{number}": self._zeros(shape) for number, shape in enumerate(self._shapes) if math.prod(shape)}

    def copy(self, source: int, target: int) -> None:
        for pool in self.pools.values():
            pool[target, :, :, :, :].inplace_copy_from(pool[source, :, :, :, :])
            pool.device.synchronize()  # The copy is only queued, and on the CPU a graph does not wait for the queue.

    def _zeros(self, shape: tuple[int, ...]) -> Buffer:
        if self._gpu is None:
            return Buffer.from_dlpack(lazy_zeros(shape, np.float32))
        return Buffer.zeros(shape, DType.float32, driver.Accelerator(self._gpu))


def manager_of(pages: DevicePages, params: KVCacheParams, capacity: Capacity) -> KVCacheManager:
    manager = KVCacheManager(KVCacheParams(params.hidden_size, NO_LAYERS), capacity, prefix_cache=False)
    manager.primary.on_copy = pages.copy
    return manager

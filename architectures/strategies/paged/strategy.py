"""The inputs of the ragged graphs, and what the strategy can do."""

from typing import TYPE_CHECKING, ClassVar

from architectures.layers.body import Body
from architectures.strategies.base import Batcher, Input, Padding, Strategy, token_inputs
from architectures.strategies.paged.batcher import RaggedBatcher
from architectures.strategies.paged.threads import THREAD_POOL
from kvcache.manager import KVCacheManager
from kvcache.params import Capacity, KVCacheParams, SlotSpec

if TYPE_CHECKING:
    from architectures.layers.net import Net

ADAPTERS = {"adapters": Input("int64", ("runs", 3)), "matrices": Input("int64", ("matrices",))}
"""The start, end and adapter's address of each run of rows that have one; and each matrix's address, by number."""


class PagedStrategy(Strategy):
    name = "continuous"
    devices = ("cpu",)
    uses_kernels = True
    frees_windows = True
    keeps_prefixes = True
    refused_options: ClassVar = {
        "pad_to_multiple_of": "applies only to the naive cache strategy; continuous pads nothing"
    }

    def inputs(self, graph: str, body: Body) -> dict[str, Input]:
        if graph == "head":
            hidden = Input("float32", ("rows", body.config.hidden_size))
            return {"hidden": hidden, **ADAPTERS, "threads": THREAD_POOL}
        has_source = graph == "decode" and body.attends_to_source
        inputs = token_inputs(graph, "tokens")
        inputs["row_offsets"] = Input("int32", ("offsets",))
        inputs["lengths"] = Input("int32", ("batch",))
        if graph == "decode":
            inputs["head_rows"] = Input("int32", ("rows",))
        if has_source:
            inputs["source_offsets"] = Input("int32", ("source_offsets",))
            inputs["source_lengths"] = Input("int32", ("sources",))
        for number, group in enumerate(body.cache.params.groups):
            if not group.layers:
                continue
            if isinstance(group, SlotSpec):
                inputs[f"pool.{number}"] = Input(group.dtype, (f"units{number}", *group.shape), mutable=True)
                inputs[f"table.{number}"] = Input("int32", ("batch",))
                inputs[f"saves.{number}"] = Input("int32", ("tokens",))
                continue
            *sizes, _ = group.shape  # The last follows from the cache's type, which is not compiled in.
            inputs[f"pool.{number}"] = Input(group.dtype, (f"units{number}", *sizes, f"bytes{number}"), mutable=True)
            inputs[f"table.{number}"] = Input("int32", ("batch", f"width{number}"))
            if has_source:
                inputs[f"source_table.{number}"] = Input("int32", ("sources", f"source_width{number}"))
        return inputs | {**ADAPTERS, "threads": THREAD_POOL}

    def net_type(self) -> "type[Net]":
        from architectures.strategies.paged.net import PagedNet

        return PagedNet

    def batcher(
        self, params: KVCacheParams, capacity: Capacity, *, prefix_cache: bool, padding: Padding, gpu: int | None
    ) -> Batcher:
        return RaggedBatcher(KVCacheManager(params, capacity, prefix_cache=prefix_cache))

    def cache_bytes(self, params: KVCacheParams, capacity: Capacity) -> int:
        return params.size_in_bytes(capacity)

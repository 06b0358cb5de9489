"""The inputs of the padded graphs, and what the strategy can do."""

from typing import TYPE_CHECKING, ClassVar

from architectures.layers.body import Body
from architectures.strategies.base import Batcher, Input, Padding, Strategy, token_inputs
from architectures.strategies.padded.batcher import PaddedBatcher
from architectures.strategies.padded.cache import page_shape, size_in_bytes
from kvcache.params import Capacity, KVCacheParams

if TYPE_CHECKING:
    from architectures.layers.net import Net


class PaddedStrategy(Strategy):
    name = "naive"
    devices = ("cpu", "gpu")
    uses_kernels = False
    frees_windows = False
    keeps_prefixes = False
    refused_options: ClassVar = {
        "threads": "applies only to the continuous cache strategy; naive uses every core",
        "speculate": "applies only to the continuous cache strategy, where it is exact",
        "kv_cache_dtype": "applies only to the continuous cache strategy; naive keeps float32",
    }

    def inputs(self, graph: str, body: Body) -> dict[str, Input]:
        parts = {"parts": Input("int32", ("parts",))}
        if graph == "head":
            return {"hidden": Input("float32", ("rows", body.config.hidden_size)), **parts}
        # A row's place is where its key goes, and its end is that of the keys that it sees.
        inputs = token_inputs(graph, "rows") | parts
        inputs |= dict.fromkeys(("sequences", "places"), Input("int32", ("rows",)))
        for prefix in ("", "source_") if graph == "decode" and body.attends_to_source else ("",):
            inputs[f"{prefix}ends"] = Input("int32", ("rows",))
            inputs[f"{prefix}keys"] = Input("int32", (f"{prefix}keys",))
            inputs[f"{prefix}table"] = Input("int32", ("batch", f"{prefix}width"))
        for number, group in enumerate(body.cache.params.groups):
            if group.layers:
                inputs[f"pool.{number}"] = Input("float32", ("pages", *page_shape(group)), mutable=True)
        return inputs

    def net_type(self) -> "type[Net]":
        from architectures.strategies.padded.net import PaddedNet

        return PaddedNet

    def batcher(
        self, params: KVCacheParams, capacity: Capacity, *, prefix_cache: bool, padding: Padding, gpu: int | None
    ) -> Batcher:
        return PaddedBatcher(params, capacity, padding, gpu)

    def cache_bytes(self, params: KVCacheParams, capacity: Capacity) -> int:
        return size_in_bytes(params, capacity)

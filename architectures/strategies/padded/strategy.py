"""The inputs of the padded graphs, and what the strategy can do."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from architectures.layers.body import Body
from architectures.strategies.base import Batcher, Input, Strategy, token_inputs
from architectures.strategies.padded.batcher import PaddedBatcher
from architectures.strategies.padded.cache import ContiguousCache, tensor_shape
from architectures.weights.specs import TensorInfo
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
        "threads": "applies only to the continuous cache strategy; stock ops use every core",
        "speculate": "applies only to the continuous cache strategy, where it is exact",
        "kv_cache_dtype": "applies only to the continuous cache strategy; naive keeps float32",
    }

    def inputs(self, graph: str, body: Body) -> dict[str, Input]:
        if graph == "head":
            return {"hidden": Input("float32", ("rows", body.config.hidden_size))}
        keys = "keys" if graph == "decode" else "steps"
        inputs = token_inputs(graph, "batch", "steps")
        inputs["mask"] = Input("float32", ("batch", "steps", keys))
        inputs["distances"] = Input("int32", ("batch", "steps", keys))
        if graph == "encode":
            return inputs
        for number, group in enumerate(body.cache.params.groups):
            inputs[f"past.{number}"] = Input("float32", tensor_shape(group, "batch", "past"))
            if body.attends_to_source:
                inputs[f"source.{number}"] = Input("float32", tensor_shape(group, "batch", "source"))
        if body.attends_to_source:
            inputs["source_mask"] = Input("float32", ("batch", 1, "source"))
        return inputs

    def net_type(self) -> "type[Net]":
        from architectures.strategies.padded.net import PaddedNet

        return PaddedNet

    def batcher(self, params: KVCacheParams, capacity: Capacity, *, prefix_cache: bool, pad_to: int) -> Batcher:
        return PaddedBatcher(ContiguousCache(params, capacity), pad_to)

    def cache_bytes(self, params: KVCacheParams, capacity: Capacity) -> int:
        """A contiguous cache is there twice while a step makes the next one."""
        return 2 * params.size_in_bytes(capacity)

    def matrix(self, stored: np.ndarray, info: TensorInfo) -> np.ndarray:
        from architectures.weights.quantize import widen

        return widen(stored, info)

    def weight_bytes(self, info: TensorInfo) -> int:
        return 4 * info.shape[0] * info.shape[1]

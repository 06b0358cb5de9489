"""The types of the ops' operands."""

from extensibility import InputTensor, ManagedTensorSlice, OutputTensor
from extensibility import _MutableInputTensor as MutableInputTensor

from .common import Raw, raw

comptime OutMatrices = OutputTensor[dtype=DType.float32, rank=3, ...]
comptime OutMatrix = OutputTensor[dtype=DType.float32, rank=2, ...]
comptime PackedMatrix = InputTensor[dtype=DType.uint8, rank=2, ...]
"""Weights, as [panels, bytes]."""
comptime Handle = InputTensor[dtype=DType.int64, rank=1, ...]
"""From `pipelines_start_threads`."""
comptime IntMatrix = InputTensor[dtype=DType.int32, rank=2, ...]
comptime IntVector = InputTensor[dtype=DType.int32, rank=1, ...]
comptime Matrices = InputTensor[dtype=DType.float32, rank=3, ...]
comptime Matrix = InputTensor[dtype=DType.float32, rank=2, ...]
comptime SlotPool = MutableInputTensor[dtype=DType.float32, rank=3, ...]
comptime ThreadMemory = MutableInputTensor[dtype=DType.int64, rank=1, ...]
comptime PagePool = MutableInputTensor[dtype=DType.uint8, rank=5, ...]
"""Keys and values, as [page, layer, kv head, key or value, bytes]."""


@always_inline
def data(tensor: ManagedTensorSlice[...]) -> Raw[tensor.dtype]:
    return raw[tensor.dtype](tensor.unsafe_ptr())

"""What both backends' `Net`s share: making the operands of our ops, and calling those."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from max.dtype import DType
from max.graph import BufferValue, DeviceRef, TensorType, ops

from architectures.layers.layout import Body, Place
from architectures.layers.net import Net, Value
from architectures.layers.specs import Attention


class GraphNet(Net):
    def __init__(self, body: Body, inputs: Mapping[str, Any], device: DeviceRef) -> None:
        super().__init__(body, inputs)
        self.device = device
        self._constants: dict[str, Value] = {}
        self._rotations: dict[str, Value] = {}

    @abstractmethod
    def _cosines_and_sines(self, rope: str) -> Value:
        """For each token's position."""

    def _rotation(self, rope: str) -> Value:
        """Computed once for all the layers that use this table."""
        if rope not in self._rotations:
            self._rotations[rope] = self._cosines_and_sines(rope)
        return self._rotations[rope]

    def _constant(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Value:
        if name not in self._constants:
            constant = ops.constant_external(name, TensorType(dtype, shape, DeviceRef.CPU()))
            self._constants[name] = constant.to(self.device)
        return self._constants[name]

    def _batch(self, layer: Attention, place: Place) -> list[Value]:
        """The row offsets, lengths and page tables of the sequences whose keys this layer reads."""
        if layer.sees == "source":
            names = ["source_offsets", "source_lengths", f"source_table.{place.group}"]
        else:
            names = ["row_offsets", "lengths", f"table.{place.group}"]
        return [self.inputs[name] for name in names]

    def _optional(self, name: str | None) -> Value:
        return self._floats(name) if name else self._unused

    @cached_property
    def _unused(self) -> Value:
        """Stands for an operand that an op's parameters tell it to leave alone."""
        return ops.constant([[0.0]], DType.float32, self.device)

    def _floats(self, name: str) -> Value:
        return self._constant(name, DType.float32, self.tensors[name].shape)

    def _packed(self, name: str) -> Value:
        return self._constant(name, DType.uint8, self.tensors[name].stored_shape)

    def _number(self, value: int) -> Value:
        """As an operand rather than a parameter, a layer's number costs no compilation of its own."""
        return ops.constant([value], DType.int32, self.device)

    def _call(self, kernel: str, operands: list[Any], shape: list[Any], **parameters: float | str) -> Value:
        """One of our ops with a single result. One that takes a buffer keeps its place among those that write it."""
        call = ops.inplace_custom if any(isinstance(each, BufferValue) for each in operands) else ops.custom
        return call(f"pipelines_{kernel}", self.device, operands, [self._float_type(shape)], parameters)[0].tensor

    def _float_type(self, shape: list[Any]) -> TensorType:
        return TensorType(DType.float32, shape, self.device)

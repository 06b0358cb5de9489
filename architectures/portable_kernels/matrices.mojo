"""Matmuls and lookups on the panels of `architectures/weights/layouts.py`, in the type that they are stored in.

Each weight is widened as it is read, and all arithmetic is float32.
"""

import extensibility
from extensibility import InputTensor, OutputTensor
from max.gpu.host import DeviceContext
from std.math import ceildiv, fma
from std.memory import bitcast

from .items import FloatPtr, IntPtr, Items, Raw, raw, run_items

comptime _PANEL = 32
comptime _HALF = _PANEL // 2
comptime _TILE_ROWS = 8


@fieldwise_init
struct _Panels[weight_type: StaticString](TrivialRegisterPassable):
    var start: Raw[DType.uint8]
    var count: Int
    var panel_bytes: Int

    @always_inline
    def __init__(out self, weights: InputTensor[dtype=DType.uint8, rank=2, ...]):
        self = Self(raw[DType.uint8](weights.unsafe_ptr()), weights.dim_size(0), weights.dim_size(1))

    @always_inline
    def load[
        width: Int
    ](self, panel: Int, input: Int, lane: Int) -> Tuple[SIMD[DType.float32, width], SIMD[DType.float32, width]]:
        """One input's weights for these lanes of the panel's low half, and of its high half."""
        var start = self.start.unsafe_offset(panel * self.panel_bytes)
        comptime if Self.weight_type == "bfloat16":
            var pairs = start.unsafe_bitcast[UInt32]().unsafe_load[width=width](input * _HALF + lane)
            return (bitcast[DType.float32, width](pairs << 16), bitcast[DType.float32, width](pairs & 0xFFFF0000))
        else:
            comptime assert Self.weight_type == "float16" or Self.weight_type == "float32", "not a type of floats"
            comptime STORED = DType.float16 if Self.weight_type == "float16" else DType.float32
            var weights = start.unsafe_bitcast[Scalar[STORED]]().unsafe_offset(input * _PANEL + lane)
            var low = weights.unsafe_load[width=width]()
            return (low.cast[DType.float32](), weights.unsafe_load[width=width](_HALF).cast[DType.float32]())


@fieldwise_init
struct _Products[weight_type: StaticString, gated: Bool, LANES: Int, ROWS: Int](Items):
    """An item is some lanes of a panel, a tile of rows, and a part of the inputs."""

    var result: FloatPtr  # [parts, rows, outputs]
    var x: FloatPtr  # [rows, inputs]
    var panels: _Panels[Self.weight_type]
    var parts: Int
    var rows: Int
    var inputs: Int
    var outputs: Int

    @always_inline
    def count(self) -> Int:
        return self.parts * self.panels.count * ceildiv(self.rows, Self.ROWS) * (_HALF // Self.LANES)

    @always_inline
    def item(self, index: Int):
        var of_tile, lanes = divmod(index, _HALF // Self.LANES)
        var of_panel, tile = divmod(of_tile, ceildiv(self.rows, Self.ROWS))
        var panel, part = divmod(of_panel, self.parts)
        var lane = lanes * Self.LANES
        var sums = Array[SIMD[DType.float32, Self.LANES], 2 * Self.ROWS](fill=0)
        for input in range(self.inputs * part // self.parts, self.inputs * (part + 1) // self.parts):
            var low, high = self.panels.load[Self.LANES](panel, input, lane)
            comptime for r in range(Self.ROWS):
                var value = self.x[unsafe_offset=min(tile * Self.ROWS + r, self.rows - 1) * self.inputs + input]
                sums[2 * r] = fma(low, value, sums[2 * r])
                sums[2 * r + 1] = fma(high, value, sums[2 * r + 1])
        comptime for r in range(Self.ROWS):
            var row = tile * Self.ROWS + r
            if row < self.rows:
                comptime for half in range(2):
                    self._store(part * self.rows + row, panel, half, lane, sums[2 * r + half])

    @always_inline
    def _store(self, row: Int, panel: Int, half: Int, lane: Int, sums: SIMD[DType.float32, Self.LANES]):
        """A gated panel's low half belongs to the first half of the outputs, and its high half to the second."""
        var first = panel * _PANEL + half * _HALF + lane
        var end = self.outputs
        comptime if Self.gated:
            first = half * self.outputs // 2 + panel * _HALF + lane
            end = (half + 1) * self.outputs // 2
        var target = self.result.unsafe_offset(row * self.outputs + first)
        if first + Self.LANES <= end:
            target.unsafe_store(sums)
        else:
            for i in range(end - first):
                target[unsafe_offset=i] = sums[i]


@extensibility.register("pipelines_partial_products")
struct PartialProductsOp:
    """`x @ weights.T`, as one sum for each part of the inputs. Few rows need many parts to fill a GPU."""

    @staticmethod
    def execute[
        target: StaticString, weight_type: StaticString, gated: Bool
    ](
        result: OutputTensor[dtype=DType.float32, rank=3, ...],
        x: InputTensor[dtype=DType.float32, rank=2, ...],
        weights: InputTensor[dtype=DType.uint8, rank=2, ...],
        context: DeviceContext,
    ) raises:
        comptime LANES = _HALF if target == "cpu" else 1
        comptime for ROWS in [1, _TILE_ROWS]:
            if (x.dim_size(0) > 2) == (ROWS > 1):
                var products = _Products[weight_type, gated, LANES, ROWS](
                    raw[DType.float32](result.unsafe_ptr()),
                    raw[DType.float32](x.unsafe_ptr()),
                    _Panels[weight_type](weights),
                    result.dim_size(0),
                    x.dim_size(0),
                    x.dim_size(1),
                    result.dim_size(2),
                )
                run_items[target](products, products.count(), context)


@fieldwise_init
struct _Totals(Items):
    var result: FloatPtr
    var sums: FloatPtr  # [parts, size]
    var parts: Int
    var size: Int

    @always_inline
    def item(self, index: Int):
        var total = Float32(0)
        for part in range(self.parts):
            total += self.sums[unsafe_offset=part * self.size + index]
        self.result[unsafe_offset=index] = total


@extensibility.register("pipelines_add_parts")
struct AddPartsOp:
    @staticmethod
    def execute[
        target: StaticString
    ](
        result: OutputTensor[dtype=DType.float32, rank=2, ...],
        sums: InputTensor[dtype=DType.float32, rank=3, ...],
        context: DeviceContext,
    ) raises:
        var totals = _Totals(
            raw[DType.float32](result.unsafe_ptr()),
            raw[DType.float32](sums.unsafe_ptr()),
            sums.dim_size(0),
            result.size(),
        )
        run_items[target](totals, totals.size, context)


@fieldwise_init
struct _Lookup[weight_type: StaticString](Items):
    var result: FloatPtr  # [tokens, size]
    var ids: IntPtr
    var panels: _Panels[Self.weight_type]
    var size: Int

    @always_inline
    def item(self, index: Int):
        var token, input = divmod(index, self.size)
        # Nobody has checked an id that was chosen on the device, perhaps from logits that were not finite.
        var id = min(max(Int(self.ids[unsafe_offset=token]), 0), self.panels.count * _PANEL - 1)
        var low, high = self.panels.load[1](id // _PANEL, input, id % _HALF)
        self.result[unsafe_offset=index] = low if id % _PANEL < _HALF else high


@extensibility.register("pipelines_look_up")
struct LookUpOp:
    @staticmethod
    def execute[
        target: StaticString, weight_type: StaticString
    ](
        result: OutputTensor[dtype=DType.float32, rank=2, ...],
        ids: InputTensor[dtype=DType.int32, rank=1, ...],
        table: InputTensor[dtype=DType.uint8, rank=2, ...],
        context: DeviceContext,
    ) raises:
        var lookup = _Lookup(
            raw[DType.float32](result.unsafe_ptr()),
            raw[DType.int32](ids.unsafe_ptr()),
            _Panels[weight_type](table),
            result.dim_size(1),
        )
        run_items[target](lookup, result.size(), context)

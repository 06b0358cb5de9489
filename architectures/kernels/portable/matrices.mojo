"""Matmuls and lookups on the panels of `architectures/weights/layouts.py`, in the type that they are stored in.

Each weight is widened as it is read, and all arithmetic is float32.
"""

import extensibility
from max.gpu.host import DeviceContext
from std.math import ceildiv, fma

from ..common import BytePtr, FloatPtr, Floats, IntPtr, W
from ..tensors import IntVector, Matrices, Matrix, OutMatrices, OutMatrix, PackedMatrix, data
from ..weights.blocks import read_weights
from ..weights.panels import HALF, PANEL, STRIPS, Strip
from .items import Items, run_items

comptime _TILE_ROWS = 4


@fieldwise_init
struct _Products[weight_type: StaticString, gated: Bool, ROWS: Int](Items):
    """An item is a strip of outputs, a tile of rows, and a part of the inputs."""

    var result: FloatPtr  # [parts, rows, outputs]
    var x: FloatPtr  # [rows, inputs]
    var weights: BytePtr  # [panels, panel_bytes]
    var panels: Int
    var panel_bytes: Int
    var parts: Int
    var rows: Int
    var inputs: Int
    var outputs: Int

    @always_inline
    def item(self, index: Int):
        var of_tile, lane = divmod(index, HALF)
        var of_panel, tile = divmod(of_tile, ceildiv(self.rows, Self.ROWS))
        var panel, part = divmod(of_panel, self.parts)
        if lane % W:  # The host, which counts the items, does not know how wide the device's vectors are.
            return
        var strip = Strip.at(self.weights, self.panel_bytes, panel * STRIPS + lane // W)
        var sums = Array[Floats, 2 * Self.ROWS](fill=0)
        var words = ceildiv(self.inputs, 4)
        for word in range(words * part // self.parts, words * (part + 1) // self.parts):
            var low = read_weights[Self.weight_type, 0](strip, word)
            var high = read_weights[Self.weight_type, 1](strip, word)
            comptime for i in range(4):
                var input = 4 * word + i
                comptime for r in range(Self.ROWS):
                    var row = min(tile * Self.ROWS + r, self.rows - 1)
                    var value = self.x[unsafe_offset=row * self.inputs + input] if input < self.inputs else 0
                    sums[2 * r] = fma(low[i], Floats(value), sums[2 * r])
                    sums[2 * r + 1] = fma(high[i], Floats(value), sums[2 * r + 1])
        comptime for r in range(Self.ROWS):
            var row = tile * Self.ROWS + r
            if row < self.rows:
                comptime for half in range(2):
                    self._store(part * self.rows + row, panel, half, lane, sums[2 * r + half])

    @always_inline
    def _store(self, row: Int, panel: Int, half: Int, lane: Int, sums: Floats):
        """A gated panel's low half belongs to the first half of the outputs, and its high half to the second."""
        var first = panel * PANEL + half * HALF + lane
        var end = self.outputs
        comptime if Self.gated:
            first = half * self.outputs // 2 + panel * HALF + lane
            end = (half + 1) * self.outputs // 2
        var target = self.result.unsafe_offset(row * self.outputs + first)
        if first + W <= end:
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
    ](result: OutMatrices, x: Matrix, weights: PackedMatrix, context: DeviceContext) raises:
        comptime for ROWS in [1, _TILE_ROWS]:
            if (x.dim_size(0) > 2) == (ROWS > 1):
                var products = _Products[weight_type, gated, ROWS](
                    data(result),
                    data(x),
                    data(weights),
                    weights.dim_size(0),
                    weights.dim_size(1),
                    result.dim_size(0),
                    x.dim_size(0),
                    x.dim_size(1),
                    result.dim_size(2),
                )
                var tiles = ceildiv(products.rows, ROWS)
                run_items[target](products, products.parts * products.panels * tiles * HALF, context)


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
    ](result: OutMatrix, sums: Matrices, context: DeviceContext) raises:
        var totals = _Totals(data(result), data(sums), sums.dim_size(0), result.size())
        run_items[target](totals, totals.size, context)


@fieldwise_init
struct _Lookup[weight_type: StaticString](Items):
    var result: FloatPtr  # [tokens, size]
    var ids: IntPtr
    var table: BytePtr  # [panels, panel_bytes]
    var panels: Int
    var panel_bytes: Int
    var media: FloatPtr  # [media_rows, size]
    var media_rows: Int
    var size: Int
    var shift: Int
    var scale: Float32

    @always_inline
    def item(self, index: Int):
        var token, input = divmod(index, self.size)
        var id = Int(self.ids[unsafe_offset=token])
        if -self.media_rows <= id < 0:
            self.result[unsafe_offset=index] = self.media[unsafe_offset=(-1 - id) * self.size + input]
            return
        # Nobody has checked an id that was chosen on the device, perhaps from logits that were not finite.
        id = min(max(id, 0) + self.shift, self.panels * PANEL - 1)
        var strip = Strip.at(self.table, self.panel_bytes, id // PANEL * STRIPS + id % HALF // W)
        comptime for half in range(2):
            if id % PANEL // HALF == half:
                var weights = read_weights[Self.weight_type, half](strip, input // 4)
                self.result[unsafe_offset=index] = weights[input % 4][id % W] * self.scale


@extensibility.register("pipelines_look_up")
struct LookUpOp:
    """`table[ids + shift] * scale`. If it `has_media`, the id -1 - i gives `media[i]`."""

    @staticmethod
    def execute[
        target: StaticString, weight_type: StaticString, shift: Int, scale: Float32, has_media: Bool
    ](
        result: OutMatrix,
        ids: IntVector,
        table: PackedMatrix,
        media: Matrix,
        context: DeviceContext,
    ) raises:
        var lookup = _Lookup[weight_type](
            data(result),
            data(ids),
            data(table),
            table.dim_size(0),
            table.dim_size(1),
            data(media),
            media.dim_size(0) if has_media else 0,
            result.dim_size(1),
            shift,
            scale,
        )
        run_items[target](lookup, result.size(), context)

"""`activation(norm(x) @ weights.T + bias) + residual` as one op, for every weight layout.

A job is a block of rows and a range of panels. It normalizes and rearranges its rows into its own
scratch memory, runs a tile for each strip and few rows, and finishes each tile while it is hot.
"""

import extensibility
from extensibility import InputTensor, OutputTensor
from std.math import align_up, ceildiv
from std.memory import stack_allocation

from .activations import activate
from .common import BytePtr, FloatPtr, Floats, Scratch, TILE_ROWS, W, fetch_nearby, load_up_to, raw
from .common import store_up_to, tile_height
from .crew import Crew, Jobs
from .float_tile import FLOAT_RECORD, float_tile
from .integer_tile import INTEGER_RECORD, INTEGER_ROWS, integer_tile, quantize_block
from .norm import NO_NORM, Norm
from .panels import BLOCK, HALF, PANEL, STRIPS, Strip, is_quantized

comptime BLOCK_BYTES = 256 * 1024
"""A job's rows stay in the second-level cache while the weights stream past."""
comptime MIN_BLOCK_ROWS = 48
"""With fewer rows a job would wait for its weights."""
comptime PREFETCH_BYTES = 4096


@fieldwise_init
struct Product[layout: Int](Jobs):
    comptime QUANTIZED = is_quantized(Self.layout)
    comptime ROWS = INTEGER_ROWS if Self.QUANTIZED else TILE_ROWS
    comptime RECORD = INTEGER_RECORD if Self.QUANTIZED else FLOAT_RECORD

    var result: FloatPtr  # [rows, outputs]
    var x: FloatPtr  # [rows, inputs]
    var weights: BytePtr  # [panels, panel_bytes]
    var bias: Optional[FloatPtr]  # [outputs], twice that if gated
    var residual: Optional[FloatPtr]  # [rows, outputs]
    var norm: Norm
    var activation: Int
    var gated: Bool  # A panel's activated low half multiplies its high half.
    var rows: Int
    var inputs: Int
    var outputs: Int
    var panels: Int
    var panel_bytes: Int
    var threads: Int

    @always_inline
    def cut(self) -> Tuple[Int, Int]:
        """Into how many blocks of rows, and slices of panels, the work is cut."""
        var row_bytes = ceildiv(self.inputs, BLOCK) * Self.RECORD
        var blocks = ceildiv(self.rows, max(BLOCK_BYTES // row_bytes, 2 * MIN_BLOCK_ROWS))
        if self.rows >= MIN_BLOCK_ROWS * self.threads:
            return align_up(blocks, self.threads), 1
        return blocks, min(self.threads, self.panels)

    def job(self, index: Int):
        var blocks, slices = self.cut()
        var block, part = divmod(index, slices)
        var tiles = ceildiv(self.rows, Self.ROWS)
        var first = tiles * block // blocks * Self.ROWS
        var end = min(tiles * (block + 1) // blocks * Self.ROWS, self.rows)
        var panel = self.panels * part // slices
        self._multiply(first, end - first, panel * STRIPS, self.panels * (part + 1) // slices * STRIPS)

    @no_inline
    def _multiply(self, first_row: Int, rows: Int, first_strip: Int, end_strip: Int):
        var blocks = ceildiv(self.inputs, BLOCK)
        var tiles = ceildiv(rows, Self.ROWS)
        var tile_bytes = blocks * Self.ROWS * Self.RECORD
        var scratch = Scratch(tiles * tile_bytes + self.inputs * 4)
        var staged = scratch.start[DType.uint8]()
        var spare = raw[DType.float32](staged.unsafe_offset(tiles * tile_bytes))
        for tile in range(tiles):
            var row = tile * Self.ROWS
            self._stage(staged.unsafe_offset(tile * tile_bytes), spare, first_row + row, rows - row)

        var sums = raw[DType.float32](stack_allocation[2 * W * 16, DType.float32, alignment=64]())
        # One or two rows leave registers for a whole panel. More streams than that read memory slower.
        var count = STRIPS if rows <= 2 else 1
        for strip in range(first_strip, end_strip, count):
            var panel = Int(self.weights) + strip // STRIPS * self.panel_bytes
            # Tiles that share a panel each fetch their part of the next, so memory never idles.
            var sharers = tiles * (STRIPS // count)
            var share = self.panel_bytes // sharers
            var ahead = panel + (PREFETCH_BYTES if sharers == 1 else self.panel_bytes)
            ahead += strip % STRIPS * tiles * share
            for tile in range(tiles):
                var live = min(Self.ROWS, rows - tile * Self.ROWS)
                var height = tile_height[Self.ROWS](live)
                var inputs = staged.unsafe_offset(tile * tile_bytes)
                self._tile(sums, inputs, strip, height, count, ahead + tile * share, share // blocks)
                for s in range(count):
                    var part = sums.unsafe_offset(s * height * 2 * W)
                    self._finish(part, first_row + tile * Self.ROWS, live, strip + s)
        _ = scratch^

    @always_inline
    def _stage(self, target: BytePtr, spare: FloatPtr, first_row: Int, rows: Int):
        """Lays one tile's rows out as [block, row], so that the tile reads them in a line."""
        var height = tile_height[Self.ROWS](rows)
        for r in range(height):
            var source = self.x.unsafe_offset((first_row + min(r, rows - 1)) * self.inputs)
            if self.norm.kind != NO_NORM:
                self.norm.apply(spare, source, self.inputs)
                source = spare
            for start in range(0, self.inputs, BLOCK):
                var values = SIMD[DType.float32, BLOCK](0)
                if start + BLOCK <= self.inputs:
                    values = source.unsafe_load[width=BLOCK](start)
                else:
                    for i in range(self.inputs - start):
                        values[i] = source[unsafe_offset=start + i]
                var record = target.unsafe_offset(((start >> 5) * height + r) * Self.RECORD)
                comptime if Self.QUANTIZED:
                    quantize_block[Self.layout](record, values)
                else:
                    raw[DType.float32](record).unsafe_store(values)

    @no_inline
    def _tile(self, sums: FloatPtr, inputs: BytePtr, strip: Int, height: Int, count: Int, ahead: Int, pace: Int):
        var blocks = ceildiv(self.inputs, BLOCK)
        var first = Strip[Self.layout].at(self.weights, self.panel_bytes, strip)
        comptime for shape in range(6):
            comptime ROWS = 1 + shape % 2 if shape < 4 else (4 if shape == 4 else Self.ROWS)
            comptime COUNT = STRIPS if shape < 2 else 1
            if height == ROWS and count == COUNT:
                comptime if Self.QUANTIZED:
                    integer_tile[Self.layout, ROWS, COUNT](sums, inputs, first, blocks, ahead, pace)
                else:
                    float_tile[Self.layout, ROWS, COUNT](sums, inputs, first, blocks, ahead, pace)
                return

    @no_inline
    def _finish(self, sums: FloatPtr, first_row: Int, rows: Int, strip: Int):
        var panel = strip // STRIPS
        var lane = strip % STRIPS * W
        for half in range(1 if self.gated else 2):
            var column = panel * HALF + lane if self.gated else panel * PANEL + half * HALF + lane
            var room = self.outputs - column
            var bias = Floats(0)
            var factor_bias = Floats(0)
            if self.bias:
                bias = load_up_to(self.bias.value().unsafe_offset(column), room)
                if self.gated:
                    factor_bias = load_up_to(self.bias.value().unsafe_offset(self.outputs + column), room)
            for r in range(rows):
                var value = activate(sums.unsafe_load[width=W]((2 * r + half) * W) + bias, self.activation)
                if self.gated:
                    value *= sums.unsafe_load[width=W]((2 * r + 1) * W) + factor_bias
                var at = (first_row + r) * self.outputs + column
                if self.residual:
                    value += load_up_to(self.residual.value().unsafe_offset(at), room)
                    fetch_nearby(Int(self.residual.value().unsafe_offset(at + PANEL)))
                store_up_to(self.result.unsafe_offset(at), value, room)


@extensibility.register("pipelines_linear")
struct LinearOp:
    @staticmethod
    def execute[
        layout: Int, norm: Int, eps: Float32, biased: Bool, activation: Int, gated: Bool, adds: Bool
    ](
        result: OutputTensor[dtype=DType.float32, rank=2, ...],
        x: InputTensor[dtype=DType.float32, rank=2, ...],
        weights: InputTensor[dtype=DType.uint8, rank=2, ...],
        # An op has no optional inputs: those of these three that are not used hold anything.
        norm_weights: InputTensor[dtype=DType.float32, rank=2, ...],
        bias: InputTensor[dtype=DType.float32, rank=2, ...],
        residual: InputTensor[dtype=DType.float32, rank=2, ...],
        crew: InputTensor[dtype=DType.int64, rank=1, ...],
    ):
        var product = Product[layout](
            raw[DType.float32](result.unsafe_ptr()),
            raw[DType.float32](x.unsafe_ptr()),
            raw[DType.uint8](weights.unsafe_ptr()),
            Optional(raw[DType.float32](bias.unsafe_ptr())) if biased else None,
            Optional(raw[DType.float32](residual.unsafe_ptr())) if adds else None,
            Norm(norm, raw[DType.float32](norm_weights.unsafe_ptr()), eps),
            activation,
            gated,
            x.dim_size(0),
            x.dim_size(1),
            result.dim_size(1),
            weights.dim_size(0),
            weights.dim_size(1),
            Crew(crew).threads,
        )
        var blocks, slices = product.cut()
        Crew(crew).run(product, blocks * slices)

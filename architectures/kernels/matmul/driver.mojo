"""`activation(norm(x) @ weights.T + bias) * scale + residual`, for every weight type.

A panel is 32 outputs' weights, and a tile is the few rows and outputs whose sums fit in registers.
Rows are first staged: normalized and rearranged into a thread's own memory. Then a tile runs for each
strip and few rows, and is finished while it is hot.
"""

from std.benchmark import keep
from std.math import align_up, ceildiv

from ..common import Prefetch, BytePtr, FloatPtr, READS_RUNS, W, clear, copy, nth_height, on_stack, raw, tile_height
from ..norm import NO_NORM, Norm
from ..routing import Group
from ..weights.blocks import Packed
from ..weights.dots import SHORT_SUMS
from ..weights.formats import BLOCK, SEGMENT_BLOCKS, format_of
from ..weights.panels import PANEL, STRIPS, Strip
from ..weights.rounding import Record, round_blocks
from .cuts import MOST_ROWS, Shape
from .epilogue import Epilogue
from .float_tile import FLOAT_RECORD, FLOAT_ROWS, FLOAT_RUNS, PAIRS_PANELS, float_tile
from .integer_tile import integer_rows, integer_runs, integer_tile
from .unpacked import UNPACKED_BLOCKS, UNPACKED_WORDS, Unpacked

comptime NEAR_BYTES = 4096
comptime FAR_BYTES = 16384
"""How far ahead weights are fetched: into the first-level cache, and into the second."""
comptime WINDOW_BYTES = 96 * 1024
"""Or, where the processor `READS_RUNS`, about so far. Each run is then a few pages long."""


@no_inline
def _unpacked_tile(
    sums: FloatPtr, inputs: BytePtr, weights: Unpacked, spans: Int, height: Int, adds: Bool, ahead: Prefetch
):
    comptime for shape in range(4):
        comptime ROWS = nth_height[integer_rows(weights.FORMAT)](shape)
        if height == ROWS:
            integer_tile[ROWS, 1](sums, inputs, weights, spans, adds, ahead)


@fieldwise_init
struct Matmul[weight_type: StaticString](ImplicitlyCopyable):
    comptime FORMAT = format_of[Self.weight_type]()
    comptime QUANTIZED = Self.FORMAT.quantized
    comptime SPAN = Self.FORMAT.span
    comptime ROWS = integer_rows(Self.FORMAT) if Self.QUANTIZED else FLOAT_ROWS
    comptime RECORD = Record[Self.FORMAT].BYTES if Self.QUANTIZED else FLOAT_RECORD
    comptime LINES = ceildiv(Self.FORMAT.cache_lines(), STRIPS)  # Of a strip's block
    comptime PAIRS = PAIRS_PANELS and not Self.QUANTIZED
    comptime UNPACKS = Self.QUANTIZED and not Self.FORMAT.is_int16
    # AVX2 unpacks beside its multiplying, so it takes many tiles to repay a pass for that. Q8_0 is bytes already.
    comptime MOST_PACKED_ROWS = Self.ROWS * ((8 if Self.weight_type == "q8_0" else 3) if SHORT_SUMS else 1)

    var x: FloatPtr  # [rows, inputs]
    var weights: BytePtr  # [panels, panel_bytes]
    var norm: Norm
    var epilogue: Epilogue
    var rows: Int
    var inputs: Int
    var panels: Int
    var panel_bytes: Int

    @always_inline
    def spans(self) -> Int:
        return ceildiv(self.inputs, Self.SPAN * BLOCK)

    @always_inline
    def blocks(self) -> Int:
        return self.spans() * Self.SPAN

    @always_inline
    def row_bytes(self) -> Int:
        """Of a staged row."""
        return self.blocks() * Self.RECORD

    @always_inline
    def padded_inputs(self) -> Int:
        return self.blocks() * BLOCK

    @always_inline
    def address_of(self, panel: Int) -> Int:
        return Int(self.weights) + panel * self.panel_bytes

    @always_inline
    def shape(self) -> Shape:
        return Shape(self.panels, self.blocks(), Self.ROWS, self.row_bytes(), Self.QUANTIZED)

    @always_inline
    def of_expert(self, group: Group) -> Self:
        """From the matmul of expert 0."""
        var matmul = self
        var biases = self.epilogue.outputs * (2 if self.epilogue.gated else 1)
        matmul.weights = self.weights.unsafe_offset(group.expert * self.panels * self.panel_bytes)
        matmul.epilogue.bias = self.epilogue.bias.unsafe_offset(group.expert * biases)
        matmul.rows = group.rows
        return matmul

    @always_inline
    def staged_bytes(self, rows: Int) -> Int:
        """Whole tiles, then one spare row of floats."""
        return align_up(align_up(rows, Self.ROWS) * self.row_bytes(), 64) + self.padded_inputs() * 4

    @always_inline
    def stage(self, staged: BytePtr, first_row: Int, rows: Int):
        var spare = raw[DType.float32](staged.unsafe_offset(self.staged_bytes(rows) - self.padded_inputs() * 4))
        for row in range(0, rows, Self.ROWS):
            var source = self.x.unsafe_offset((first_row + row) * self.inputs)
            self.stage_tile(staged.unsafe_offset(row * self.row_bytes()), spare, source, rows - row)

    @no_inline
    def stage_tile(self, target: BytePtr, spare: FloatPtr, x: FloatPtr, rows: Int):
        """Lays one tile's rows out as [block, row], so that the tile reads them in a line."""
        clear(spare.unsafe_offset(self.inputs), self.padded_inputs() - self.inputs)
        var height = tile_height[Self.ROWS](rows)
        for r in range(height):
            var source = x.unsafe_offset(min(r, rows - 1) * self.inputs)
            if self.norm.kind != NO_NORM:
                self.norm.apply(spare, source, self.inputs)
                source = spare
            elif self.inputs % (Self.SPAN * BLOCK):
                copy(spare, source, self.inputs)
                source = spare
            self.stage_blocks(target.unsafe_offset(r * Self.RECORD), height, source, self.blocks())

    @always_inline
    def prefetch_start(self, panel: Int):
        """What `stream` will read before its own prefetches catch up. In runs, the last matrix's end has fetched it."""
        comptime if not READS_RUNS:
            var is_near = self._fetches_near()
            var start = Prefetch(self.address_of(panel), 0, is_near)
            start.fetch(start.address, NEAR_BYTES if is_near else FAR_BYTES)

    @no_inline
    def stream(self, staged: BytePtr, panel: Int, low: Int, high: Int, then: Int):
        """A single tile is bound by memory. The thread reads these panels in turn, and `then` from that address."""
        comptime if READS_RUNS:
            self._stream_in_runs(staged, panel, low, high, then)
        else:
            var lead = NEAR_BYTES if self._fetches_near() else FAR_BYTES
            if STRIPS > 1 and self.rows > 2:  # A panel's first strip reads lines from all of it.
                lead += self.panel_bytes
            self._stream_in_line(staged, panel, panel + 1, panel * self.panel_bytes + lead, self._fetches_near())

    @no_inline
    def multiply_run(self, staged: BytePtr, first_row: Int, rows: Int, low: Int, high: Int, then: Int):
        """Staged rows times a short run of panels. The next run starts at `then`, which may lie outside this matrix."""
        if self.rows <= Self.ROWS:
            comptime if READS_RUNS:
                for panel in range(low, high):
                    self._stream_in_runs(staged, panel, low, high, self.address_of(then))
            else:
                var lead = min(ceildiv(FAR_BYTES, self.panel_bytes), high - low)
                self._stream_in_line(staged, low, high - lead, (low + lead) * self.panel_bytes, False)
                self._stream_in_line(staged, high - lead, high, then * self.panel_bytes, False)
            return
        comptime STEP = 2 if Self.PAIRS else 1
        for panel in range(low, high, STEP):
            var end = min(panel + STEP, high)
            self.multiply(staged, first_row, rows, panel, end - panel, end if end < high else then)

    @no_inline
    def multiply(self, staged: BytePtr, first_row: Int, rows: Int, panel: Int, panels: Int, next_panel: Int):
        """Staged rows times one panel, or two where tiles take pairs."""
        comptime if Self.UNPACKS:
            if rows > Self.MOST_PACKED_ROWS:
                self._multiply_unpacked(staged, first_row, rows, panel, next_panel)
                return
        self._multiply_packed(staged, first_row, rows, panel, panels, next_panel)

    @no_inline
    def multiply_segment(self, sums: FloatPtr, staged: BytePtr, panel: Int, segment: Int):
        """For a single tile, fills [STRIPS, height, 2, W] from one segment of the inputs."""
        var height = tile_height[Self.ROWS](self.rows)
        var first_block = segment * SEGMENT_BLOCKS
        var blocks = min(SEGMENT_BLOCKS, self.blocks() - first_block)
        var inputs = staged.unsafe_offset(first_block * height * Self.RECORD)
        comptime SPAN_BYTES = Self.FORMAT.span_bytes
        comptime SEGMENT_BYTES = SEGMENT_BLOCKS // Self.SPAN * SPAN_BYTES  # Of one output
        var start = Strip.at(self.weights, self.panel_bytes, panel * STRIPS).after(segment * SEGMENT_BYTES)
        var ahead = Prefetch(Int(start.after(SEGMENT_BYTES).panel), self.panel_bytes // self.blocks(), False)
        comptime for s in range(STRIPS):
            self._sum(sums.unsafe_offset(s * height * 2 * W), inputs, height, start.beside[s](), 1, blocks, ahead)

    @no_inline
    def finish_segments(self, sums: FloatPtr, stride: Int, panel: Int):
        """Adds the sums of a panel's later segments, which lie `stride` apart, to the first one's."""
        var height = tile_height[Self.ROWS](self.rows)
        for segment in range(1, self.shape().segments()):
            for i in range(0, height * PANEL, W):
                sums.unsafe_store(i, sums.unsafe_load[width=W](i) + sums.unsafe_load[width=W](segment * stride + i))
        for s in range(STRIPS):
            self.epilogue.finish(sums.unsafe_offset(s * height * 2 * W), 0, self.rows, panel * STRIPS + s)

    @staticmethod
    @always_inline
    def stage_blocks(target: BytePtr, height: Int, source: FloatPtr, blocks: Int):
        """Whole spans of one row, into its records in a tile of this height."""
        comptime if Self.QUANTIZED:
            round_blocks[Self.FORMAT](target, height * Self.RECORD, source, blocks)
        else:
            for block in range(blocks):
                var record = raw[DType.float32](target.unsafe_offset(block * height * Self.RECORD))
                record.unsafe_store(source.unsafe_load[width=BLOCK](block * BLOCK))

    @always_inline
    def _stream_in_line(self, staged: BytePtr, low: Int, high: Int, fetched: Int, once: Bool):
        """Meanwhile fetches as many bytes as it reads, from this offset in the weights."""
        self._stream(staged, low, high, Prefetch(Int(self.weights) + fetched, 0, once), self.panel_bytes)

    @always_inline
    def _stream_in_runs(self, staged: BytePtr, panel: Int, low: Int, high: Int, then: Int):
        """The panels are taken in windows. While one is read, the next is fetched as several runs side by side."""
        comptime RUNS = integer_runs(Self.LINES) if Self.QUANTIZED else FLOAT_RUNS
        var most = max(WINDOW_BYTES // self.panel_bytes, 1)
        var first = panel - (panel - low) % most
        var end = min(first + most, high)
        var stride = ceildiv((end - first if end == high else min(most, high - end)) * self.panel_bytes, RUNS)
        var each = ceildiv(stride, end - first)
        var start = (then if end == high else self.address_of(end)) + (panel - first) * each
        self._stream(staged, panel, panel + 1, Prefetch(start, 0, False, stride), each)

    @always_inline
    def _stream(self, staged: BytePtr, low: Int, high: Int, var ahead: Prefetch, fetched_for_panel: Int):
        # One or two rows leave registers for a whole panel.
        var count = STRIPS if self.rows <= 2 else 1
        var share = fetched_for_panel * count // STRIPS
        ahead.pace = ceildiv(share, self.blocks())
        for strip in range(low * STRIPS, high * STRIPS, count):
            self._tile(staged, 0, self.rows, strip, count, ahead)
            ahead.address += share

    @always_inline
    def _fetches_near(self) -> Bool:
        """The more work a line takes, the less the processor foresees. Our own requests then reach the memory's speed
        only from further ahead, and into the second-level cache."""
        return not Self.QUANTIZED and self.rows <= 2

    @always_inline
    def _multiply_packed(self, staged: BytePtr, first_row: Int, rows: Int, panel: Int, panels: Int, next_panel: Int):
        var count = panels if Self.PAIRS else 1
        # Tiles that share these panels each fetch their part of the next, so memory never idles.
        var share = count * self.panel_bytes // (ceildiv(rows, Self.ROWS) * STRIPS)
        var pace = share // self.blocks()
        var ahead = Prefetch(self.address_of(next_panel), pace, False)
        for strip in range(panel * STRIPS, (panel + panels) * STRIPS, count):
            var inputs = staged
            for row in range(first_row, first_row + rows, Self.ROWS):
                var live = min(Self.ROWS, first_row + rows - row)
                self.epilogue.prefetch(row, live, panel, panels)
                self._tile(inputs, row, live, strip, count, ahead)
                inputs = inputs.unsafe_offset(Self.ROWS * self.row_bytes())
                ahead.address += share

    @always_inline
    def _multiply_unpacked(self, staged: BytePtr, first_row: Int, rows: Int, panel: Int, next_panel: Int):
        """Unpacks a part of a strip, runs every tile over that, and goes on to the next part."""
        var sums = on_stack[DType.float32, MOST_ROWS * 2 * W]()
        var memory = on_stack[DType.uint32, UNPACKED_WORDS]()
        var unpacked = Unpacked[Self.FORMAT](memory)
        var spans = self.spans()
        var step = UNPACKED_BLOCKS // SEGMENT_BLOCKS * SEGMENT_BLOCKS // Self.SPAN
        var pace = ceildiv(self.panel_bytes, ceildiv(rows, Self.ROWS) * STRIPS * self.blocks())
        var ahead = Prefetch(self.address_of(next_panel), pace, False)
        for strip in range(panel * STRIPS, (panel + 1) * STRIPS):
            var packed = Packed[Self.weight_type](Strip.at(self.weights, self.panel_bytes, strip))
            var first = 0
            while first < spans:
                var is_last = (spans - first) * Self.SPAN <= UNPACKED_BLOCKS
                var count = spans - first if is_last else step
                unpacked.fill(packed.span[0](first), count)
                for row in range(0, rows, Self.ROWS):
                    var live = min(Self.ROWS, rows - row)
                    var height = tile_height[Self.ROWS](live)
                    var tile_sums = sums.unsafe_offset(row * 2 * W)
                    var inputs = staged.unsafe_offset(row * self.row_bytes() + first * Self.SPAN * height * Self.RECORD)
                    if is_last:
                        self.epilogue.prefetch(first_row + row, live, panel, 1)
                    _unpacked_tile(tile_sums, inputs, unpacked, count, height, first > 0, ahead)
                    ahead.address += pace * count * Self.SPAN
                    if is_last:
                        self.epilogue.finish(tile_sums, first_row + row, live, strip)
                first += count

    @always_inline
    def _tile(self, inputs: BytePtr, first_row: Int, rows: Int, strip: Int, count: Int, ahead: Prefetch):
        """Computes and finishes `count` strips for one tile of rows."""
        var sums = on_stack[DType.float32, 2 * W * 16]()
        var height = tile_height[Self.ROWS](rows)
        self._sum(sums, inputs, height, Strip.at(self.weights, self.panel_bytes, strip), count, self.blocks(), ahead)
        for s in range(count):
            self.epilogue.finish(sums.unsafe_offset(s * height * 2 * W), first_row, rows, strip + s)
        keep(sums)

    @staticmethod
    @no_inline
    def _sum(sums: FloatPtr, inputs: BytePtr, height: Int, first: Strip, count: Int, blocks: Int, ahead: Prefetch):
        comptime for shape in range(8 if Self.PAIRS else (6 if STRIPS > 1 else 4)):
            comptime ROWS = nth_height[Self.ROWS](shape % 4)
            comptime COUNT = 1 if shape < 4 else max(STRIPS, 2)
            if height == ROWS and count == COUNT:
                comptime if Self.QUANTIZED:
                    var packed = Packed[Self.weight_type](first)
                    comptime IS_SHARED = ROWS == Self.ROWS and not Self.UNPACKS  # Other tiles fetch their parts too.
                    comptime LINES = 0 if IS_SHARED else Self.LINES
                    integer_tile[ROWS, COUNT, LINES](sums, inputs, packed, blocks // Self.SPAN, False, ahead)
                else:
                    float_tile[Self.weight_type, ROWS, COUNT](sums, inputs, first, blocks, ahead)

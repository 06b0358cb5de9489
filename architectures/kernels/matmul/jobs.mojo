"""The jobs of a matmul, in one of three ways.

| Rows | Each thread takes |
|---|---|
| One tile | A share of the weights: see `matmul/streams.mojo` |
| Many for each thread | `Parts`, whose rows it stages itself |
| Otherwise | Tiles to stage for all, and then an even stretch of a `PanelQueue` |
"""

from std.atomic import Atomic

from ..common import BytePtr, Scratch, copy
from ..routing import ChoicePtr
from ..threads.lookahead import Region
from ..threads.pool import Jobs, Ranges, ThreadPool
from ..threads.sharing import Assignment, NUMBER_WORK, part
from .cuts import PanelQueue, Parts
from .driver import Matmul
from .streams import stream_in_shares

comptime _COUNTER_BYTES = 128
"""No two parts' counters share a cache line."""


@fieldwise_init
struct _OwnParts[weight_type: StaticString](Jobs):
    """Threads never keep quite the same pace, so each at last joins its neighbour's last part, from the far end."""

    var matmul: Matmul[Self.weight_type]
    var parts: Parts
    var counters: BytePtr

    @always_inline
    def taken(self, number: Int) -> Pointer[Atomic[Int64], MutUntrackedOrigin]:
        """How many of a part's panels have been claimed, from either end."""
        var address = Int(self.counters) + number * _COUNTER_BYTES
        return Pointer[Atomic[Int64], MutUntrackedOrigin](unsafe_from_address=address)

    def job(self, index: Int):
        var joins = index >= self.parts.count()
        var number = self.parts.count() - self.parts.threads + (index + 1) % self.parts.threads if joins else index
        var block, slice = divmod(number, self.parts.slices)
        var low, high = part(self.matmul.panels, slice, self.parts.slices)
        var all = high - low
        if joins and Int(self.taken(number)[].load()) >= all:
            return
        var first_row, rows = self.matmul.shape().rows_of_block(self.matmul.rows, block, self.parts.blocks)
        var scratch = Scratch(self.matmul.staged_bytes(rows))
        self.matmul.stage(scratch.start[DType.uint8](), first_row, rows)

        var left = all
        var done = 0
        while left > 0:
            # Two threads end together only if their last steps are short.
            var alone = left + done == all
            var wanted = 2 if Matmul[Self.weight_type].PAIRS and (alone or left > 2) else 1
            left = all - Int(self.taken(number)[].fetch_add(Int64(wanted)))
            if left <= 0:
                break
            var panels = min(wanted, left)
            var panel = high - done - panels if joins else low + done
            var next_panel = panel - panels if joins else panel + panels
            self.matmul.multiply(scratch.start[DType.uint8](), first_row, rows, panel, panels, next_panel)
            done += panels
            left -= panels
        _ = scratch^


@fieldwise_init
struct Block[weight_type: StaticString](ImplicitlyCopyable):
    """Some of a matmul's rows."""

    var matmul: Matmul[Self.weight_type]
    var first_row: Int
    var rows: Int
    var tokens: Optional[ChoicePtr]  # If set, the row of `x` that each stands for


@fieldwise_init
struct _Tile(TrivialRegisterPassable):
    var block: Int
    var row: Int  # Within the block


struct _SharedBlocks[weight_type: StaticString](Jobs, Ranges):
    """Its ranges are of tiles, to stage. Its jobs then multiply."""

    var blocks: List[Block[Self.weight_type]]
    var queue: PanelQueue
    var tiles: List[_Tile]
    var first_tiles: List[Int]  # Of each block
    var memory: Scratch
    var staged: BytePtr

    def __init__(out self, var blocks: List[Block[Self.weight_type]], threads: ThreadPool):
        var shape = blocks[0].matmul.shape()
        var rows = List[Int](capacity=len(blocks))
        self.tiles = List[_Tile](capacity=len(blocks) * shape.tiles(blocks[0].rows))
        self.first_tiles = List[Int](capacity=len(blocks))
        for number in range(len(blocks)):
            rows.append(blocks[number].rows)
            self.first_tiles.append(len(self.tiles))
            for row in range(0, blocks[number].rows, shape.tile_rows):
                self.tiles.append(_Tile(number, row))
        self.blocks = blocks^
        self.queue = PanelQueue(shape, rows, threads.sharing)
        self.memory = Scratch(len(self.tiles) * shape.tile_rows * shape.row_bytes)
        self.staged = self.memory.start[DType.uint8]()

    @always_inline
    def _staged(self, tile: Int) -> BytePtr:
        return self.staged.unsafe_offset(tile * self.queue.shape.tile_rows * self.queue.shape.row_bytes)

    def run(self, first: Int, end: Int):
        comptime ROWS = Matmul[Self.weight_type].ROWS
        var inputs = self.blocks[0].matmul.inputs
        var scratch = Scratch((ROWS * inputs + self.blocks[0].matmul.padded_inputs()) * 4)
        var gathered = scratch.start[DType.float32]()
        var spare = gathered.unsafe_offset(ROWS * inputs)
        for number in range(first, end):
            var tile = self.tiles[number]
            ref block = self.blocks[tile.block]
            var rows = min(ROWS, block.rows - tile.row)
            var source = block.matmul.x.unsafe_offset((block.first_row + tile.row) * inputs)
            if block.tokens:
                source = gathered
                for r in range(rows):
                    var token = Int(block.tokens.value()[unsafe_offset=tile.row + r].number)
                    copy(gathered.unsafe_offset(r * inputs), block.matmul.x.unsafe_offset(token * inputs), inputs)
            block.matmul.stage_tile(self._staged(number), spare, source, rows)
        _ = scratch^

    def job(self, index: Int):
        for number in range(len(self.blocks)):
            var first, end = self.queue.tiles(index, number)
            var tiles = self.queue.shape.tiles(self.blocks[number].rows) if first < end else 0
            while first < end:
                var panel, tile = divmod(first, tiles)
                var panels = (end - first) // tiles if tile == 0 else 0
                var count = tiles if panels else min(tiles - tile, end - first)
                self._multiply(number, tile, count, panel, max(panels, 1))
                first += count * max(panels, 1)

    @always_inline
    def _multiply(self, number: Int, tile: Int, tiles: Int, panel: Int, panels: Int):
        comptime ROWS = Matmul[Self.weight_type].ROWS
        ref block = self.blocks[number]
        var staged = self._staged(self.first_tiles[number] + tile)
        var rows = min(tiles * ROWS, block.rows - tile * ROWS)
        block.matmul.multiply_run(staged, block.first_row + tile * ROWS, rows, panel, panel + panels, panel + panels)


@no_inline
def multiply_blocks[weight_type: StaticString](var blocks: List[Block[weight_type]], threads: ThreadPool):
    """They may have different weights, of one shape."""
    var tile_work = blocks[0].matmul.inputs * min(blocks[0].rows, Matmul[weight_type].ROWS) * NUMBER_WORK
    var shared = _SharedBlocks(blocks^, threads)
    threads.run_ranges(shared, len(shared.tiles), tile_work)
    threads.run(shared, shared.queue.assignment)


@no_inline
def run_matmul[weight_type: StaticString](matmul: Matmul[weight_type], threads: ThreadPool):
    if 0 < matmul.rows <= Matmul[weight_type].ROWS:
        stream_in_shares(matmul, threads)
        return
    threads.note_matrix(Region.nothing(), looks_ahead=False)
    if not matmul.rows:
        return
    var shape = matmul.shape()
    var parts = Parts(shape, matmul.rows, threads.sharing)
    if parts.are_even:
        var counters = Scratch(parts.count() * _COUNTER_BYTES)
        var own = _OwnParts(matmul, parts, counters.start[DType.uint8]())
        for number in range(parts.count()):
            own.taken(number).unsafe_write(Atomic[Int64](0))
        threads.run(own, Assignment(parts.count() + parts.threads, parts.threads))
        _ = counters^
        return
    var blocks = List[Block[weight_type]]()
    var first_row = 0
    for rows in shape.shared_blocks(matmul.rows):
        blocks.append(Block(matmul, first_row, rows, None))
        first_row += rows
    multiply_blocks(blocks^, threads)

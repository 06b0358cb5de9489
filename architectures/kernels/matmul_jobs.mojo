"""How a matmul is cut into jobs.

A part is a block of rows and a slice of the panels, and each has a job. Threads never keep quite the
same pace, so one that runs out of parts joins another's from the far end.
"""

from std.atomic import Atomic
from std.math import align_up, ceildiv

from .common import BytePtr, Scratch
from .lookahead import Region
from .streams import stream_in_shares
from .threads import ThreadPool, Jobs
from .matmul import MOST_ROWS, Matmul

comptime BLOCK_BYTES = 256 * 1024
"""A job's rows stay in the second-level cache while the weights stream past."""
comptime MIN_BLOCK_ROWS = 48
"""With fewer rows a job would wait for its weights."""
comptime _COUNTER_BYTES = 128
"""No two parts' counters share a cache line."""


@always_inline
def block_rows(row_bytes: Int) -> Int:
    """The most rows for one job."""
    return min(max(BLOCK_BYTES // row_bytes, 2 * MIN_BLOCK_ROWS), MOST_ROWS)


@fieldwise_init
struct _Parts[weight_type: StaticString](Jobs):
    var matmul: Matmul[Self.weight_type]
    var blocks: Int
    var slices: Int
    var counters: BytePtr

    @always_inline
    def taken(self, part: Int) -> Pointer[Atomic[Int64], MutUntrackedOrigin]:
        """How many of a part's panels have been claimed, from either end."""
        var address = Int(self.counters) + part * _COUNTER_BYTES
        return Pointer[Atomic[Int64], MutUntrackedOrigin](unsafe_from_address=address)

    def job(self, index: Int):
        """The jobs beyond the parts join those that were begun last."""
        comptime ROWS = Matmul[Self.weight_type].ROWS
        var parts = self.blocks * self.slices
        var joins = index >= parts
        var part = 2 * parts - 1 - index if joins else index
        var block, slice = divmod(part, self.slices)
        var low = self.matmul.panels * slice // self.slices
        var high = self.matmul.panels * (slice + 1) // self.slices
        if joins and Int(self.taken(part)[].load()) >= high - low:
            return
        var tiles = ceildiv(self.matmul.rows, ROWS)
        var first_row = tiles * block // self.blocks * ROWS
        var rows = min(tiles * (block + 1) // self.blocks * ROWS, self.matmul.rows) - first_row
        var scratch = Scratch(self.matmul.staged_bytes(rows))
        self.matmul.stage(scratch.start[DType.uint8](), first_row, rows)

        var left = high - low
        var done = 0
        while left > 0:
            # Two threads end together only if their last steps are short.
            var alone = left + done == high - low
            var wanted = 2 if Matmul[Self.weight_type].PAIRS and (alone or left > 2) else 1
            left = high - low - Int(self.taken(part)[].fetch_add(Int64(wanted)))
            if left <= 0:
                break
            var panels = min(wanted, left)
            var panel = high - done - panels if joins else low + done
            var next_panel = panel - panels if joins else panel + panels
            self.matmul.multiply(scratch.start[DType.uint8](), first_row, rows, panel, panels, next_panel)
            done += panels
            left -= panels
        _ = scratch^


@no_inline
def run_matmul[weight_type: StaticString](matmul: Matmul[weight_type], threads: ThreadPool):
    var streams = matmul.rows <= Matmul[weight_type].ROWS
    threads.note_matrix(Region(Int(matmul.weights), matmul.panels * matmul.panel_bytes), looks_ahead=streams)
    if streams:
        if matmul.rows:
            stream_in_shares(matmul, threads)
        return
    var slices = min(threads.size, matmul.panels)
    var blocks = ceildiv(matmul.rows, block_rows(matmul.row_bytes()))
    if matmul.rows >= MIN_BLOCK_ROWS * threads.size:
        blocks = align_up(blocks, threads.size)
        slices = 1
    var count = blocks * slices
    var counters = Scratch(count * _COUNTER_BYTES)
    var parts = _Parts(matmul, blocks, slices, counters.start[DType.uint8]())
    for part in range(count):
        parts.taken(part).unsafe_write(Atomic[Int64](0))
    threads.run(parts, count + min(count, threads.size))
    _ = counters^

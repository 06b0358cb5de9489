"""A mixture of experts with little traffic between threads, for as long as its jobs are enough for them.

A token is staged once, and copied into the tiles of its experts. The first matmul leaves its results staged for the
second. That one is shared out by columns, and each job goes through the experts in order: so a token's results are
added in one order, whatever the batch, and never lie in memory one by one.
"""

from std.math import align_up

from ..common import BytePtr, FloatPtr, Scratch, W, clear, raw, tile_height
from ..matmul.cuts import ExpertSlices
from ..matmul.driver import Matmul
from ..routing import ChoicePtr, Group
from ..threads.lookahead import Region
from ..threads.pool import Jobs, Ranges, ThreadPool
from ..threads.sharing import NUMBER_WORK
from ..weights.formats import BLOCK
from ..weights.panels import HALF, PANEL


@fieldwise_init
struct _Tokens[weight_type: StaticString](Ranges):
    """Stages each token."""

    var up: Matmul[Self.weight_type]
    var staged: BytePtr  # [tokens, blocks] records

    def run(self, first: Int, end: Int):
        var blocks = self.up.blocks()
        var scratch = Scratch(blocks * BLOCK * 4)
        var normalized = scratch.start[DType.float32]()
        clear(normalized, blocks * BLOCK)
        for token in range(first, end):
            self.up.norm.apply(normalized, self.up.x.unsafe_offset(token * self.up.inputs), self.up.inputs)
            self.up.stage_blocks(self.staged.unsafe_offset(token * self.up.row_bytes()), 1, normalized, blocks)
        _ = scratch^


@fieldwise_init
struct _Groups(ImplicitlyCopyable):
    var groups: Pointer[Group, MutUntrackedOrigin]
    var count: Int
    var tokens: ChoicePtr
    var inner: Pointer[BytePtr, MutUntrackedOrigin]  # Each group's staged rows for the second matmul

    @always_inline
    def __getitem__(self, index: Int) -> Group:
        return self.groups[unsafe_offset=index]


@fieldwise_init
struct _Up[up_type: StaticString, down_type: StaticString](Jobs):
    """A part is a group and a slice of the outputs. A slice is whole spans, so that it can be staged alone."""

    var up: Matmul[Self.up_type]
    var down: Matmul[Self.down_type]
    var groups: _Groups
    var staged: BytePtr
    var slices: Int
    var jobs: Int

    def job(self, index: Int):
        var parts = self.groups.count * self.slices
        var end = parts * (index + 1) // self.jobs
        for part in range(parts * index // self.jobs, end):
            self._run(part, min(part + 1, end - 1))

    @always_inline
    def _first_block(self, slice: Int) -> Int:
        return self.down.spans() * slice // self.slices * self.down.SPAN

    @no_inline
    def _run(self, part: Int, next_part: Int):
        comptime PANELS = BLOCK // HALF  # That fill a block
        var number, slice = divmod(part, self.slices)
        var group = self.groups[number]
        var first_block = self._first_block(slice)
        var blocks = self._first_block(slice + 1) - first_block
        var width = blocks * BLOCK
        var up = self.up.of_expert(group)
        var scratch = Scratch(group.rows * width * 4 + up.staged_bytes(group.rows))
        var inner = scratch.start[DType.float32]()
        var staged = raw[DType.uint8](inner.unsafe_offset(group.rows * width))
        if first_block * BLOCK + width > self.down.inputs:
            clear(inner, group.rows * width)
        self._gather(staged, group)

        up.epilogue.result = inner.unsafe_offset(-first_block * BLOCK)
        up.epilogue.stride = width
        var low = first_block * PANELS
        var next_number, next_slice = divmod(next_part, self.slices)
        var experts_on = self.groups[next_number].expert - group.expert
        var then = experts_on * up.panels + self._first_block(next_slice) * PANELS
        up.multiply_run(staged, 0, up.rows, low, min(low + blocks * PANELS, up.panels), then)

        for row in range(0, group.rows, self.down.ROWS):
            var height = tile_height[Matmul[Self.down_type].ROWS](group.rows - row)
            var tile = self.groups.inner[unsafe_offset=number].unsafe_offset(row * self.down.row_bytes())
            for r in range(height):
                var source = inner.unsafe_offset(min(row + r, group.rows - 1) * width)
                var target = tile.unsafe_offset((first_block * height + r) * self.down.RECORD)
                self.down.stage_blocks(target, height, source, blocks)
        _ = scratch^

    @no_inline
    def _gather(self, staged: BytePtr, group: Group):
        """Copies the group's staged tokens into tiles."""
        comptime RECORD = Matmul[Self.up_type].RECORD
        var row_bytes = self.up.row_bytes()
        for row in range(0, group.rows, self.up.ROWS):
            var height = tile_height[Matmul[Self.up_type].ROWS](group.rows - row)
            for r in range(height):
                var token = self.groups.tokens[unsafe_offset=group.first + min(row + r, group.rows - 1)].number
                var source = self.staged.unsafe_offset(Int(token) * row_bytes)
                var target = staged.unsafe_offset(row * row_bytes + r * RECORD)
                for at in range(0, row_bytes, RECORD):
                    comptime for i in range(0, RECORD, 16):
                        target.unsafe_store(at * height + i, source.unsafe_load[width=16](at + i))


@fieldwise_init
struct _Down[weight_type: StaticString](Jobs):
    var down: Matmul[Self.weight_type]
    var groups: _Groups
    var slices: Int

    def job(self, index: Int):
        var low = self.down.panels * index // self.slices
        var high = self.down.panels * (index + 1) // self.slices
        var width = (high - low) * PANEL
        var scratch = Scratch(self.down.rows * width * 4)
        var sums = scratch.start[DType.float32]()
        clear(sums, self.down.rows * width)
        for number in range(self.groups.count):
            var group = self.groups[number]
            var down = self.down.of_expert(group)
            down.epilogue.result = sums.unsafe_offset(-low * PANEL)
            down.epilogue.stride = width
            down.epilogue.tokens = self.groups.tokens.unsafe_offset(group.first)
            var experts_on = self.groups[min(number + 1, self.groups.count - 1)].expert - group.expert
            var staged = self.groups.inner[unsafe_offset=number]
            down.multiply_run(staged, 0, down.rows, low, high, experts_on * down.panels + low)
        self._write(sums, low * PANEL, width)
        _ = scratch^

    @always_inline
    def _write(self, sums: FloatPtr, first_column: Int, width: Int):
        var end = self.down.epilogue
        var columns = min(width, end.outputs - first_column)
        for token in range(self.down.rows):
            for i in range(0, columns, W):
                end.finish_experts(sums.unsafe_load[width=W](token * width + i), token, first_column + i)


@no_inline
def run_fused[
    up_type: StaticString, down_type: StaticString
](
    up: Matmul[up_type],
    down: Matmul[down_type],
    found: List[Group],
    by_expert: ChoicePtr,
    chosen: Int,
    cut: ExpertSlices,
    threads: ThreadPool,
):
    var tokens = up.rows
    var memory = Scratch(tokens * up.row_bytes())
    var staged = memory.start[DType.uint8]()
    threads.run_ranges(_Tokens(up, staged), tokens, up.inputs * NUMBER_WORK)

    var inner_memory = Scratch((tokens * chosen + len(found) * down.ROWS) * down.row_bytes())
    var inner = List[BytePtr](capacity=len(found))
    var next = inner_memory.start[DType.uint8]()
    for group in found:
        inner.append(next)
        next = next.unsafe_offset(align_up(group.rows, down.ROWS) * down.row_bytes())
    var groups = _Groups(
        Pointer[Group, MutUntrackedOrigin](unsafe_from_address=Int(found.unsafe_ptr())),
        len(found),
        by_expert,
        Pointer[BytePtr, MutUntrackedOrigin](unsafe_from_address=Int(inner.unsafe_ptr())),
    )

    var streams = tokens <= up.ROWS
    if streams:
        var first = down.of_expert(groups[0])
        threads.expect_matrix(Region(Int(first.weights), first.panels * first.panel_bytes, cut.down.threads))
    threads.run(_Up(up, down, groups, staged, cut.slices, cut.up.jobs), cut.up)

    threads.note_matrix(Region.nothing(), looks_ahead=streams)  # The next token will have other experts.
    threads.run(_Down(down, groups, cut.down.jobs), cut.down)
    _ = inner^
    _ = inner_memory^
    _ = memory^

"""Where a matmul is cut. `threads/sharing.mojo` has the terms."""

from std.math import align_up, ceildiv

from ..threads.sharing import Assignment, ENOUGH_JOBS, READ_ROWS, Sharing, divides_evenly, part
from ..weights.formats import BLOCK, SEGMENT_BLOCKS
from ..weights.panels import PANEL

comptime MOST_ROWS = 384
"""In a block of rows: a multiple of every tile's height."""
comptime BLOCK_BYTES = 256 * 1024
"""A block's staged rows stay in the second-level cache while the weights stream past."""
comptime MIN_BLOCK_ROWS = 48
"""With fewer rows a job would wait for its weights."""
comptime MOST_SHARES = 256
comptime _MANY_PANELS = 8
"""For one thread: one more or less then matters little."""


@fieldwise_init
struct Shape(TrivialRegisterPassable):
    var panels: Int
    var blocks: Int  # Of inputs
    var tile_rows: Int
    var row_bytes: Int  # When staged
    var quantized: Bool

    @always_inline
    def work(self, rows: Int) -> Int:
        return self.panels * PANEL * self.blocks * BLOCK * (rows + READ_ROWS)

    @always_inline
    def tiles(self, rows: Int) -> Int:
        return ceildiv(rows, self.tile_rows)

    @always_inline
    def segments(self) -> Int:
        return ceildiv(self.blocks, SEGMENT_BLOCKS)

    @always_inline
    def block_rows(self) -> Int:
        """The most in one block."""
        return min(max(BLOCK_BYTES // self.row_bytes, 2 * MIN_BLOCK_ROWS), MOST_ROWS)

    @always_inline
    def rows_of_block(self, rows: Int, index: Int, count: Int) -> Tuple[Int, Int]:
        """Its first row, and how many it has. Blocks are whole tiles."""
        var first, end = part(self.tiles(rows), index, count)
        return (first * self.tile_rows, min(end * self.tile_rows, rows) - first * self.tile_rows)

    @always_inline
    def shared_blocks(self, rows: Int) -> List[Int]:
        """The rows of each, for a `PanelQueue`."""
        var count = ceildiv(rows, self.block_rows())
        return [self.rows_of_block(rows, index, count)[1] for index in range(count)]


struct Shares(TrivialRegisterPassable):
    """For a single tile of rows. A share is a run of whole panels, and of the last panels a run of segments."""

    var shape: Shape
    var count: Int
    var whole: Int  # Panels. The rest are cut, since they would leave too many threads idle.

    @always_inline
    def __init__(out self, shape: Shape, rows: Int, sharing: Sharing):
        self.shape = shape
        self.count = min(sharing.assign(shape.panels * shape.segments(), shape.work(rows)).threads, MOST_SHARES)
        self.whole = shape.panels
        if not divides_evenly(shape.panels, self.count):
            self.whole -= shape.panels % self.count

    @always_inline
    def panels(self, index: Int) -> Tuple[Int, Int]:
        return part(self.whole, index, self.count)

    @always_inline
    def segments(self, index: Int) -> Tuple[Int, Int]:
        """Counted on through the panels that are cut."""
        var first, end = part((self.shape.panels - self.whole) * self.shape.blocks, index, self.count)
        return (self._nearest_segment(first), self._nearest_segment(end))

    @always_inline
    def _nearest_segment(self, blocks: Int) -> Int:
        """A panel's last segment may be short."""
        var panel, block = divmod(blocks, self.shape.blocks)
        var segment, into = divmod(block, SEGMENT_BLOCKS)
        var size = min(SEGMENT_BLOCKS, self.shape.blocks - segment * SEGMENT_BLOCKS)
        return panel * self.shape.segments() + segment + Int(2 * into >= size)


struct Parts(TrivialRegisterPassable):
    """For threads that stage their own rows. A part is a block of rows and a slice of the panels."""

    var threads: Int
    var blocks: Int
    var slices: Int
    var are_even: Bool

    @always_inline
    def __init__(out self, shape: Shape, rows: Int, sharing: Sharing):
        self.threads = sharing.threads_for(shape.work(rows))
        self.blocks = ceildiv(rows, shape.block_rows())
        if self.threads == 1 or rows >= MIN_BLOCK_ROWS * self.threads:
            self.blocks = align_up(self.blocks, self.threads)
            self.slices = 1
            self.are_even = True
        else:  # Every thread stages all the rows, which pays only if that is a mere copy and serves many panels.
            self.slices = self.threads
            self.are_even = not shape.quantized and shape.panels >= _MANY_PANELS * self.threads

    @always_inline
    def count(self) -> Int:
        return self.blocks * self.slices


struct PanelQueue(Movable):
    """Blocks of rows, one after another. Within a block come the first panel's tiles, then the second's, and so on."""

    var shape: Shape
    var assignment: Assignment
    var _tiles: List[Int]  # Of each block, times the panels
    var _starts: List[Int]  # The work before each block, and of them all

    def __init__(out self, shape: Shape, rows: List[Int], sharing: Sharing):
        self.shape = shape
        self._tiles = List[Int](capacity=len(rows))
        self._starts = List[Int](capacity=len(rows) + 1)
        var work = 0
        var units = 0
        for count in rows:
            self._starts.append(work)
            self._tiles.append(shape.tiles(count) * shape.panels)
            work += shape.work(count)
            units += shape.tiles(count) * shape.panels
        self._starts.append(work)
        # A job has several panels, if it can: each panel that two jobs share is read twice.
        var panels_each = len(rows) * shape.panels // sharing.threads_for(work)
        self.assignment = sharing.cut(units, work, min(max(panels_each // 2, 1), 4 * ENOUGH_JOBS))

    @always_inline
    def tiles(self, job: Int, block: Int) -> Tuple[Int, Int]:
        """Those that a job takes of this block; often none."""
        var first, end = self.assignment.part(self._starts[len(self._tiles)], job)
        if end <= self._starts[block] or first >= self._starts[block + 1]:
            return (0, 0)
        var place = self.assignment.place(job)
        return (self._nearest_tile(first, place, block), self._nearest_tile(end, place + 1, block))

    @always_inline
    def _nearest_tile(self, work: Int, place: Int, block: Int) -> Int:
        """To the start of the job at this place."""
        var size = self._starts[block + 1] - self._starts[block]
        var into = max(work - self._starts[block], 0)
        if into >= size:
            return self._tiles[block]
        var step = 1
        # Where a thread has many panels, it gains nothing from parts of one. Between its own jobs, pairs stay whole.
        if len(self._tiles) * self.shape.panels >= _MANY_PANELS * self.assignment.threads:
            var is_within_thread = place % self.assignment.held_by(0) != 0 and len(self._tiles) == 1
            step = self._tiles[block] // self.shape.panels * (2 if is_within_thread else 1)
        return min((2 * into * self._tiles[block] + size * step) // (2 * size * step) * step, self._tiles[block])


@fieldwise_init
struct ExpertSlices(TrivialRegisterPassable):
    """The jobs of `experts/fused.mojo`. Its first matmul is cut only between the second one's spans."""

    var slices: Int  # Of each group's first matmul
    var up: Assignment
    var down: Assignment
    var are_even: Bool

    @staticmethod
    def of(up: Shape, down: Shape, spans: Int, tokens: Int, groups: Int, sharing: Sharing) -> Self:
        var threads = sharing.threads_for(groups * up.work(1))
        # A few tokens are bound by memory, and each new job would wait for its first weights.
        var streams = tokens <= up.tile_rows
        var wanted = threads * (1 if streams else ENOUGH_JOBS)
        var enough_parts = ENOUGH_JOBS * threads * (1 if streams else 2)  # In a prompt, groups differ widely.
        var slices = min(ceildiv(enough_parts, groups), spans)
        var parts = groups * slices
        var up_jobs = min(parts, wanted) if streams else parts
        var down_jobs = min(align_up(ceildiv(tokens * down.panels * PANEL * 4, BLOCK_BYTES), wanted), down.panels)
        var up_is_even = divides_evenly(parts, threads) if streams else parts >= enough_parts
        return Self(
            slices,
            Assignment(up_jobs, min(up_jobs, threads)),
            Assignment(down_jobs, min(down_jobs, threads)),
            up_is_even and divides_evenly(down.panels, threads),
        )

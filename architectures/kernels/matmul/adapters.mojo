"""LoRA: adds `B (scale * A x)` to a matmul's sums, with another adapter for each run of rows.

`architectures/weights/adapters.py` lays the two factors out. They are found by address, so no rank and no choice of
matrices is compiled in. `shrink` multiplies by A before the matmul, and its epilogue calls `expand` for each tile.
"""

import extensibility
from extensibility import InputTensor, OutputTensor
from std.math import align_up, ceildiv, fma
from std.memory import bitcast
from std.os import abort

from ..common import BytePtr, FEW_REGISTERS, FloatPtr, Floats, IntPtr, Raw, Scratch, W, clear, copy, prefetch_l2, raw
from ..norm import NO_NORM, Norm
from ..tensors import Handle
from ..threads.pool import Jobs, ThreadPool
from ..threads.sharing import READ_ROWS
from ..weights.panels import HALF, STRIPS

comptime _TYPES = 3
"""Float32, bfloat16 and float16, by these numbers."""
comptime _RANKS = 4
"""Rows of A that are interleaved."""
comptime _ROWS = 2 if FEW_REGISTERS else 4
"""Input rows that share each load of A."""
comptime _JOB_ROWS = 16
comptime _LEAD_BYTES = 4096
comptime _FLOAT_WORK = 4
"""These small tiles of floats take so many times as long as a matmul's."""
comptime _OWN = ThreadPool.HANDLE_WORDS
"""Where the adapters start in a handle."""


@always_inline
def _bytes[type: Int]() -> Int:
    return 4 if type == 0 else 2


@always_inline
def _floats[type: Int](values: BytePtr, index: Int) -> Floats:
    comptime if type == 0:
        return raw[DType.float32](values).unsafe_load[width=W](index)
    elif type == 1:
        var bits = raw[DType.uint16](values).unsafe_load[width=W](index)
        return bitcast[DType.float32, W](bits.cast[DType.uint32]() << 16)
    else:
        return raw[DType.float16](values).unsafe_load[width=W](index).cast[DType.float32]()


@fieldwise_init
struct _Update(TrivialRegisterPassable):
    """One adapter's change to one matrix."""

    var rank: Int  # Of all its parts together, in whole groups; 0 if it leaves the matrix alone
    var type: Int
    var a: BytePtr  # [rank / _RANKS, inputs / HALF, _RANKS, HALF]
    var scales: FloatPtr  # [rank]
    var halves: IntPtr  # [halves + 1, 2]: the first of those ranks, and of those lines
    var b: BytePtr  # [lines, HALF]: for each half of a panel, a line for each rank that reaches it


@fieldwise_init
struct _Run(TrivialRegisterPassable):
    """Neighbouring rows with one adapter."""

    var start: Int
    var end: Int
    var updates: Pointer[_Update, MutUntrackedOrigin]  # By the number of the matrix


@extensibility.register("pipelines_with_adapters")
struct WithAdaptersOp:
    """Adds a batch's adapters to the threads' handle, so that a matmul needs no more operands for them.

    `matrices` are the addresses of the graph's weights, by number. Both inputs outlive the graph's execution.
    """

    @staticmethod
    def execute(
        handle: OutputTensor[dtype=DType.int64, rank=1, ...],
        runs: InputTensor[dtype=DType.int64, rank=2, ...],
        matrices: Handle,
        threads: Handle,
    ):
        for word in range(_OWN):
            handle[word] = threads[word]
        handle[_OWN] = Int64(Int(runs.unsafe_ptr()))
        handle[_OWN + 1] = Int64(runs.dim_size(0))
        handle[_OWN + 2] = Int64(Int(matrices.unsafe_ptr()))
        handle[_OWN + 3] = Int64(matrices.dim_size(0))


@no_inline
def _number_of(weights: Int, addresses: Raw[DType.int64], count: Int) -> Int:
    for number in range(count):
        if Int(addresses[unsafe_offset=number]) == weights:
            return number
    abort("MAX has moved a matrix, so its adapters cannot be found")


struct Adapters(TrivialRegisterPassable):
    """Those of one batch, for one matrix."""

    var runs: Pointer[_Run, MutUntrackedOrigin]
    var count: Int
    var matrix: Int

    @always_inline
    def __init__(out self, handle: Handle, weights: BytePtr):
        self.runs = Pointer[_Run, MutUntrackedOrigin](unsafe_from_address=Int(handle[_OWN]))
        self.count = Int(handle[_OWN + 1])
        self.matrix = 0
        if self.count:
            var addresses = Raw[DType.int64](unsafe_from_address=Int(handle[_OWN + 2]))
            self.matrix = _number_of(Int(weights), addresses, Int(handle[_OWN + 3]))

    @always_inline
    def run(self, index: Int) -> _Run:
        return self.runs[unsafe_offset=index]

    @always_inline
    def update(self, index: Int) -> _Update:
        return self.run(index).updates[unsafe_offset=self.matrix]

    @always_inline
    def largest_rank(self) -> Int:
        var rank = 0
        for index in range(self.count):
            rank = max(rank, self.update(index).rank)
        return rank

    @always_inline
    def blocks(self, index: Int) -> Int:
        """Of a run's rows, for `shrink`."""
        var run = self.run(index)
        return ceildiv(run.end - run.start, _JOB_ROWS) if self.update(index).rank else 0


@fieldwise_init
struct Shrunk(TrivialRegisterPassable):
    """`scale * A x` for each row that has an adapter."""

    var adapters: Adapters
    var values: FloatPtr  # [rows, stride]
    var stride: Int

    @no_inline
    def expand(self, sums: FloatPtr, first_row: Int, rows: Int, strip: Int):
        """Adds the products with B to a tile's sums, which are [rows, 2, W]."""
        for index in range(self.adapters.count):
            var run = self.adapters.run(index)
            var start = max(run.start, first_row)
            var count = min(run.end, first_row + rows) - start
            if count <= 0:
                continue
            var update = self.adapters.update(index)
            var own_sums = sums.unsafe_offset((start - first_row) * 2 * W)
            comptime for type in range(_TYPES):
                if update.rank and update.type == type:
                    self._expand_run[type](update, own_sums, start, count, strip)

    @always_inline
    def _expand_run[type: Int](self, update: _Update, sums: FloatPtr, first_row: Int, rows: Int, strip: Int):
        var panel, part = divmod(UInt(strip), UInt(STRIPS))
        for half in range(2):
            var entry = update.halves.unsafe_offset(2 * (2 * Int(panel) + half))
            var first_line = Int(entry[unsafe_offset=1])
            var ranks = Int(entry[unsafe_offset=3]) - first_line
            var b = update.b.unsafe_offset((first_line * HALF + Int(part) * W) * _bytes[type]())
            var values = self.values.unsafe_offset(first_row * self.stride + Int(entry[unsafe_offset=0]))
            var row = 0
            comptime for halvings in range(3):
                comptime ROWS = 4 >> halvings
                while row + ROWS <= rows:
                    var target = sums.unsafe_offset((2 * row + half) * W)
                    _expand_tile[type, ROWS](target, values.unsafe_offset(row * self.stride), self.stride, b, ranks)
                    row += ROWS


comptime ShrunkPtr = Pointer[Shrunk, MutUntrackedOrigin]


@always_inline
def _expand_tile[type: Int, ROWS: Int](sums: FloatPtr, values: FloatPtr, stride: Int, b: BytePtr, ranks: Int):
    var acc = Array[Floats, ROWS](fill=Floats(0))
    for k in range(ranks):
        prefetch_l2(Int(b) + k * HALF * _bytes[type]() + _LEAD_BYTES)
        var weights = _floats[type](b, k * HALF)
        comptime for r in range(ROWS):
            acc[r] = fma(Floats(values[unsafe_offset=r * stride + k]), weights, acc[r])
    comptime for r in range(ROWS):
        sums.unsafe_store(2 * r * W, sums.unsafe_load[width=W](2 * r * W) + acc[r])


@fieldwise_init
struct _Shrinking(Jobs):
    """A job is a block of one run's rows, and a slice of the ranks."""

    var shrunk: Shrunk
    var x: FloatPtr  # [rows, inputs]
    var inputs: Int
    var norm: Norm
    var slices: Int

    def job(self, index: Int):
        var adapters = self.shrunk.adapters
        var block, slice = divmod(index, self.slices)
        var number = 0
        while block >= adapters.blocks(number):
            block -= adapters.blocks(number)
            number += 1
        var update = adapters.update(number)
        var first_row = adapters.run(number).start + block * _JOB_ROWS
        var rows = min(_JOB_ROWS, adapters.run(number).end - first_row)

        var width = align_up(self.inputs, HALF)
        var groups = update.rank // _RANKS
        var first_group = groups * slice // self.slices
        var start = Int(update.a) + first_group * _RANKS * width * (4 if update.type == 0 else 2)
        for line in range(0, _LEAD_BYTES, 64):
            prefetch_l2(start + line)
        var scratch = Scratch(rows * width * 4)
        var staged = scratch.start[DType.float32]()
        for row in range(rows):
            self._stage(staged.unsafe_offset(row * width), first_row + row, width)
        for group in range(first_group, groups * (slice + 1) // self.slices):
            comptime for type in range(_TYPES):
                if update.type == type:
                    var whole = rows - rows % _ROWS
                    for row in range(0, whole, _ROWS):
                        self._tile[type, _ROWS](update, group, staged.unsafe_offset(row * width), first_row + row)
                    for row in range(whole, rows):
                        self._tile[type, 1](update, group, staged.unsafe_offset(row * width), first_row + row)
        _ = scratch^

    @always_inline
    def _stage(self, target: FloatPtr, row: Int, width: Int):
        var source = self.x.unsafe_offset(row * self.inputs)
        if self.norm.kind == NO_NORM:
            copy(target, source, self.inputs)
        else:
            self.norm.apply(target, source, self.inputs)
        clear(target.unsafe_offset(self.inputs), width - self.inputs)

    @always_inline
    def _tile[type: Int, ROWS: Int](self, update: _Update, group: Int, staged: FloatPtr, first_row: Int):
        """Each sum has the same order, whatever the tile's height."""
        comptime STEP_BYTES = _RANKS * HALF * _bytes[type]()
        var width = align_up(self.inputs, HALF)
        var a = update.a.unsafe_offset(group * _RANKS * width * _bytes[type]())
        var acc = Array[Floats, ROWS * _RANKS](fill=Floats(0))
        for start in range(0, width, HALF):
            comptime for line in range(0, STEP_BYTES, 64):
                prefetch_l2(Int(a) + line + _LEAD_BYTES)
            comptime for lane in range(0, HALF, W):
                comptime for k in range(_RANKS):
                    var weights = _floats[type](a, k * HALF + lane)
                    comptime for r in range(ROWS):
                        var values = staged.unsafe_load[width=W](r * width + start + lane)
                        acc[r * _RANKS + k] = fma(values, weights, acc[r * _RANKS + k])
            a = a.unsafe_offset(STEP_BYTES)
        comptime for r in range(ROWS):
            comptime for k in range(_RANKS):
                var rank = group * _RANKS + k
                var value = acc[r * _RANKS + k].reduce_add() * update.scales[unsafe_offset=rank]
                self.shrunk.values[unsafe_offset=(first_row + r) * self.shrunk.stride + rank] = value


@no_inline
def shrink(shrunk: Shrunk, x: FloatPtr, inputs: Int, norm: Norm, threads: ThreadPool):
    """Fills in its values. Some run must have a rank."""
    var blocks = 0
    var work = 0
    for index in range(shrunk.adapters.count):
        var run = shrunk.adapters.run(index)
        blocks += shrunk.adapters.blocks(index)
        work += _FLOAT_WORK * shrunk.adapters.update(index).rank * inputs * (run.end - run.start + READ_ROWS)
    var slices = min(ceildiv(threads.sharing.threads_for(work), blocks), shrunk.stride // _RANKS)
    threads.run(_Shrinking(shrunk, x, inputs, norm, slices), threads.sharing.assign(blocks * slices, work))

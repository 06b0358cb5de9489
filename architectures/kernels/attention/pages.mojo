"""One layer's view of the paged cache, and writing keys and values into it.

The pool is [page, layer, kv head, key or value, bytes]. Those bytes hold PAGE * width numbers, where `width` is the
head size rounded up to 32. Their count tells which type of `attention/cache_types.mojo` they have, so none is compiled in.
"""

import extensibility
from std.benchmark import keep
from std.math import align_up

from ..arithmetic import Eight
from ..common import BytePtr, FloatPtr, IntPtr, copy, prefetch_l2, prefetch_l1, on_stack
from ..norm import NO_NORM, Norm
from ..tensors import Handle, IntMatrix, IntVector, Matrix, PagePool, ThreadMemory, data
from ..threads.pool import Ranges, ThreadPool
from ..threads.sharing import NUMBER_WORK
from ..weights.formats import BLOCK
from ..weights.rounding import head_scales
from .cache_types import CACHE_TYPES, PAGE, Stored, stored_bytes
from .rope import rotate

comptime QUERY = 0
comptime KEY = 1
comptime VALUE = 2
comptime MAX_DIM = 512
comptime _STORED_AT_ONCE = 4
comptime _ROWS_AHEAD = 8
comptime _STORE_WORK = 16 * NUMBER_WORK
"""Each number of a key goes into a cache line of its own."""


@fieldwise_init
struct Pages(ImplicitlyCopyable):
    var layer: BytePtr  # This layer's part of page 0
    var page_stride: Int
    var kv_heads: Int
    var width: Int
    var size: Int  # Bytes of a head's keys in a page
    var table: IntPtr  # [sequences, table_width]
    var table_width: Int

    @always_inline
    def __init__(out self, pool: PagePool, table: IntMatrix, layer: Int, dim: Int):
        var layer_size = pool.dim_size(2) * 2 * pool.dim_size(4)
        self.layer = data(pool).unsafe_offset(layer * layer_size)
        self.page_stride = pool.dim_size(1) * layer_size
        self.kv_heads = pool.dim_size(2)
        self.width = align_up(dim, BLOCK)
        self.size = pool.dim_size(4)
        self.table = data(table)
        self.table_width = table.dim_size(1)

    @always_inline
    def hold[dtype: DType](self) -> Bool:
        return self.size == stored_bytes[dtype](self.width)

    @always_inline
    def keys(self, sequence: Int, head: Int, position: Int) -> BytePtr:
        """The keys of the page that holds this position."""
        var page = Int(self.table[unsafe_offset=sequence * self.table_width + (position >> 5)])
        return self.layer.unsafe_offset(page * self.page_stride + head * 2 * self.size)

    @always_inline
    def values(self, sequence: Int, head: Int, position: Int) -> BytePtr:
        return self.keys(sequence, head, position).unsafe_offset(self.size)

    @always_inline
    def prefetch(self, sequence: Int, head: Int, position: Int, *, with_values: Bool = False):
        """The keys of the page that holds this position."""
        var keys = Int(self.keys(sequence, head, position))
        for address in range(keys, keys + (2 if with_values else 1) * self.size, 64):
            prefetch_l2(address)

    @no_inline
    def store(self, sequence: Int, head: Int, first: Int, count: Int, heads: FloatPtr):
        """`heads` are [count, key or value, width], for a few positions from `first` on."""
        var width = self.width
        comptime for dtype in CACHE_TYPES:
            if self.hold[dtype]():
                var scales = head_scales(heads, width, 2 * count, width) if dtype == DType.int16 else Eight(0)
                for i in range(count):
                    var slot = (first + i) & (PAGE - 1)
                    var keys = Stored[dtype, True](self.keys(sequence, head, first + i), width)
                    var values = Stored[dtype, False](keys.start.unsafe_offset(self.size), width)
                    keys.store(slot, heads.unsafe_offset(2 * i * width), scales[2 * i])
                    values.store(slot, heads.unsafe_offset((2 * i + 1) * width), scales[2 * i + 1])


@fieldwise_init
struct Heads(ImplicitlyCopyable):
    """The projected rows of a ragged batch. A row ends with its key heads, then its value heads.

    In a row without value heads, the keys serve as values too, before their norm and rotation.
    """

    var rows: FloatPtr
    var row_size: Int
    var key_column: Int
    var dim: Int
    var offsets: IntPtr  # [sequences + 1]: where each sequence's rows start
    var lengths: IntPtr  # [sequences]: keys of each sequence, with those of these rows
    var rotation: FloatPtr  # [rows, rotated]
    var rotated: Int  # How many of a head's first values turn
    var norm: Norm  # Its weights are [query, key or value, dim].
    var norms_values: Bool

    @always_inline
    def first_row(self, sequence: Int) -> Int:
        return Int(self.offsets[unsafe_offset=sequence])

    @always_inline
    def count(self, sequence: Int) -> Int:
        return self.first_row(sequence + 1) - self.first_row(sequence)

    @always_inline
    def length(self, sequence: Int) -> Int:
        return Int(self.lengths[unsafe_offset=sequence])

    @always_inline
    def read(self, target: FloatPtr, row: Int, column: Int, role: Int):
        """Copies a head, normalized and rotated as its role requires, and pads it with zeros to whole blocks."""
        var source = self.rows.unsafe_offset(row * self.row_size + column)
        for i in range(0, self.dim, 16):  # The processor cannot foresee so long a stride.
            prefetch_l1(Int(source.unsafe_offset(_ROWS_AHEAD * self.row_size + i)))
        if self.dim % BLOCK:
            target.unsafe_store(self.dim & -BLOCK, SIMD[DType.float32, BLOCK](0))
        if self.norm.kind == NO_NORM or (role == VALUE and not self.norms_values):
            copy(target, source, self.dim)
        else:
            var gains = self.norm.weights.unsafe_offset(role * self.dim)
            Norm(self.norm.kind, gains, self.norm.eps).apply(target, source, self.dim)
        if role != VALUE and self.rotated:
            rotate(target, self.rotation.unsafe_offset(row * self.rotated), self.rotated)

    @no_inline
    def store(self, pages: Pages, sequence: Int, head: Int, first: Int, end: Int):
        """Writes one head's keys and values, for these of a sequence's rows."""
        var heads = on_stack[DType.float32, 2 * _STORED_AT_ONCE * MAX_DIM]()
        var start = self.length(sequence) - self.count(sequence)
        var value_column = self.row_size - (pages.kv_heads - head) * self.dim
        pages.prefetch(sequence, head, start + first, with_values=end - first > 1)
        for low in range(first, end, _STORED_AT_ONCE):
            var count = min(_STORED_AT_ONCE, end - low)
            if (low - first) % PAGE == 0 and count > 1:
                pages.prefetch(sequence, head, start + min(low + PAGE, end - 1), with_values=True)
            for i in range(count):
                var row = self.first_row(sequence) + low + i
                self.read(heads.unsafe_offset(2 * i * pages.width), row, self.key_column + head * self.dim, KEY)
                self.read(heads.unsafe_offset((2 * i + 1) * pages.width), row, value_column, VALUE)
            pages.store(sequence, head, start + low, count, heads)
        keep(heads)

    def store_all(self, pages: Pages, sequences: Int, threads: ThreadPool):
        var units = pages.kv_heads * self.first_row(sequences)
        threads.run_ranges(_Store(self, pages), units, _STORE_WORK * self.dim)


@fieldwise_init
struct _Store(Ranges):
    """Its units are each sequence's rows for its first head, then for its second, and so on."""

    var heads: Heads
    var pages: Pages

    def run(self, first: Int, end: Int):
        var kv_heads = self.pages.kv_heads
        var sequence = 0
        var unit = first
        while unit < end:
            while self.heads.first_row(sequence + 1) * kv_heads <= unit:
                sequence += 1
            var count = self.heads.count(sequence)
            var head, row = divmod(unit - self.heads.first_row(sequence) * kv_heads, count)
            var rows = min(count - row, end - unit)
            self.heads.store(self.pages, sequence, head, row, row + rows)
            unit += rows


@extensibility.register("pipelines_store")
struct StoreOp:
    """Writes keys and values that another sequence will attend to.

    No result leads from here to the op that stops the threads. MAX keeps the order of ops that may
    write one buffer, so taking `thread_memory` puts this one first.
    """

    @staticmethod
    def execute[
        dim: Int
    ](
        pool: PagePool,
        rows: Matrix,
        offsets: IntVector,
        lengths: IntVector,
        table: IntMatrix,
        layer: IntVector,
        threads: Handle,
        thread_memory: ThreadMemory,
    ):
        var source = data(rows)
        Heads(
            source,
            rows.dim_size(1),
            0,
            dim,
            data(offsets),
            data(lengths),
            source,
            0,
            Norm(NO_NORM, source, 0),
            False,
        ).store_all(Pages(pool, table, Int(layer[0]), dim), lengths.dim_size(0), ThreadPool(threads))

"""Writes keys and values into pages on the device, and reads them where they lie.

The pool is [page, layer, kv head, key or value, PAGE * dim]. Keys lie as [dim, PAGE] and values as [PAGE, dim].
A row's place is its position in its sequence, or -1 if it is padding. It sees the keys before its end.
"""

import extensibility
from extensibility import InputTensor, OutputTensor
from extensibility import _MutableInputTensor as MutableInputTensor
from max.gpu.host import DeviceContext
from std.math import fma

from .items import FloatPtr, IntPtr, Items, raw, run_items

comptime _PAGE = 32


struct _Pages(TrivialRegisterPassable):
    var pool: FloatPtr
    var layer: IntPtr  # Only the device can read it.
    var layers: Int
    var kv_heads: Int
    var dim: Int
    var table: IntPtr  # [sequences, table_width]
    var table_width: Int
    var sequences: IntPtr  # [rows]

    @always_inline
    def __init__(
        out self,
        pool: MutableInputTensor[dtype=DType.float32, rank=5, ...],
        table: InputTensor[dtype=DType.int32, rank=2, ...],
        layer: InputTensor[dtype=DType.int32, rank=1, ...],
        sequences: InputTensor[dtype=DType.int32, rank=1, ...],
    ):
        self.pool = raw[DType.float32](pool.unsafe_ptr())
        self.layer = raw[DType.int32](layer.unsafe_ptr())
        self.layers = pool.dim_size(1)
        self.kv_heads = pool.dim_size(2)
        self.dim = pool.dim_size(4) // _PAGE
        self.table = raw[DType.int32](table.unsafe_ptr())
        self.table_width = table.dim_size(1)
        self.sequences = raw[DType.int32](sequences.unsafe_ptr())

    @always_inline
    def key(self, row: Int, kv_head: Int, position: Int) -> FloatPtr:
        """Its numbers lie PAGE apart."""
        return self._page(row, kv_head, position).unsafe_offset(position % _PAGE)

    @always_inline
    def value(self, row: Int, kv_head: Int, position: Int) -> FloatPtr:
        return self._page(row, kv_head, position).unsafe_offset((_PAGE + position % _PAGE) * self.dim)

    @always_inline
    def _page(self, row: Int, kv_head: Int, position: Int) -> FloatPtr:
        var sequence = Int(self.sequences[unsafe_offset=row])
        var page = Int(self.table[unsafe_offset=sequence * self.table_width + position // _PAGE])
        var head = (page * self.layers + Int(self.layer[])) * self.kv_heads + kv_head
        return self.pool.unsafe_offset(head * 2 * _PAGE * self.dim)


@fieldwise_init
struct _Store(Items):
    var pages: _Pages
    var keys: FloatPtr  # [rows, kv heads, dim]
    var values: FloatPtr
    var places: IntPtr

    @always_inline
    def item(self, index: Int):
        var head, d = divmod(index, self.pages.dim)
        var row, kv_head = divmod(head, self.pages.kv_heads)
        var place = Int(self.places[unsafe_offset=row])
        if place >= 0:
            self.pages.key(row, kv_head, place)[unsafe_offset=d * _PAGE] = self.keys[unsafe_offset=index]
            self.pages.value(row, kv_head, place)[unsafe_offset=d] = self.values[unsafe_offset=index]


@extensibility.register("pipelines_store_in_pages")
struct StoreOp:
    @staticmethod
    def execute[
        target: StaticString
    ](
        pool: MutableInputTensor[dtype=DType.float32, rank=5, ...],
        table: InputTensor[dtype=DType.int32, rank=2, ...],
        layer: InputTensor[dtype=DType.int32, rank=1, ...],
        sequences: InputTensor[dtype=DType.int32, rank=1, ...],
        keys: InputTensor[dtype=DType.float32, rank=3, ...],
        values: InputTensor[dtype=DType.float32, rank=3, ...],
        places: InputTensor[dtype=DType.int32, rank=1, ...],
        context: DeviceContext,
    ) raises:
        var store = _Store(
            _Pages(pool, table, layer, sequences),
            raw[DType.float32](keys.unsafe_ptr()),
            raw[DType.float32](values.unsafe_ptr()),
            raw[DType.int32](places.unsafe_ptr()),
        )
        run_items[target](store, keys.size(), context)


@fieldwise_init
struct _Scores(Items):
    var result: FloatPtr  # [rows, heads, keys]
    var pages: _Pages
    var ends: IntPtr
    var queries: FloatPtr  # [rows, heads, dim]
    var heads: Int
    var keys: Int

    @always_inline
    def item(self, index: Int):
        var query, position = divmod(index, self.keys)
        var row, head = divmod(query, self.heads)
        var score = Float32(0)
        if position < Int(self.ends[unsafe_offset=row]):
            var key = self.pages.key(row, head * self.pages.kv_heads // self.heads, position)
            for d in range(self.pages.dim):
                score = fma(self.queries[unsafe_offset=query * self.pages.dim + d], key[unsafe_offset=d * _PAGE], score)
        self.result[unsafe_offset=index] = score


@extensibility.register("pipelines_key_products")
struct KeyProductsOp:
    """Each query times each key that it sees, and zeros beyond those."""

    @staticmethod
    def execute[
        target: StaticString
    ](
        result: OutputTensor[dtype=DType.float32, rank=3, ...],
        pool: MutableInputTensor[dtype=DType.float32, rank=5, ...],
        table: InputTensor[dtype=DType.int32, rank=2, ...],
        layer: InputTensor[dtype=DType.int32, rank=1, ...],
        sequences: InputTensor[dtype=DType.int32, rank=1, ...],
        ends: InputTensor[dtype=DType.int32, rank=1, ...],
        queries: InputTensor[dtype=DType.float32, rank=3, ...],
        context: DeviceContext,
    ) raises:
        var scores = _Scores(
            raw[DType.float32](result.unsafe_ptr()),
            _Pages(pool, table, layer, sequences),
            raw[DType.int32](ends.unsafe_ptr()),
            raw[DType.float32](queries.unsafe_ptr()),
            result.dim_size(1),
            result.dim_size(2),
        )
        run_items[target](scores, result.size(), context)


@fieldwise_init
struct _Mix(Items):
    var result: FloatPtr  # [parts, rows, heads * dim]
    var pages: _Pages
    var ends: IntPtr
    var weights: FloatPtr  # [rows, heads, keys]
    var parts: Int
    var rows: Int
    var heads: Int
    var keys: Int

    @always_inline
    def item(self, index: Int):
        var of_query, d = divmod(index, self.pages.dim)
        var part, query = divmod(of_query, self.rows * self.heads)
        var row, head = divmod(query, self.heads)
        var kv_head = head * self.pages.kv_heads // self.heads
        var length = Int(self.ends[unsafe_offset=row])
        var total = Float32(0)
        for position in range(length * part // self.parts, length * (part + 1) // self.parts):
            var value = self.pages.value(row, kv_head, position)[unsafe_offset=d]
            total = fma(self.weights[unsafe_offset=query * self.keys + position], value, total)
        self.result[unsafe_offset=index] = total


@extensibility.register("pipelines_partial_values")
struct PartialValuesOp:
    """The weighted sum of the values that a row sees, as one sum for each part of them."""

    @staticmethod
    def execute[
        target: StaticString
    ](
        result: OutputTensor[dtype=DType.float32, rank=3, ...],
        pool: MutableInputTensor[dtype=DType.float32, rank=5, ...],
        table: InputTensor[dtype=DType.int32, rank=2, ...],
        layer: InputTensor[dtype=DType.int32, rank=1, ...],
        sequences: InputTensor[dtype=DType.int32, rank=1, ...],
        ends: InputTensor[dtype=DType.int32, rank=1, ...],
        weights: InputTensor[dtype=DType.float32, rank=3, ...],
        context: DeviceContext,
    ) raises:
        var mix = _Mix(
            raw[DType.float32](result.unsafe_ptr()),
            _Pages(pool, table, layer, sequences),
            raw[DType.int32](ends.unsafe_ptr()),
            raw[DType.float32](weights.unsafe_ptr()),
            result.dim_size(0),
            weights.dim_size(0),
            weights.dim_size(1),
            weights.dim_size(2),
        )
        run_items[target](mix, result.size(), context)

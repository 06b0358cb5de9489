"""Writes keys and values into pages on the device, and reads them where they lie.

The pool is [page, layer, kv head, key or value, bytes], and holds float32 as `attention/cache_types.mojo` lays it out.
"""

import extensibility
from extensibility import OutputTensor
from max.gpu.host import DeviceContext
from std.math import fma, tanh

from ..attention.cache_types import PAGE
from ..common import FloatPtr, IntPtr, raw
from ..tensors import IntMatrix, IntVector, Matrices, Matrix, OutMatrices, PagePool, data
from .items import Items, run_items

comptime _MASKED = Float32(-1e30)
comptime _SEQUENCE = 0
comptime _PLACE = 1
comptime _FIRST = 2
comptime _END = 3
"""The columns of a row's span: its sequence, its place in that, and the first and the end of the keys that it sees."""


@fieldwise_init
struct _Spans[causal: Bool, window: Int](Items):
    var result: IntPtr  # [rows, 4]
    var offsets: IntPtr  # [sequences + 1]
    var lengths: IntPtr  # [sequences], with this batch's rows
    var sequences: Int

    @always_inline
    def item(self, row: Int):
        var span = SIMD[DType.int32, 4](0)  # Padding sees no keys.
        for sequence in range(self.sequences):
            var rows_after = Int(self.offsets[unsafe_offset=sequence + 1]) - 1 - row
            if rows_after >= 0:
                var length = Int(self.lengths[unsafe_offset=sequence])
                var place = length - 1 - rows_after
                var reach = Self.window if Self.window else 1 << 30
                var end = min(place + 1 if Self.causal else place + reach, length)
                span = SIMD[DType.int32, 4](Int32(sequence), Int32(place), Int32(max(place + 1 - reach, 0)), Int32(end))
                break
        self.result.unsafe_store(4 * row, span)


@extensibility.register("pipelines_spans")
struct SpansOp:
    @staticmethod
    def execute[
        target: StaticString, causal: Bool, window: Int
    ](
        result: OutputTensor[dtype=DType.int32, rank=2, ...],
        offsets: IntVector,
        lengths: IntVector,
        context: DeviceContext,
    ) raises:
        var spans = _Spans[causal, window](
            data(result),
            data(offsets),
            data(lengths),
            lengths.dim_size(0),
        )
        run_items[target](spans, result.dim_size(0), context)


struct _Pages(TrivialRegisterPassable):
    var pool: FloatPtr
    var layer: IntPtr  # Only the device can read it.
    var layers: Int
    var kv_heads: Int
    var width: Int  # Of a head, padded to whole blocks
    var table: IntPtr  # [sequences, table_width]
    var table_width: Int
    var spans: IntPtr  # [rows, 4]

    @always_inline
    def __init__(out self, pool: PagePool, table: IntMatrix, layer: IntVector, spans: IntMatrix):
        self.pool = raw[DType.float32](data(pool))
        self.layer = data(layer)
        self.layers = pool.dim_size(1)
        self.kv_heads = pool.dim_size(2)
        self.width = pool.dim_size(4) // (4 * PAGE)
        self.table = data(table)
        self.table_width = table.dim_size(1)
        self.spans = data(spans)

    @always_inline
    def span(self, row: Int, column: Int) -> Int:
        return Int(self.spans[unsafe_offset=4 * row + column])

    @always_inline
    def key(self, row: Int, kv_head: Int, position: Int) -> FloatPtr:
        """Its numbers lie PAGE apart."""
        return self._page(row, kv_head, position).unsafe_offset(position % PAGE)

    @always_inline
    def value(self, row: Int, kv_head: Int, position: Int) -> FloatPtr:
        return self._page(row, kv_head, position).unsafe_offset((PAGE + position % PAGE) * self.width)

    @always_inline
    def _page(self, row: Int, kv_head: Int, position: Int) -> FloatPtr:
        var page = Int(self.table[unsafe_offset=self.span(row, _SEQUENCE) * self.table_width + position // PAGE])
        var head = (page * self.layers + Int(self.layer[])) * self.kv_heads + kv_head
        return self.pool.unsafe_offset(head * 2 * PAGE * self.width)


@fieldwise_init
struct _Store(Items):
    var pages: _Pages
    var keys: FloatPtr  # [rows, kv heads, dim]
    var values: FloatPtr
    var dim: Int

    @always_inline
    def item(self, index: Int):
        var head, d = divmod(index, self.dim)
        var row, kv_head = divmod(head, self.pages.kv_heads)
        var place = self.pages.span(row, _PLACE)
        if self.pages.span(row, _END):
            self.pages.key(row, kv_head, place)[unsafe_offset=d * PAGE] = self.keys[unsafe_offset=index]
            self.pages.value(row, kv_head, place)[unsafe_offset=d] = self.values[unsafe_offset=index]


@extensibility.register("pipelines_store_in_pages")
struct StoreOp:
    @staticmethod
    def execute[
        target: StaticString
    ](
        pool: PagePool,
        table: IntMatrix,
        layer: IntVector,
        spans: IntMatrix,
        keys: Matrices,
        values: Matrices,
        context: DeviceContext,
    ) raises:
        var store = _Store(
            _Pages(pool, table, layer, spans),
            data(keys),
            data(values),
            keys.dim_size(2),
        )
        run_items[target](store, keys.size(), context)


@fieldwise_init
struct _Scores[scale: Float32, cap: Float32, biased: Bool](Items):
    var result: FloatPtr  # [rows, heads, keys]
    var pages: _Pages
    var queries: FloatPtr  # [rows, heads, dim]
    var bias: FloatPtr  # [heads, 2 * reach + 1], by distance
    var reach: Int
    var heads: Int
    var keys: Int
    var dim: Int

    @always_inline
    def item(self, index: Int):
        var query, position = divmod(index, self.keys)
        var row, head = divmod(query, self.heads)
        if not self.pages.span(row, _FIRST) <= position < self.pages.span(row, _END):
            self.result[unsafe_offset=index] = _MASKED
            return
        var key = self.pages.key(row, head * self.pages.kv_heads // self.heads, position)
        var score = Float32(0)
        for d in range(self.dim):
            score = fma(self.queries[unsafe_offset=query * self.dim + d], key[unsafe_offset=d * PAGE], score)
        score *= Self.scale
        comptime if Self.cap != 0:
            score = tanh(score / Self.cap) * Self.cap
        comptime if Self.biased:
            var distance = min(max(position - self.pages.span(row, _PLACE), -self.reach), self.reach)
            score += self.bias[unsafe_offset=head * (2 * self.reach + 1) + self.reach + distance]
        self.result[unsafe_offset=index] = score


@extensibility.register("pipelines_attention_scores")
struct AttentionScoresOp:
    """What the softmax takes: each query times each key, scaled, capped, biased and masked."""

    @staticmethod
    def execute[
        target: StaticString, scale: Float32, cap: Float32, biased: Bool
    ](
        result: OutMatrices,
        pool: PagePool,
        table: IntMatrix,
        layer: IntVector,
        spans: IntMatrix,
        queries: Matrices,
        bias: Matrix,
        context: DeviceContext,
    ) raises:
        var scores = _Scores[scale, cap, biased](
            data(result),
            _Pages(pool, table, layer, spans),
            data(queries),
            data(bias),
            bias.dim_size(1) // 2,
            result.dim_size(1),
            result.dim_size(2),
            queries.dim_size(2),
        )
        run_items[target](scores, result.size(), context)


@fieldwise_init
struct _Mix(Items):
    var result: FloatPtr  # [parts, rows, heads * dim]
    var pages: _Pages
    var weights: FloatPtr  # [rows, heads, keys]
    var parts: Int
    var rows: Int
    var heads: Int
    var keys: Int
    var dim: Int

    @always_inline
    def item(self, index: Int):
        var of_query, d = divmod(index, self.dim)
        var part, query = divmod(of_query, self.rows * self.heads)
        var row, head = divmod(query, self.heads)
        var kv_head = head * self.pages.kv_heads // self.heads
        var first = self.pages.span(row, _FIRST)
        var count = self.pages.span(row, _END) - first
        var total = Float32(0)
        for position in range(first + count * part // self.parts, first + count * (part + 1) // self.parts):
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
        result: OutMatrices,
        pool: PagePool,
        table: IntMatrix,
        layer: IntVector,
        spans: IntMatrix,
        weights: Matrices,
        context: DeviceContext,
    ) raises:
        var mix = _Mix(
            data(result),
            _Pages(pool, table, layer, spans),
            data(weights),
            result.dim_size(0),
            weights.dim_size(0),
            weights.dim_size(1),
            weights.dim_size(2),
            result.dim_size(2) // weights.dim_size(1),
        )
        run_items[target](mix, result.size(), context)

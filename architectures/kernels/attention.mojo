"""Ragged, grouped attention over the paged cache, with an online softmax.

A job is up to JOB_QUERIES (token, head) pairs that share a KV head, so each page is read once for
all of them. Keys are taken in spans that start at multiples of SPAN, whatever the batch, and a
masked key adds exactly zero: a query's bits do not depend on the queries beside it.
"""

import extensibility
from extensibility import InputTensor, OutputTensor
from extensibility import _MutableInputTensor as MutableInputTensor
from std.math import align_down, ceildiv, fma, iota
from std.memory import stack_allocation

from .common import FloatPtr, Floats, LOWEST, TILE_ROWS, W, decay, fetch_soon, raw
from .common import store_up_to, tile_height
from .crew import Crew, Jobs
from .norm import Norm
from .pages import Heads, MAX_DIM, PAGE, Pages

comptime JOB_QUERIES = 6 * TILE_ROWS
comptime SPAN = 4 * PAGE

# A query's working memory is a record of floats that starts with the query itself. Its odd size
# spreads the records over the cache's sets.
comptime _MIXED = MAX_DIM  # The weighted sum of values so far
comptime _SCORES = 2 * MAX_DIM  # This span's scores, then its softmax weights
comptime _TOTAL = _SCORES + SPAN  # The sum of weights so far, lane by lane
comptime _TOP = _TOTAL + 16  # The highest score so far
comptime _RECORD = _TOP + 32


@no_inline
def _multiply_add(
    target: FloatPtr, left: FloatPtr, right: FloatPtr, stride: Int, depth: Int, height: Int, adds: Bool, ahead: Int
):
    """For `height` records, `target[:2 * W] (+)= left[:depth] @ right[:depth, :2 * W]`."""
    comptime for shape in range(4):
        comptime ROWS = TILE_ROWS if shape == 3 else 1 << shape
        if height == ROWS:
            var acc = Array[Floats, 2 * ROWS](fill=Floats(0))
            if adds:
                comptime for i in range(2 * ROWS):
                    acc[i] = target.unsafe_load[width=W](i // 2 * _RECORD + i % 2 * W)
            for i in range(depth):
                comptime for line in range(ceildiv(W, 8)):
                    fetch_soon(ahead + i * 8 * W + line * 64)
                var low = right.unsafe_load[width=W](i * stride)
                var high = right.unsafe_load[width=W](i * stride + W)
                comptime for r in range(ROWS):
                    var value = Floats(left[unsafe_offset=r * _RECORD + i])
                    acc[2 * r] = fma(value, low, acc[2 * r])
                    acc[2 * r + 1] = fma(value, high, acc[2 * r + 1])
            comptime for i in range(2 * ROWS):
                target.unsafe_store(i // 2 * _RECORD + i % 2 * W, acc[i])


@fieldwise_init
struct Attention(ImplicitlyCopyable):
    var result: FloatPtr  # [tokens, heads * dim]
    var heads: Heads
    var pages: Pages
    var group: Int  # Query heads for each KV head
    var scale: Float32
    var causal: Bool
    var window: Int  # Keys that a query sees, its own included; 0 for all
    var bias: Optional[FloatPtr]  # [heads, 2 * reach + 1], by key position less query position
    var reach: Int  # The last PAGE entries at each end of a bias row are equal.

    @no_inline
    def run(self, sequences: Int, stores: Bool, crew: Crew):
        var starts = List[Tuple[Int, Int]](capacity=sequences)
        for sequence in range(sequences):
            # A causal sequence's last queries cost the most, so they go first.
            for job in reversed(range(ceildiv(self.heads.count(sequence) * self.group, JOB_QUERIES))):
                starts.append((sequence, job * JOB_QUERIES))
        # Where no job reads what another writes, as in decoding, one hand-off serves for both.
        var stores_in_job = stores and len(starts) == sequences
        if stores and not stores_in_job:
            self.heads.store_all(self.pages, sequences, crew)
        var count = len(starts) * self.pages.kv_heads
        crew.run(_Queries(self, starts^, stores_in_job), count)

    @always_inline
    def _position(self, sequence: Int, query: Int) -> Int:
        return self.heads.length(sequence) - self.heads.count(sequence) + query // self.group

    @always_inline
    def _first_key(self, position: Int) -> Int:
        return max(0, position + 1 - self.window) if self.window else 0

    @always_inline
    def _end_key(self, sequence: Int, position: Int) -> Int:
        return position + 1 if self.causal else self.heads.length(sequence)

    @no_inline
    def attend(self, sequence: Int, kv_head: Int, first: Int):
        var records = raw[DType.float32](stack_allocation[JOB_QUERIES * _RECORD, DType.float32, alignment=64]())
        var count = min(JOB_QUERIES, self.heads.count(sequence) * self.group - first)
        var dim = self.heads.dim
        var padded = count - count % TILE_ROWS + tile_height[TILE_ROWS](count % TILE_ROWS)
        for q in range(padded):
            var query = first + min(q, count - 1)
            var record = records.unsafe_offset(q * _RECORD)
            var row = self.heads.first_row(sequence) + query // self.group
            self.heads.read(record, row, (kv_head * self.group + query % self.group) * dim, False)
            for i in range(0, self.pages.width, W):
                record.unsafe_store(_MIXED + i, Floats(0))
            record.unsafe_store(_TOTAL, Floats(0))
            record[unsafe_offset=_TOP] = LOWEST

        var first_key = self._first_key(self._position(sequence, first))
        var end_key = self._end_key(sequence, self._position(sequence, first + count - 1))
        for span in range(align_down(first_key, SPAN), end_key, SPAN):
            for q in range(0, count, TILE_ROWS):
                var tile = records.unsafe_offset(q * _RECORD)
                self._span(tile, sequence, kv_head, first + q, min(TILE_ROWS, count - q), span)

        for q in range(count):
            var record = records.unsafe_offset(q * _RECORD)
            var row = self.heads.first_row(sequence) + (first + q) // self.group
            var head = (row * self.pages.kv_heads + kv_head) * self.group + (first + q) % self.group
            var share = 1 / record.unsafe_load[width=W](_TOTAL).reduce_add()
            for i in range(0, dim, W):
                var value = record.unsafe_load[width=W](_MIXED + i) * share
                store_up_to(self.result.unsafe_offset(head * dim + i), value, dim - i)

    @always_inline
    def _span(self, tile: FloatPtr, sequence: Int, kv_head: Int, first: Int, count: Int, span: Int):
        """Folds the keys and values of one span into a tile of queries."""
        var start = max(span, align_down(self._first_key(self._position(sequence, first)), PAGE))
        var last_key = self._end_key(sequence, self._position(sequence, first + count - 1)) - 1
        var end = min(span + SPAN, last_key + 1)
        if start >= end:
            return
        var height = tile_height[TILE_ROWS](count)
        var dim = self.heads.dim
        var width = self.pages.width
        # Scoring a page fetches its values; mixing them fetches the keys of a span later.
        for page in range(start, end, PAGE):
            var keys = self.pages.keys(sequence, kv_head, page)
            for i in range(0, PAGE, 2 * W):
                var scores = tile.unsafe_offset(_SCORES + page - span + i)
                var ahead = Int(keys.unsafe_offset(PAGE * width + i * dim))
                _multiply_add(scores, tile, keys.unsafe_offset(i), PAGE, dim, height, False, ahead)
        for q in range(count):
            var head = kv_head * self.group + (first + q) % self.group
            var position = self._position(sequence, first + q)
            self._soften(tile.unsafe_offset(q * _RECORD), sequence, head, position, span, start, end)
        for page in range(start, end, PAGE):
            var values = self.pages.values(sequence, kv_head, page)
            var later = self.pages.keys(sequence, kv_head, min(page + SPAN, last_key))
            var weights = tile.unsafe_offset(_SCORES + page - span)
            for i in range(0, dim, 2 * W):
                var mixed = tile.unsafe_offset(_MIXED + i)
                var ahead = Int(later.unsafe_offset(i * PAGE))
                _multiply_add(mixed, weights, values.unsafe_offset(i), width, min(PAGE, end - page), height, True, ahead)

    @no_inline
    def _soften(self, record: FloatPtr, sequence: Int, head: Int, position: Int, span: Int, start: Int, end: Int):
        """Turns a query's scores into weights, and shrinks its sums if the highest score rose."""
        var scores = record.unsafe_offset(_SCORES - span)
        var first_key = self._first_key(position)
        var end_key = self._end_key(sequence, position)
        var earlier = record[unsafe_offset=_TOP]
        var tops = Floats(earlier)
        for key in range(start, end, W):
            var bias = Floats(0)
            if self.bias:
                var distance = min(max(key - position, -self.reach), self.reach - W + 1)
                bias = self.bias.value().unsafe_load[width=W](head * (2 * self.reach + 1) + self.reach + distance)
            var score = fma(scores.unsafe_load[width=W](key), Floats(self.scale), bias)
            if key < first_key or key + W > end_key:
                var keys = iota[DType.int32, W](Int32(key))
                var seen = keys.ge(Int32(first_key)) & keys.lt(Int32(end_key))
                score = seen.select(score, Floats(Float32.MIN))
            scores.unsafe_store(key, score)
            tops = score.gt(tops).select(score, tops)
        var top = tops.reduce_max()
        var total = record.unsafe_load[width=W](_TOTAL)
        if top > earlier:
            var shrink = decay(Floats(earlier - top))
            record[unsafe_offset=_TOP] = top
            total *= shrink
            for i in range(_MIXED, _MIXED + self.heads.dim, W):
                record.unsafe_store(i, record.unsafe_load[width=W](i) * shrink)
        for key in range(start, end, W):
            var weight = decay(scores.unsafe_load[width=W](key) - top)
            scores.unsafe_store(key, weight)
            total += weight
        record.unsafe_store(_TOTAL, total)


@fieldwise_init
struct _Queries(Jobs):
    var attention: Attention
    var starts: List[Tuple[Int, Int]]  # A sequence, and the first of its queries
    var stores: Bool

    def job(self, index: Int):
        ref pages = self.attention.pages
        var start = self.starts[index // pages.kv_heads]
        if self.stores:
            self.attention.heads.store(pages, start[0], index % pages.kv_heads)
        self.attention.attend(start[0], index % pages.kv_heads, start[1])


@extensibility.register("pipelines_attention")
struct AttentionOp:
    """If `stores`, rows hold queries, keys and values; if not, queries for keys already cached."""

    @staticmethod
    def execute[
        dim: Int,
        scale: Float32,
        stores: Bool,
        causal: Bool,
        window: Int,
        rotates: Bool,
        norm: Int,
        eps: Float32,
        biased: Bool,
    ](
        result: OutputTensor[dtype=DType.float32, rank=2, ...],
        pool: MutableInputTensor[dtype=DType.float32, rank=5, ...],
        rows: InputTensor[dtype=DType.float32, rank=2, ...],
        offsets: InputTensor[dtype=DType.int32, rank=1, ...],
        lengths: InputTensor[dtype=DType.int32, rank=1, ...],
        table: InputTensor[dtype=DType.int32, rank=2, ...],
        rotation: InputTensor[dtype=DType.float32, rank=2, ...],
        norm_weights: InputTensor[dtype=DType.float32, rank=2, ...],
        bias: InputTensor[dtype=DType.float32, rank=2, ...],
        layer: InputTensor[dtype=DType.int32, rank=1, ...],
        crew: InputTensor[dtype=DType.int64, rank=1, ...],
    ):
        var pages = Pages(pool, table, Int(layer[0]))
        var heads = Heads(
            raw[DType.float32](rows.unsafe_ptr()),
            rows.dim_size(1),
            dim,
            raw[DType.int32](offsets.unsafe_ptr()),
            raw[DType.int32](lengths.unsafe_ptr()),
            raw[DType.float32](rotation.unsafe_ptr()),
            rotates,
            Norm(norm, raw[DType.float32](norm_weights.unsafe_ptr()), eps),
        )
        Attention(
            raw[DType.float32](result.unsafe_ptr()),
            heads,
            pages,
            result.dim_size(1) // dim // pages.kv_heads,
            scale,
            causal,
            window,
            Optional(raw[DType.float32](bias.unsafe_ptr())) if biased else None,
            bias.dim_size(1) // 2,
        ).run(lengths.dim_size(0), stores, Crew(crew))

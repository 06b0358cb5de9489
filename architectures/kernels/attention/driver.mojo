"""Ragged, grouped attention over the paged cache, with an online softmax.

A query's keys are taken a span at a time, each segment of spans gives its own sums, and those are merged
in order. Spans and segments start at multiples of their sizes, whatever the batch, and a masked key adds
exactly zero: a query's bits depend neither on the queries beside it nor on which thread took a segment.
"""

from std.benchmark import keep
from std.math import align_down, align_up, fma, iota

from ..activations import SIGMOID, activate, soft_cap
from ..arithmetic import exp_nonpositive
from ..common import FloatPtr, Floats, W, load_up_to, nth_height, on_stack, prefetch_for_write, store_up_to, tile_height
from .cache_types import CACHE_TYPES, PAGE
from .cuts import Queries, SEGMENT
from .float_products import mix_floats, score_floats
from .integer_products import mix_integers, round_queries, score_integers
from .pages import Heads, Pages, QUERY
from .softmax import clear_sums, copy_sums, merge_sums, softmax
from .tile import QUERY_AT, RECORD, SCORE_SCALE, SPAN, SUMS, Span, TILE_ROWS, TOP, TOTAL

comptime JOB_QUERIES = 6 * TILE_ROWS
comptime _LONG = 512
"""Keys that would not stay cached from one step to the next."""


@fieldwise_init
struct Attention(ImplicitlyCopyable):
    var result: FloatPtr  # [tokens, heads * dim]
    var heads: Heads
    var pages: Pages
    var group: Int  # Query heads for each KV head
    var scale: Float32
    var cap: Float32  # Scores stay within this bound; 0 for none
    var causal: Bool
    var window: Int  # A query sees the keys that are nearer than this; 0 for all
    var bias: Optional[FloatPtr]  # [heads, 2 * reach + 1], by key position less query position
    var reach: Int  # The last PAGE entries at each end of a bias row are equal.
    var sinks: Optional[FloatPtr]  # [heads]: the score of one more key, whose value is zero
    var gated: Bool  # Each query head is followed by a gate, whose sigmoid multiplies its result.

    @always_inline
    def query_count(self, sequence: Int) -> Int:
        return self.heads.count(sequence) * self.group

    @always_inline
    def queries(self, sequence: Int, first: Int) -> Queries:
        """As many as a job takes, with all their keys."""
        var count = min(JOB_QUERIES, self.query_count(sequence) - first)
        var end_key = self._end_key(sequence, self._position(sequence, first + count - 1))
        return Queries(sequence, first, count, self._first_key(self._position(sequence, first)), end_key, True)

    @always_inline
    def _position(self, sequence: Int, query: Int) -> Int:
        return self.heads.length(sequence) - self.heads.count(sequence) + query // self.group

    @always_inline
    def _query_column(self, head: Int) -> Int:
        return head * self.heads.dim * (2 if self.gated else 1)

    @always_inline
    def _first_key(self, position: Int) -> Int:
        return max(0, position + 1 - self.window) if self.window else 0

    @always_inline
    def _end_key(self, sequence: Int, position: Int) -> Int:
        if self.causal:
            return position + 1
        var length = self.heads.length(sequence)
        return min(length, position + self.window) if self.window else length

    @no_inline
    def gather(self, sums: FloatPtr, queries: Queries, kv_head: Int):
        """Fills [queries, SUMS] from the keys that `queries` names."""
        var records = on_stack[DType.float32, JOB_QUERIES * RECORD]()
        var sequence = queries.sequence
        var count = queries.count
        self.pages.prefetch(sequence, kv_head, queries.first_key)
        var padded = count - count % TILE_ROWS + tile_height[TILE_ROWS](count % TILE_ROWS)
        self._read_queries(records, queries, kv_head, padded)

        # A single tile reads a long sequence's pages once.
        var once = self.query_count(sequence) <= TILE_ROWS and self.heads.length(sequence) > _LONG
        var first_segment = align_down(queries.first_key, SEGMENT)
        for segment in range(first_segment, queries.end_key, SEGMENT):
            clear_sums(records, padded, self.pages.width)
            comptime for dtype in CACHE_TYPES:
                if self.pages.hold[dtype]() and once:
                    self._segment[dtype, True](records, queries, kv_head, segment)
                elif self.pages.hold[dtype]():
                    self._segment[dtype, False](records, queries, kv_head, segment)
            if segment == first_segment:
                copy_sums(sums, records, count, self.pages.width)
            else:
                merge_sums(sums, records, RECORD, count, self.pages.width)

    @no_inline
    def _read_queries(self, records: FloatPtr, queries: Queries, kv_head: Int, padded: Int):
        """Also fetches where their results will go. The records beyond them repeat the last."""
        var token, member = divmod(queries.first, self.group)
        for q in range(padded):
            var row = self.heads.first_row(queries.sequence) + token
            var head = kv_head * self.group + member
            self.heads.read(records.unsafe_offset(q * RECORD + QUERY_AT), row, self._query_column(head), QUERY)
            records[unsafe_offset=q * RECORD + SCORE_SCALE] = self.scale
            for i in range(0, self.heads.dim, 16):
                prefetch_for_write(Int(self._result(row, head).unsafe_offset(i)))
            if q + 1 < queries.count:
                token, member = self._next(token, member)
        comptime for dtype in CACHE_TYPES:
            comptime if dtype.is_integral():
                if self.pages.hold[dtype]():
                    for q in range(0, padded, TILE_ROWS):
                        var tile = records.unsafe_offset(q * RECORD)
                        round_queries[dtype](tile, min(TILE_ROWS, padded - q), self.pages.width)

    @always_inline
    def _next(self, token: Int, member: Int) -> Tuple[Int, Int]:
        return (token, member + 1) if member + 1 < self.group else (token + 1, 0)

    @always_inline
    def _result(self, row: Int, head: Int) -> FloatPtr:
        return self.result.unsafe_offset((row * self.pages.kv_heads * self.group + head) * self.heads.dim)

    @no_inline
    def write(self, sums: FloatPtr, queries: Queries, kv_head: Int):
        var dim = self.heads.dim
        var token, member = divmod(queries.first, self.group)
        for q in range(queries.count):
            var row = self.heads.first_row(queries.sequence) + token
            var head = kv_head * self.group + member
            var total = sums.unsafe_load[width=W](q * SUMS + TOTAL).reduce_add()
            var share = 1 / total
            if self.sinks:
                var excess = self.sinks.value()[unsafe_offset=head] - sums[unsafe_offset=q * SUMS + TOP]
                var smaller = exp_nonpositive(Floats(-abs(excess)))[0]
                share = smaller / fma(total, smaller, 1) if excess > 0 else 1 / (total + smaller)
            var gates = self.heads.rows.unsafe_offset(row * self.heads.row_size + self._query_column(head) + dim)
            var target = self._result(row, head)
            for i in range(0, dim, W):
                var value = sums.unsafe_load[width=W](q * SUMS + i) * share
                if self.gated:
                    value *= activate(load_up_to(gates.unsafe_offset(i), dim - i), SIGMOID)
                store_up_to(target.unsafe_offset(i), value, dim - i)
            token, member = self._next(token, member)

    @no_inline
    def _segment[dtype: DType, once: Bool](self, records: FloatPtr, queries: Queries, kv_head: Int, segment: Int):
        """Folds each span of keys and values into each tile of queries."""
        var pages = on_stack[DType.int64, SPAN // PAGE + 1]()
        var scores = on_stack[DType.float32, TILE_ROWS * SPAN]()
        for first_key in range(segment, min(segment + SEGMENT, queries.end_key), SPAN):
            for q in range(0, queries.count, TILE_ROWS):
                var live = min(TILE_ROWS, queries.count - q)
                var first = self._position(queries.sequence, queries.first + q)
                var last = self._position(queries.sequence, queries.first + q + live - 1)
                var start = max(first_key, align_down(self._first_key(first), PAGE))
                var end_key = self._end_key(queries.sequence, last)
                var count = min(first_key + SPAN, end_key) - start
                if count <= 0:
                    continue
                comptime for page in range(SPAN // PAGE + 1):
                    var keys = self.pages.keys(queries.sequence, kv_head, min(start + page * PAGE, end_key - 1))
                    pages[unsafe_offset=page] = Int64(Int(keys))
                var span = Span[dtype, once](pages, self.pages.size, count, self.heads.dim, scores)
                var tile = records.unsafe_offset(q * RECORD)
                var plain = 0  # The first keys, whose products need only their query's scale
                if self._first_key(last) <= start and not self.bias and not self.cap:
                    plain = min(max(self._end_key(queries.sequence, first) - start, 0), count) & -W
                comptime for shape in range(4):
                    comptime ROWS = nth_height[TILE_ROWS](shape)
                    if tile_height[TILE_ROWS](live) == ROWS:
                        comptime if dtype.is_integral():
                            score_integers[ROWS](tile, span)
                        else:
                            score_floats[ROWS](tile, span)
                        if plain < count or count % PAGE:
                            self._mask(tile, scores, queries, kv_head, q, ROWS, start, plain, align_up(count, PAGE))
                        comptime if dtype.is_integral():
                            mix_integers[ROWS](tile, span, softmax[ROWS](tile, span, plain))
                        else:
                            mix_floats[ROWS](tile, span, softmax[ROWS](tile, span, plain))
        keep(pages)
        keep(scores)

    @no_inline
    def _mask(
        self,
        tile: FloatPtr,
        scores: FloatPtr,
        queries: Queries,
        kv_head: Int,
        q: Int,  # The tile's first, among the queries
        rows: Int,
        start: Int,
        low: Int,
        high: Int,
    ):
        """Scales, biases, caps and masks a tile's products with some keys, counted from the position `start`."""
        var token, member = divmod(queries.first + q, self.group)
        for r in range(rows):
            var head = kv_head * self.group + member
            var position = self._position(queries.sequence, 0) + token
            var first_key = Int32(self._first_key(position))
            var end_key = Int32(self._end_key(queries.sequence, position))
            for at in range(low, high, W):
                var score = scores.unsafe_load[width=W](r * SPAN + at) * tile[unsafe_offset=r * RECORD + SCORE_SCALE]
                if self.bias:
                    var distance = min(max(start + at - position, -self.reach), self.reach - W + 1)
                    score += self.bias.value().unsafe_load[width=W](head * (2 * self.reach + 1) + self.reach + distance)
                if self.cap:
                    score = soft_cap(score, self.cap)
                var keys = iota[DType.int32, W](Int32(start + at))
                var is_seen = keys.ge(first_key) & keys.lt(end_key)
                scores.unsafe_store(r * SPAN + at, is_seen.select(score, Floats(Float32.MIN)))
            if q + r + 1 < queries.count:
                token, member = self._next(token, member)

"""Ragged, grouped attention over the paged cache, with an online softmax.

A query's keys are taken a span at a time, each segment of spans gives its own sums, and those are merged
in order. Spans and segments start at multiples of their sizes, whatever the batch, and a masked key adds
exactly zero: a query's bits depend neither on the queries beside it nor on which thread took a segment.
"""

from std.benchmark import keep
from std.math import align_down, fma, iota

from ..activations import SIGMOID, activate, soft_cap
from ..arithmetic import Eight, exp_nonpositive, larger, maximum_of_each
from ..common import FloatPtr, Floats, LOWEST, W, clear, load_up_to, on_stack, store_up_to, tile_height
from .cache_types import CACHE_TYPES, PAGE
from .cuts import Queries, SEGMENT
from .float_products import mix_floats, score_floats
from .integer_products import mix_integers, round_query, score_integers
from .pages import Heads, MAX_DIM, Pages, QUERY
from .tile import QUERY_AT, RECORD, SCORES, SCORE_SCALE, SPAN, SUMS, Span, TILE_ROWS, TOP, TOTAL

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
        self.pages.prefetch_keys(sequence, kv_head, queries.first_key)
        var padded = count - count % TILE_ROWS + tile_height[TILE_ROWS](count % TILE_ROWS)
        for q in range(padded):
            var query = queries.first + min(q, count - 1)
            var row = self.heads.first_row(sequence) + query // self.group
            var column = self._query_column(kv_head * self.group + query % self.group)
            self._read_query(records.unsafe_offset(q * RECORD), row, column)

        # A single tile reads a long sequence's pages once.
        var once = self.query_count(sequence) <= TILE_ROWS and self.heads.length(sequence) > _LONG
        self._clear(sums, SUMS, count)
        for segment in range(align_down(queries.first_key, SEGMENT), queries.end_key, SEGMENT):
            self._clear(records, RECORD, padded)
            for span in range(segment, min(segment + SEGMENT, queries.end_key), SPAN):
                for q in range(0, count, TILE_ROWS):
                    var tile = records.unsafe_offset(q * RECORD)
                    var live = min(TILE_ROWS, count - q)
                    comptime for dtype in CACHE_TYPES:
                        if self.pages.hold[dtype]() and once:
                            self._span[dtype, True](tile, sequence, kv_head, queries.first + q, live, span)
                        elif self.pages.hold[dtype]():
                            self._span[dtype, False](tile, sequence, kv_head, queries.first + q, live, span)
            self.merge(sums, records, RECORD, count)

    @always_inline
    def _read_query(self, record: FloatPtr, row: Int, column: Int):
        record[unsafe_offset=SCORE_SCALE] = self.scale
        comptime for dtype in CACHE_TYPES:
            if self.pages.hold[dtype]():
                comptime if dtype.is_integral():  # The sums' place is still free.
                    clear(record.unsafe_offset(self.heads.dim), self.pages.width - self.heads.dim)
                    self.heads.read(record, row, column, QUERY)
                    var scale = round_query[dtype](record.unsafe_offset(QUERY_AT), record, self.pages.width)
                    record[unsafe_offset=SCORE_SCALE] *= scale
                else:
                    self.heads.read(record.unsafe_offset(QUERY_AT), row, column, QUERY)

    @always_inline
    def _clear(self, sums: FloatPtr, stride: Int, count: Int):
        for at in range(0, count * stride, stride):
            for i in range(0, self.pages.width, W):
                sums.unsafe_store(at + i, Floats(0))
            sums.unsafe_store(at + TOTAL, Floats(0))
            sums[unsafe_offset=at + TOP] = LOWEST

    @no_inline
    def merge(self, sums: FloatPtr, later: FloatPtr, stride: Int, count: Int):
        """Adds the sums of later keys, which lie `stride` apart. Adding cleared ones, or to them, is exact."""
        for q in range(count):
            var ours = sums.unsafe_offset(q * SUMS)
            var theirs = later.unsafe_offset(q * stride)
            var top = max(ours[unsafe_offset=TOP], theirs[unsafe_offset=TOP])
            var tops = Floats(ours[unsafe_offset=TOP])
            tops[1] = theirs[unsafe_offset=TOP]
            var factors = exp_nonpositive(tops - top)
            var kept = Floats(factors[0])
            var added = Floats(factors[1])
            ours[unsafe_offset=TOP] = top
            for i in range(0, self.heads.dim + W, W):
                var at = i if i < self.heads.dim else TOTAL
                ours.unsafe_store(at, fma(theirs.unsafe_load[width=W](at), added, ours.unsafe_load[width=W](at) * kept))

    @no_inline
    def write(self, sums: FloatPtr, queries: Queries, kv_head: Int):
        var dim = self.heads.dim
        for q in range(queries.count):
            var token, member = divmod(queries.first + q, self.group)
            var row = self.heads.first_row(queries.sequence) + token
            var head = kv_head * self.group + member
            var total = sums.unsafe_load[width=W](q * SUMS + TOTAL).reduce_add()
            var share = 1 / total
            if self.sinks:
                var excess = self.sinks.value()[unsafe_offset=head] - sums[unsafe_offset=q * SUMS + TOP]
                var smaller = exp_nonpositive(Floats(-abs(excess)))[0]
                share = smaller / fma(total, smaller, 1) if excess > 0 else 1 / (total + smaller)
            var gates = self.heads.rows.unsafe_offset(row * self.heads.row_size + self._query_column(head) + dim)
            var target = self.result.unsafe_offset((row * self.pages.kv_heads * self.group + head) * dim)
            for i in range(0, dim, W):
                var value = sums.unsafe_load[width=W](q * SUMS + i) * share
                if self.gated:
                    value *= activate(load_up_to(gates.unsafe_offset(i), dim - i), SIGMOID)
                store_up_to(target.unsafe_offset(i), value, dim - i)

    @no_inline
    def _span[
        dtype: DType, once: Bool
    ](self, tile: FloatPtr, sequence: Int, kv_head: Int, first: Int, count: Int, span: Int):
        """Folds the keys and values of one span into a tile of queries."""
        var start = max(span, align_down(self._first_key(self._position(sequence, first)), PAGE))
        var last_key = self._end_key(sequence, self._position(sequence, first + count - 1)) - 1
        var end = min(span + SPAN, last_key + 1)
        if start >= end:
            return
        var seen = Span[dtype, once](self.pages, sequence, kv_head, start, end - start, last_key, self.heads.dim)
        comptime for shape in range(4):
            comptime ROWS = TILE_ROWS if shape == 3 else 1 << shape
            if tile_height[TILE_ROWS](count) == ROWS:
                comptime if dtype.is_integral():
                    score_integers[ROWS](tile, seen)
                    mix_integers[ROWS](tile, seen, self._softmax[ROWS](tile, seen, first, count))
                else:
                    score_floats[ROWS](tile, seen)
                    mix_floats[ROWS](tile, seen, self._softmax[ROWS](tile, seen, first, count))

    @no_inline
    def _softmax[ROWS: Int](self, tile: FloatPtr, span: Span, first: Int, count: Int) -> Eight:
        """Turns products into weights. Returns how much of its sums each query keeps: less if its top score rose."""
        comptime DEGREE = 3 if span.dtype == DType.int8 else (4 if span.dtype == DType.int16 else 5)
        var end = (span.count + PAGE - 1) & -PAGE
        var is_whole = self._first_key(self._position(span.sequence, first + count - 1)) <= span.start
        var plain = self._end_key(span.sequence, self._position(span.sequence, first)) - span.start
        plain = min(max(plain, 0), end) & -W if is_whole and not self.bias and not self.cap else 0

        var maxima = on_stack[DType.float32, 8 * W]()
        var maximum = Array[Floats, 8](fill=Floats(LOWEST))
        var earlier = Eight(LOWEST)
        for key in range(0, plain, W):
            comptime for r in range(ROWS):
                var record = tile.unsafe_offset(r * RECORD)
                var score = record.unsafe_load[width=W](SCORES + key) * record[unsafe_offset=SCORE_SCALE]
                record.unsafe_store(SCORES + key, score)
                maximum[r] = larger(score, maximum[r])
        comptime for r in range(8):
            maxima.unsafe_store(r * W, maximum[r])
        if plain < end:
            for r in range(ROWS):
                var top = self._mask(tile.unsafe_offset(r * RECORD), span, first + min(r, count - 1), plain, end)
                maxima.unsafe_store(r * W, larger(top, maxima.unsafe_load[width=W](r * W)))
        comptime for r in range(ROWS):
            earlier[r] = tile[unsafe_offset=r * RECORD + TOP]
        var tops = larger(maximum_of_each(maxima), earlier)
        keep(maxima)

        var kept = exp_nonpositive(earlier - tops)
        var totals = Array[Floats, ROWS](fill=Floats(0))
        comptime for r in range(ROWS):
            tile[unsafe_offset=r * RECORD + TOP] = tops[r]
            totals[r] = tile.unsafe_load[width=W](r * RECORD + TOTAL) * kept[r]
        for key in range(0, end, W):
            comptime for r in range(ROWS):
                var weight = exp_nonpositive[DEGREE](tile.unsafe_load[width=W](r * RECORD + SCORES + key) - tops[r])
                tile.unsafe_store(r * RECORD + SCORES + key, weight)
                totals[r] += weight
        comptime for r in range(ROWS):
            tile.unsafe_store(r * RECORD + TOTAL, totals[r])
        return kept

    @always_inline
    def _mask(self, record: FloatPtr, span: Span, query: Int, first: Int, end: Int) -> Floats:
        """Scales, biases, caps and masks some of a query's scores. Returns the highest in each lane."""
        var head = span.kv_head * self.group + query % self.group
        var position = self._position(span.sequence, query)
        var first_key = Int32(self._first_key(position))
        var end_key = Int32(self._end_key(span.sequence, position))
        var tops = Floats(LOWEST)
        for at in range(first, end, W):
            var key = span.start + at
            var score = record.unsafe_load[width=W](SCORES + at) * record[unsafe_offset=SCORE_SCALE]
            if self.bias:
                var distance = min(max(key - position, -self.reach), self.reach - W + 1)
                score += self.bias.value().unsafe_load[width=W](head * (2 * self.reach + 1) + self.reach + distance)
            if self.cap:
                score = soft_cap(score, self.cap)
            var keys = iota[DType.int32, W](Int32(key))
            score = (keys.ge(first_key) & keys.lt(end_key)).select(score, Floats(Float32.MIN))
            record.unsafe_store(SCORES + at, score)
            tops = larger(score, tops)
        return tops

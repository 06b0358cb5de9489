"""Ragged, grouped attention over the paged cache, with an online softmax.

A query's keys are taken a span at a time, each segment of spans gives its own sums, and those are merged
in order. Spans and segments start at multiples of their sizes, whatever the batch, and a masked key adds
exactly zero: a query's bits depend neither on the queries beside it nor on which thread took a segment.
"""

from std.math import align_down, ceildiv, fma, iota

from ..activations import SIGMOID, activate, soft_cap
from ..common import FEW_REGISTERS, FloatPtr, Floats, LOWEST, W, exp_nonpositive, on_stack
from ..common import load_up_to, prefetch_l2, prefetch_once, store_up_to, tile_height
from ..weights.formats import BLOCK
from .cache_types import CACHE_TYPES, PAGE, Stored, block_bytes
from .cuts import Queries, SEGMENT
from .pages import Heads, MAX_DIM, Pages, QUERY

comptime TILE_ROWS = 6 if FEW_REGISTERS else 8
"""Queries in a full tile: two accumulators each, with registers left for the operands."""
comptime JOB_QUERIES = 6 * TILE_ROWS
comptime SPAN = 4 * PAGE
comptime _LONG = 512
"""Keys that would not stay cached from one step to the next."""

# A query's sums, as floats. They start with the weighted sum of values so far.
comptime _TOTAL = MAX_DIM  # The sum of weights so far, lane by lane
comptime _TOP = _TOTAL + 16  # The highest score so far
comptime SUMS = _TOP + 32
# Its working memory is a record that starts with them. The odd sizes spread records over the cache's sets.
comptime _QUERY = SUMS
comptime _SCORES = _QUERY + MAX_DIM  # This span's scores, then its softmax weights
comptime _RECORD = _SCORES + SPAN


@no_inline
def _multiply_add[
    dtype: DType, are_keys: Bool, //, once: Bool
](target: FloatPtr, left: FloatPtr, right: Stored[dtype, are_keys], column: Int, depth: Int, height: Int, ahead: Int):
    """For `height` records, `target[:2 * W] = left[:depth] @ right[:depth, column : column + 2 * W]`.

    For values, it is added to the target. Meanwhile it fetches as much from `ahead`, which may be read only `once`.
    """
    comptime PACE = ceildiv(2 * W * block_bytes(dtype), BLOCK)
    comptime for shape in range(4):
        comptime ROWS = TILE_ROWS if shape == 3 else 1 << shape
        if height == ROWS:
            var acc = Array[Floats, 2 * ROWS](fill=Floats(0))
            comptime if not are_keys:
                comptime for i in range(2 * ROWS):
                    acc[i] = target.unsafe_load[width=W](i // 2 * _RECORD + i % 2 * W)
            for first in range(0, depth, BLOCK):
                for i in range(min(BLOCK, depth - first)):
                    comptime for line in range(0, PACE, 64):
                        comptime if once:
                            prefetch_once(ahead + (first + i) * PACE + line)
                        else:
                            prefetch_l2(ahead + (first + i) * PACE + line)
                    var low = right.load(first, i, column)
                    var high = right.load(first, i, column + W)
                    comptime for r in range(ROWS):
                        var value = Floats(left[unsafe_offset=r * _RECORD + first + i])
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
        var records = on_stack[DType.float32, JOB_QUERIES * _RECORD]()
        var sequence = queries.sequence
        var count = queries.count
        self.pages.prefetch_keys(sequence, kv_head, queries.first_key)
        var padded = count - count % TILE_ROWS + tile_height[TILE_ROWS](count % TILE_ROWS)
        for q in range(padded):
            var query = queries.first + min(q, count - 1)
            var row = self.heads.first_row(sequence) + query // self.group
            var column = self._query_column(kv_head * self.group + query % self.group)
            self.heads.read(records.unsafe_offset(q * _RECORD + _QUERY), row, column, QUERY)

        # A single tile reads a long sequence's pages once.
        var once = self.query_count(sequence) <= TILE_ROWS and self.heads.length(sequence) > _LONG
        self._clear(sums, SUMS, count)
        for segment in range(align_down(queries.first_key, SEGMENT), queries.end_key, SEGMENT):
            self._clear(records, _RECORD, padded)
            for span in range(segment, min(segment + SEGMENT, queries.end_key), SPAN):
                for q in range(0, count, TILE_ROWS):
                    var tile = records.unsafe_offset(q * _RECORD)
                    var live = min(TILE_ROWS, count - q)
                    comptime for dtype in CACHE_TYPES:
                        if self.pages.hold[dtype]() and once:
                            self._span[dtype, True](tile, sequence, kv_head, queries.first + q, live, span)
                        elif self.pages.hold[dtype]():
                            self._span[dtype, False](tile, sequence, kv_head, queries.first + q, live, span)
            self.merge(sums, records, _RECORD, count)

    @always_inline
    def _clear(self, sums: FloatPtr, stride: Int, count: Int):
        for at in range(0, count * stride, stride):
            for i in range(0, self.pages.width, W):
                sums.unsafe_store(at + i, Floats(0))
            sums.unsafe_store(at + _TOTAL, Floats(0))
            sums[unsafe_offset=at + _TOP] = LOWEST

    @no_inline
    def merge(self, sums: FloatPtr, later: FloatPtr, stride: Int, count: Int):
        """Adds the sums of later keys, which lie `stride` apart. Adding cleared ones, or to them, is exact."""
        for q in range(count):
            var ours = sums.unsafe_offset(q * SUMS)
            var theirs = later.unsafe_offset(q * stride)
            var top = max(ours[unsafe_offset=_TOP], theirs[unsafe_offset=_TOP])
            var tops = Floats(ours[unsafe_offset=_TOP])
            tops[1] = theirs[unsafe_offset=_TOP]
            var factors = exp_nonpositive(tops - top)
            var kept = Floats(factors[0])
            var added = Floats(factors[1])
            ours[unsafe_offset=_TOP] = top
            for i in range(0, self.heads.dim + W, W):
                var at = i if i < self.heads.dim else _TOTAL
                ours.unsafe_store(at, fma(theirs.unsafe_load[width=W](at), added, ours.unsafe_load[width=W](at) * kept))

    @no_inline
    def write(self, sums: FloatPtr, queries: Queries, kv_head: Int):
        var dim = self.heads.dim
        for q in range(queries.count):
            var token, member = divmod(queries.first + q, self.group)
            var row = self.heads.first_row(queries.sequence) + token
            var head = kv_head * self.group + member
            var total = sums.unsafe_load[width=W](q * SUMS + _TOTAL).reduce_add()
            var share = 1 / total
            if self.sinks:
                var excess = self.sinks.value()[unsafe_offset=head] - sums[unsafe_offset=q * SUMS + _TOP]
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
        comptime BYTES = block_bytes(dtype)
        var height = tile_height[TILE_ROWS](count)
        var dim = self.heads.dim
        var width = self.pages.width
        var queries = tile.unsafe_offset(_QUERY)
        # Each page of keys or values fetches the one that is read next.
        for page in range(start, end, PAGE):
            var keys = Stored[dtype, True](self.pages.keys(sequence, kv_head, page), width)
            var next = self.pages.values(sequence, kv_head, start)
            if page + PAGE < end:
                next = self.pages.keys(sequence, kv_head, page + PAGE)
            for i in range(0, PAGE, 2 * W):
                var scores = tile.unsafe_offset(_SCORES + page - span + i)
                _multiply_add[once](scores, queries, keys, i, dim, height, Int(next) + i * dim * BYTES // BLOCK)
        for q in range(count):
            var head = kv_head * self.group + (first + q) % self.group
            var position = self._position(sequence, first + q)
            self._softmax(tile.unsafe_offset(q * _RECORD), sequence, head, position, span, start, end)
        for page in range(start, end, PAGE):
            var values = Stored[dtype, False](self.pages.values(sequence, kv_head, page), width)
            var next = self.pages.keys(sequence, kv_head, min(page + PAGE, last_key))
            if page + PAGE < end:
                next = next.unsafe_offset(self.pages.size)
            var depth = min(PAGE, end - page)
            var weights = tile.unsafe_offset(_SCORES + page - span)
            for i in range(0, dim, 2 * W):
                _multiply_add[once](tile.unsafe_offset(i), weights, values, i, depth, height, Int(next) + i * BYTES)

    @no_inline
    def _softmax(self, record: FloatPtr, sequence: Int, head: Int, position: Int, span: Int, start: Int, end: Int):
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
            if self.cap:
                score = soft_cap(score, self.cap)
            if key < first_key or key + W > end_key:
                var keys = iota[DType.int32, W](Int32(key))
                var seen = keys.ge(Int32(first_key)) & keys.lt(Int32(end_key))
                score = seen.select(score, Floats(Float32.MIN))
            scores.unsafe_store(key, score)
            tops = score.gt(tops).select(score, tops)
        var top = tops.reduce_max()
        var total = record.unsafe_load[width=W](_TOTAL)
        if top > earlier:
            var shrink = exp_nonpositive(Floats(earlier - top))
            record[unsafe_offset=_TOP] = top
            total *= shrink
            for i in range(0, self.heads.dim, W):
                record.unsafe_store(i, record.unsafe_load[width=W](i) * shrink)
        for key in range(start, end, W):
            var weight = exp_nonpositive(scores.unsafe_load[width=W](key) - top)
            scores.unsafe_store(key, weight)
            total += weight
        record.unsafe_store(_TOTAL, total)

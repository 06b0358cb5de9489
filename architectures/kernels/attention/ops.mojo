"""The attention op and its jobs, which `attention/cuts.mojo` chooses."""

import extensibility
from std.benchmark import keep
from std.math import ceildiv

from ..common import FloatPtr, Scratch, on_stack
from ..norm import Norm, norm_named
from ..tensors import Handle, IntMatrix, IntVector, Matrix, OutMatrix, PagePool, data
from ..threads.pool import Jobs, Ranges, ThreadPool
from .cuts import Cut, Queries, merge_work
from .driver import Attention, JOB_QUERIES
from .pages import Heads, Pages
from .softmax import merge_sums
from .tile import SUMS


@fieldwise_init
struct _Whole(Jobs):
    var attention: Attention
    var cut: Cut
    var pieces: List[Queries]
    var stores: Bool

    def job(self, index: Int):
        var piece, kv_head = self.cut.piece_and_head(index, self.attention.pages.kv_heads)
        var queries = self.pieces[piece]
        if self.stores:
            var heads = self.attention.heads
            heads.store(self.attention.pages, queries.sequence, kv_head, 0, heads.count(queries.sequence))
        var sums = on_stack[DType.float32, JOB_QUERIES * SUMS]()
        self.attention.gather(sums, queries, kv_head)
        self.attention.write(sums, queries, kv_head)
        keep(sums)


@fieldwise_init
struct _Segments(Jobs, Ranges):
    """Its jobs each sum one segment. Its ranges, of (first segment, KV head) pairs, then merge them."""

    var attention: Attention
    var cut: Cut
    var segments: List[Queries]  # Those of the same queries follow each other.
    var firsts: List[Int]
    var memory: FloatPtr  # [segments, kv heads, most, SUMS]

    @always_inline
    def _sums(self, segment: Int, kv_head: Int) -> FloatPtr:
        return self.memory.unsafe_offset((segment * self.attention.pages.kv_heads + kv_head) * self.cut.most * SUMS)

    def job(self, index: Int):
        var segment, kv_head = self.cut.piece_and_head(index, self.attention.pages.kv_heads)
        self.attention.gather(self._sums(segment, kv_head), self.segments[segment], kv_head)

    def run(self, first: Int, end: Int):
        for index in range(first, end):
            var number, kv_head = divmod(index, self.attention.pages.kv_heads)
            var segment = self.firsts[number]
            var sums = self._sums(segment, kv_head)
            while not self.segments[segment].last:
                segment += 1
                var count = self.segments[segment].count
                merge_sums(sums, self._sums(segment, kv_head), SUMS, count, self.attention.pages.width)
            self.attention.write(sums, self.segments[segment], kv_head)


@no_inline
def _parallelize(attention: Attention, sequences: Int, stores: Bool, threads: ThreadPool):
    var kv_heads = attention.pages.kv_heads
    var groups = List[Queries](capacity=sequences)
    for sequence in range(sequences):
        # A causal sequence's last queries cost the most, so they go first.
        for group in reversed(range(ceildiv(attention.query_count(sequence), JOB_QUERIES))):
            groups.append(attention.queries(sequence, group * JOB_QUERIES))
    var cut = Cut.quickest(groups, kv_heads, attention.heads.dim, threads.sharing)
    var is_cut = cut.by_segments or cut.assignment.jobs > len(groups) * kv_heads
    var pieces = cut.pieces(groups) if is_cut else groups^
    # Where no job reads what another writes, as in decoding, one hand-off serves for both.
    var stores_in_job = stores and not is_cut and len(pieces) == sequences
    if stores and not stores_in_job:
        attention.heads.store_all(attention.pages, sequences, threads)
    if not cut.by_segments:
        threads.run(_Whole(attention, cut, pieces^, stores_in_job), cut.assignment)
        return

    var firsts = List[Int]()
    for segment in range(len(pieces)):
        if segment == 0 or pieces[segment - 1].last:
            firsts.append(segment)
    var merges = len(firsts) * kv_heads
    var scratch = Scratch(cut.assignment.jobs * cut.most * SUMS * 4)
    var work = _Segments(attention, cut, pieces^, firsts^, scratch.start[DType.float32]())
    threads.run(work, cut.assignment)
    threads.run_ranges(work, merges, cut.assignment.jobs * merge_work(cut.most, attention.heads.dim) // merges)
    _ = scratch^


@extensibility.register("pipelines_attention")
struct AttentionOp:
    """If `stores`, rows hold queries, keys and values; if not, queries for keys already cached."""

    @staticmethod
    def execute[
        dim: Int,
        scale: Float32,
        cap: Float32,
        stores: Bool,
        causal: Bool,
        window: Int,
        rotates: Bool,
        norm: StaticString,
        eps: Float32,
        norms_values: Bool,
        biased: Bool,
        has_sinks: Bool,
        gated: Bool,
    ](
        result: OutMatrix,
        pool: PagePool,
        rows: Matrix,
        offsets: IntVector,
        lengths: IntVector,
        table: IntMatrix,
        rotation: Matrix,
        norm_weights: Matrix,
        bias: Matrix,
        sinks: Matrix,
        layer: IntVector,
        threads: Handle,
    ):
        var pages = Pages(pool, table, Int(layer[0]), dim)
        var heads = Heads(
            data(rows),
            rows.dim_size(1),
            result.dim_size(1) * (2 if gated else 1),
            dim,
            data(offsets),
            data(lengths),
            data(rotation),
            rotation.dim_size(1) if rotates else 0,
            Norm(norm_named[norm](), data(norm_weights), eps),
            norms_values,
        )
        var attention = Attention(
            data(result),
            heads,
            pages,
            result.dim_size(1) // dim // pages.kv_heads,
            scale,
            cap,
            causal,
            window,
            Optional(data(bias)) if biased else None,
            bias.dim_size(1) // 2,
            Optional(data(sinks)) if has_sinks else None,
            gated,
        )
        _parallelize(attention, lengths.dim_size(0), stores, ThreadPool(threads))

"""The attention op, and how its work is cut into jobs.

A job is up to JOB_QUERIES (token, head) pairs that share a KV head, so each page is read once for
all of them. Where that gives the threads too few jobs, as when one long sequence decodes, a job is
only one segment of the keys, and the segments' sums are merged afterwards.
"""

import extensibility
from extensibility import InputTensor, OutputTensor
from extensibility import _MutableInputTensor as MutableInputTensor
from std.benchmark import keep
from std.math import align_down, ceildiv

from .attention import Attention, JOB_QUERIES, Queries, SEGMENT, SUMS
from .common import FloatPtr, Scratch, on_stack, raw
from .threads import ThreadPool, Jobs
from .norm import Norm, norm_named
from .pages import Heads, Pages

comptime _ENOUGH_JOBS = 4
"""For each thread."""


@fieldwise_init
struct _Whole(Jobs):
    var attention: Attention
    var groups: List[Queries]
    var stores: Bool

    def job(self, index: Int):
        var group, kv_head = divmod(index, self.attention.pages.kv_heads)
        var queries = self.groups[group]
        if self.stores:
            self.attention.heads.store(self.attention.pages, queries.sequence, kv_head)
        var sums = on_stack[DType.float32, JOB_QUERIES * SUMS]()
        self.attention.gather(sums, queries, kv_head)
        self.attention.write(sums, queries, kv_head)
        keep(sums)


@fieldwise_init
struct _Segments(Jobs):
    var attention: Attention
    var segments: List[Queries]  # Those of the same queries follow each other.
    var memory: FloatPtr  # [segments, kv heads, most, SUMS]
    var most: Int

    @always_inline
    def _sums(self, segment: Int, kv_head: Int) -> FloatPtr:
        return self.memory.unsafe_offset((segment * self.attention.pages.kv_heads + kv_head) * self.most * SUMS)

    def job(self, index: Int):
        var segment, kv_head = divmod(index, self.attention.pages.kv_heads)
        self.attention.gather(self._sums(segment, kv_head), self.segments[segment], kv_head)

    def merge(self):
        for kv_head in range(self.attention.pages.kv_heads):
            var first = 0
            for segment in range(len(self.segments)):
                var queries = self.segments[segment]
                var sums = self._sums(first, kv_head)
                if segment > first:
                    self.attention.merge(sums, self._sums(segment, kv_head), SUMS, queries.count)
                if queries.last:
                    self.attention.write(sums, queries, kv_head)
                    first = segment + 1


@no_inline
def _parallelize(attention: Attention, sequences: Int, stores: Bool, threads: ThreadPool):
    var kv_heads = attention.pages.kv_heads
    var groups = List[Queries](capacity=sequences)
    var longest = 0
    for sequence in range(sequences):
        # A causal sequence's last queries cost the most, so they go first.
        for group in reversed(range(ceildiv(attention.query_count(sequence), JOB_QUERIES))):
            var queries = attention.queries(sequence, group * JOB_QUERIES)
            longest = max(longest, queries.end_key - queries.first_key)
            groups.append(queries)
    var jobs = len(groups) * kv_heads
    var whole = jobs >= _ENOUGH_JOBS * threads.size or longest <= SEGMENT
    # Where no job reads what another writes, as in decoding, one hand-off serves for both.
    var stores_in_job = stores and whole and len(groups) == sequences
    if stores and not stores_in_job:
        attention.heads.store_all(attention.pages, sequences, threads)
    if whole:
        threads.run(_Whole(attention, groups^, stores_in_job), jobs)
        return

    var segments = List[Queries]()
    var most = 0
    for queries in groups:
        most = max(most, queries.count)
        for start in range(align_down(queries.first_key, SEGMENT), queries.end_key, SEGMENT):
            var segment = queries
            segment.first_key = max(start, queries.first_key)
            segment.end_key = min(start + SEGMENT, queries.end_key)
            segment.last = segment.end_key == queries.end_key
            segments.append(segment)
    jobs = len(segments) * kv_heads
    var scratch = Scratch(jobs * most * SUMS * 4)
    var work = _Segments(attention, segments^, scratch.start[DType.float32](), most)
    threads.run(work, jobs)
    work.merge()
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
        result: OutputTensor[dtype=DType.float32, rank=2, ...],
        pool: MutableInputTensor[dtype=DType.uint8, rank=5, ...],
        rows: InputTensor[dtype=DType.float32, rank=2, ...],
        offsets: InputTensor[dtype=DType.int32, rank=1, ...],
        lengths: InputTensor[dtype=DType.int32, rank=1, ...],
        table: InputTensor[dtype=DType.int32, rank=2, ...],
        rotation: InputTensor[dtype=DType.float32, rank=2, ...],
        norm_weights: InputTensor[dtype=DType.float32, rank=2, ...],
        bias: InputTensor[dtype=DType.float32, rank=2, ...],
        sinks: InputTensor[dtype=DType.float32, rank=2, ...],
        layer: InputTensor[dtype=DType.int32, rank=1, ...],
        threads: InputTensor[dtype=DType.int64, rank=1, ...],
    ):
        var pages = Pages(pool, table, Int(layer[0]), dim)
        var heads = Heads(
            raw[DType.float32](rows.unsafe_ptr()),
            rows.dim_size(1),
            result.dim_size(1) * (2 if gated else 1),
            dim,
            raw[DType.int32](offsets.unsafe_ptr()),
            raw[DType.int32](lengths.unsafe_ptr()),
            raw[DType.float32](rotation.unsafe_ptr()),
            rotation.dim_size(1) if rotates else 0,
            Norm(norm_named[norm](), raw[DType.float32](norm_weights.unsafe_ptr()), eps),
            norms_values,
        )
        var attention = Attention(
            raw[DType.float32](result.unsafe_ptr()),
            heads,
            pages,
            result.dim_size(1) // dim // pages.kv_heads,
            scale,
            cap,
            causal,
            window,
            Optional(raw[DType.float32](bias.unsafe_ptr())) if biased else None,
            bias.dim_size(1) // 2,
            Optional(raw[DType.float32](sinks.unsafe_ptr())) if has_sinks else None,
            gated,
        )
        _parallelize(attention, lengths.dim_size(0), stores, ThreadPool(threads))

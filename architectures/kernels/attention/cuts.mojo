"""Where attention is cut. `threads/sharing.mojo` has the terms.

A job is a few dozen (token, head) pairs that share a KV head, so each page is read once for all of them. Where that gives
the threads too few or uneven jobs, a job takes one segment of the keys, or fewer of the pairs, or both.
"""

from std.math import align_down, ceildiv

from ..threads.sharing import Assignment, NUMBER_WORK, READ_ROWS, Sharing

comptime SEGMENT = 256
"""Keys whose sums are made apart from all others'."""
comptime _MOST_SUMS = 256
"""About as many queries' sums, of 2 KB each, may wait in memory for each thread."""
comptime _FEWER_QUERIES = [24, 12, 4, 2, 1]


@fieldwise_init
struct Queries(ImplicitlyCopyable):
    """Some of one sequence's (token, head) pairs for a KV head, and keys that they see."""

    var sequence: Int
    var first: Int
    var count: Int
    var first_key: Int
    var end_key: Int
    var last: Bool  # They see no keys beyond these.


@always_inline
def attention_work(queries: Int, keys: Int, dim: Int) -> Int:
    return 4 * dim * keys * (queries + READ_ROWS)


@always_inline
def merge_work(queries: Int, dim: Int) -> Int:
    """Of one segment's sums."""
    return queries * dim * NUMBER_WORK


@fieldwise_init
struct Cut(TrivialRegisterPassable):
    var most: Int  # Queries in a job
    var by_segments: Bool
    var assignment: Assignment
    var time: Int  # An estimate: the work of the thread that has most, and the hand-offs
    var work: Int

    @staticmethod
    def quickest(groups: List[Queries], kv_heads: Int, dim: Int, sharing: Sharing) -> Self:
        """`groups` have all their keys. Each is there once for every KV head."""
        var most = 0
        for queries in groups:
            most = max(most, queries.count)
        var best = Self._weighed(most, False, groups, kv_heads, dim, sharing)
        var good_enough = best.work // sharing.threads * 21 // 20 + 2 * sharing.grain
        if best.time <= good_enough:
            return best
        best = best._or(Self._weighed(most, True, groups, kv_heads, dim, sharing))
        comptime for fewer in _FEWER_QUERIES:
            if fewer < most and best.time > good_enough:
                best = best._or(Self._weighed(fewer, False, groups, kv_heads, dim, sharing))
                best = best._or(Self._weighed(fewer, True, groups, kv_heads, dim, sharing))
        return best

    def pieces(self, groups: List[Queries]) -> List[Queries]:
        """A job is one of these and a KV head. The segments of the same queries follow each other."""
        var pieces = List[Queries](capacity=len(groups))
        for group in groups:
            for first in range(0, group.count, self.most):
                var piece = group
                piece.first = group.first + first
                piece.count = min(self.most, group.count - first)
                if not self.by_segments:
                    pieces.append(piece)
                    continue
                for start in range(align_down(group.first_key, SEGMENT), group.end_key, SEGMENT):
                    piece.first_key = max(start, group.first_key)
                    piece.end_key = min(start + SEGMENT, group.end_key)
                    piece.last = piece.end_key == group.end_key
                    pieces.append(piece)
        return pieces^

    @always_inline
    def piece_and_head(self, job: Int, kv_heads: Int) -> Tuple[Int, Int]:
        if not self.by_segments or self.most > READ_ROWS:  # Pieces may differ widely, so each thread gets some of all.
            return divmod(job, kv_heads)
        # Decoding is bound by memory, and a segment fetches the start of the next one.
        var head, piece = divmod(self.assignment.place(job), self.assignment.jobs // kv_heads)
        return (piece, head)

    @always_inline
    def _or(self, other: Self) -> Self:
        return other if other.time < self.time else self

    @staticmethod
    @no_inline
    def _weighed(
        most: Int, by_segments: Bool, groups: List[Queries], kv_heads: Int, dim: Int, sharing: Sharing
    ) -> Self:
        var jobs = 0
        var work = 0
        var largest = 0
        for group in groups:
            var keys = group.end_key - group.first_key
            var parts = ceildiv(group.count, most)
            var segments = ceildiv(group.end_key, SEGMENT) - group.first_key // SEGMENT if by_segments else 1
            jobs += kv_heads * parts * segments
            work += kv_heads * (attention_work(group.count, keys, dim) + (parts - 1) * attention_work(0, keys, dim))
            var job_keys = min(keys, SEGMENT) if by_segments else keys
            largest = max(largest, attention_work(min(group.count, most), job_keys, dim))
        var assignment = sharing.assign(jobs, work)
        var time = max(largest, min(assignment.held_by(0) * largest, work // assignment.threads + work // jobs * 3 // 4))
        if by_segments:
            time += assignment.held_by(0) * merge_work(most, dim)
            if jobs * most > _MOST_SUMS * (sharing.threads + 8):
                time = Int.MAX // 2
        # A finer cut needs the new keys stored beforehand, and segments merged afterwards.
        var hand_offs = 2 if by_segments else Int(jobs > kv_heads * len(groups))
        return Self(most, by_segments, assignment, time + hand_offs * sharing.grain, work)

"""How threads share a matmul of a single tile of rows, which is bound by memory.

Each thread has the same share of every matrix, so that it can fetch it beforehand, and reads it in order.
One that has finished takes the far half of what is left of the next one's. Panels that do not divide evenly
are shared by segments of their inputs, and the thread that brings a panel's last sums adds them all up.
"""

from std.atomic import Atomic
from std.benchmark import keep

from ..common import BytePtr, FloatPtr, Scratch, on_stack
from ..threads.lookahead import Region
from ..threads.pool import Jobs, ThreadPool
from ..threads.sharing import Assignment
from ..weights.panels import PANEL
from .cuts import MOST_SHARES, Shares
from .driver import Matmul

comptime _STACK_BYTES = 64 * 1024
comptime _SHARE_BYTES = 128
"""No two shares have a cache line in common."""


@fieldwise_init
struct _Share(TrivialRegisterPassable):
    """The panels that nobody has claimed: the first in the low half of a word, and their end in the high half."""

    var word: Pointer[Atomic[Int64], MutUntrackedOrigin]

    @always_inline
    def reset(self, first: Int, end: Int):
        self.word.unsafe_write(Atomic[Int64](Int64(end << 32 | first)))

    @always_inline
    def claim_first(self) -> Optional[Int]:
        var seen = Int(self.word[].fetch_add(1))
        var first = seen & 0xFFFFFFFF
        return Optional(first) if first < seen >> 32 else None

    @always_inline
    def claim_far_half(self) -> Tuple[Int, Int]:
        """Empty if none are left."""
        while True:
            var seen = self.word[].load()
            var first = Int(seen) & 0xFFFFFFFF
            var end = Int(seen) >> 32
            if first >= end:
                return (0, 0)
            var middle = (first + end) // 2
            if self.word[].compare_exchange(seen, Int64(middle << 32 | first)):
                return (middle, end)


@fieldwise_init
struct _Streams[weight_type: StaticString](Jobs):
    var matmul: Matmul[Self.weight_type]
    var shares: Shares
    var coming: Region  # The next matrix
    var claims: BytePtr
    var cut: BytePtr  # For each panel that is cut: a count of its finished segments, and the sums of each

    comptime SEGMENT_FLOATS = Matmul[Self.weight_type].ROWS * PANEL

    @always_inline
    def share(self, index: Int) -> _Share:
        var address = Int(self.claims) + index % self.shares.count * _SHARE_BYTES
        return _Share(Pointer[Atomic[Int64], MutUntrackedOrigin](unsafe_from_address=address))

    @always_inline
    def cut_panel_bytes(self) -> Int:
        return _SHARE_BYTES + self.shares.shape.segments() * Self.SEGMENT_FLOATS * 4

    @always_inline
    def finished(self, cut_panel: Int) -> Pointer[Atomic[Int64], MutUntrackedOrigin]:
        var address = Int(self.cut) + cut_panel * self.cut_panel_bytes()
        return Pointer[Atomic[Int64], MutUntrackedOrigin](unsafe_from_address=address)

    def job(self, index: Int):
        var size = self.matmul.staged_bytes(self.matmul.rows)
        if size <= _STACK_BYTES:
            var staged = on_stack[DType.uint8, _STACK_BYTES]()
            self._run(staged, index)
            keep(staged)
        else:
            var scratch = Scratch(size)
            self._run(scratch.start[DType.uint8](), index)
            _ = scratch^

    @no_inline
    def _run(self, staged: BytePtr, index: Int):
        var low, high = self.shares.panels(index)
        var then = self.coming.share(index)[0] or self.matmul.address_of(low)
        self.matmul.prefetch_start(low)
        self.matmul.stage(staged, 0, self.matmul.rows)
        if self.shares.whole < self.matmul.panels:
            self._run_segments(staged, index)
        var own = self.share(index)
        var panel = own.claim_first()
        while panel:
            self.matmul.stream(staged, panel.value(), low, high, then)
            panel = own.claim_first()
        while True:
            var first, end = self.share(index + 1).claim_far_half()
            if first == end:
                return
            self.matmul.prefetch_start(first)
            for stolen in range(first, end):
                self.matmul.stream(staged, stolen, first, end, then)

    @no_inline
    def _run_segments(self, staged: BytePtr, index: Int):
        var segments = self.shares.shape.segments()
        var first, end = self.shares.segments(index)
        while first < end:
            var cut_panel, low = divmod(first, segments)
            var count = min(segments - low, end - first)
            var panel = self.shares.whole + cut_panel
            var sums = FloatPtr(unsafe_from_address=Int(self.finished(cut_panel)) + _SHARE_BYTES)
            for segment in range(low, low + count):
                self.matmul.multiply_segment(sums.unsafe_offset(segment * Self.SEGMENT_FLOATS), staged, panel, segment)
            if Int(self.finished(cut_panel)[].fetch_add(Int64(count))) + count == segments:
                self.matmul.finish_segments(sums, Self.SEGMENT_FLOATS, panel)
            first += count


@no_inline
def stream_in_shares[weight_type: StaticString](matmul: Matmul[weight_type], threads: ThreadPool):
    var shares = Shares(matmul.shape(), matmul.rows, threads.sharing)
    var fetched = shares.whole if shares.whole else matmul.panels
    threads.note_matrix(Region(Int(matmul.weights), fetched * matmul.panel_bytes, shares.count), looks_ahead=True)
    var claims = on_stack[DType.uint8, MOST_SHARES * _SHARE_BYTES]()
    var streams = _Streams(matmul, shares, threads.coming_matrix(), claims, claims)
    for index in range(shares.count):
        var first, end = shares.panels(index)
        streams.share(index).reset(first, end)
    var assignment = Assignment(shares.count, shares.count)
    if shares.whole == matmul.panels:
        threads.run(streams, assignment)
    else:
        var scratch = Scratch((matmul.panels - shares.whole) * streams.cut_panel_bytes())
        streams.cut = scratch.start[DType.uint8]()
        for cut_panel in range(matmul.panels - shares.whole):
            streams.finished(cut_panel).unsafe_write(Atomic[Int64](0))
        threads.run(streams, assignment)
        _ = scratch^
    keep(claims)

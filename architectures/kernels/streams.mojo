"""How threads share a matmul of a single tile of rows, which is bound by memory.

Each thread has the same share of every matrix, so that it can fetch it beforehand, and reads it in one line.
One that has finished takes the far half of what is left of another's.
"""

from std.atomic import Atomic
from std.benchmark import keep

from .common import BytePtr, Scratch, on_stack
from .matmul import Matmul
from .threads import Jobs, ThreadPool

comptime _STACK_BYTES = 64 * 1024
comptime _MOST_SHARES = 256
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
    var shares: BytePtr
    var count: Int

    @always_inline
    def share(self, index: Int) -> _Share:
        var address = Int(self.shares) + index % self.count * _SHARE_BYTES
        return _Share(Pointer[Atomic[Int64], MutUntrackedOrigin](unsafe_from_address=address))

    def job(self, index: Int):
        self.job_on(index, index)

    def job_on(self, index: Int, thread: Int):
        var size = self.matmul.staged_bytes(self.matmul.rows)
        if size <= _STACK_BYTES:
            var staged = on_stack[DType.uint8, _STACK_BYTES]()
            self._run(staged, index, thread)
            keep(staged)
        else:
            var scratch = Scratch(size)
            self._run(scratch.start[DType.uint8](), index, thread)
            _ = scratch^

    @no_inline
    def _run(self, staged: BytePtr, index: Int, thread: Int):
        """Every job empties another share, so all get done whichever threads turn up."""
        self.matmul.prefetch_start(self.matmul.panels * (thread % self.count) // self.count)
        self.matmul.stage(staged, 0, self.matmul.rows)
        var own = self.share(thread)
        var panel = own.claim_first()
        while panel:
            self.matmul.stream(staged, panel.value(), panel.value() + 1)
            panel = own.claim_first()
        while True:
            var first, end = self.share(index + 1).claim_far_half()
            if first == end:
                return
            self.matmul.prefetch_start(first)
            self.matmul.stream(staged, first, end)


@no_inline
def stream_in_shares[weight_type: StaticString](matmul: Matmul[weight_type], threads: ThreadPool):
    var count = min(min(threads.size, matmul.panels), _MOST_SHARES)
    var shares = on_stack[DType.uint8, _MOST_SHARES * _SHARE_BYTES]()
    var streams = _Streams(matmul, shares, count)
    for index in range(count):
        streams.share(index).reset(matmul.panels * index // count, matmul.panels * (index + 1) // count)
    threads.run(streams, count)
    keep(shares)

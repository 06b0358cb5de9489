"""Shares a kernel's jobs between threads.

A decoding step is about five short kernels a layer, and handing each to MAX's own pool costs as much
as a small matmul. So a graph's first kernel borrows MAX's threads as workers, which watch one cache
line for jobs, and its last op gives them back. A worker that is late or absent delays nothing: the
thread that submits jobs takes them too.
"""

import extensibility
from extensibility import InputTensor, OutputTensor
from extensibility import _MutableInputTensor as MutableInputTensor
from std.atomic import Atomic
from std.ffi import external_call
from std.runtime import parallelism_level
from std.runtime._asyncrt import TaskGroup
from std.sys import CompilationTarget, llvm_intrinsic, size_of

from .lookahead import HISTORY, Lookahead, Region

comptime _QUEUE_BYTES = 504
comptime _POLITE_SPINS = 1024
"""After this many, a waiting thread offers its core to others."""
comptime _PATIENT_SPINS = 64 * _POLITE_SPINS
"""After this many between two kernels, a worker leaves: the graph may be queued behind it. A kernel restarts it."""


trait Jobs:
    def job(self, index: Int):
        """Does one part of the work. Parts may run in any order, on any thread."""
        ...

    def job_on(self, index: Int, thread: Int):
        """For jobs that gain from knowing where they run. The submitter is 0. Two workers may have the same number."""
        self.job(index)


def _run_job[J: Jobs](address: Int, index: Int, thread: Int):
    Pointer[J, MutUntrackedOrigin](unsafe_from_address=address)[].job_on(index, thread)


def _no_job(address: Int, index: Int, thread: Int):
    pass


@always_inline
def _pause(spins: Int):
    if spins % _POLITE_SPINS == _POLITE_SPINS - 1:
        _ = external_call["sched_yield", Int32]()
    comptime if CompilationTarget.is_x86():
        llvm_intrinsic["llvm.x86.sse2.pause", NoneType]()


struct _Queue:
    var unclaimed: Atomic[Int64]  # Negative once the graph has ended
    var unfinished: Atomic[Int64]
    var coming: Region  # The matrix that idle threads fetch
    var count: Int
    var address: Int
    var run: def(Int, Int, Int) thin -> None
    var busy: Atomic[Int64]  # Held by the kernel that has jobs here, and for good once the graph has ended
    var workers: Atomic[Int64]
    var matmuls: Atomic[Int64]  # That this graph has begun
    var tasks: TaskGroup

    def __init__(out self):
        self.unclaimed = Atomic[Int64](0)
        self.unfinished = Atomic[Int64](0)
        self.busy = Atomic[Int64](0)
        self.workers = Atomic[Int64](0)
        self.matmuls = Atomic[Int64](0)
        self.coming = Region(0, 0)
        self.count = 0
        self.address = 0
        self.run = _no_job
        self.tasks = TaskGroup()

    @always_inline
    def take_job(mut self, thread: Int) -> Int64:
        """Does a job if it can claim one. Returns how many it saw unclaimed."""
        var seen = self.unclaimed.load()
        var expected = seen
        if seen > 0 and self.unclaimed.compare_exchange(expected, seen - 1):
            # Read only now: the submitter cannot go on to other work before this job is finished.
            self.run(self.address, self.count - Int(seen), thread)
            _ = self.unfinished.fetch_sub(1)
        return seen


@always_inline
def _queue(address: Int) -> Pointer[_Queue, MutUntrackedOrigin]:
    return Pointer[_Queue, MutUntrackedOrigin](unsafe_from_address=(address + 63) & ~63)


__async def _work(address: Int, thread: Int, threads: Int):
    ref queue = _queue(address)[]
    var lookahead = Lookahead(thread, threads)
    var idle = 0
    while idle < _PATIENT_SPINS or queue.busy.load():
        var seen = queue.take_job(thread)
        if seen < 0:
            return
        if seen:
            idle = 0
        elif not lookahead.fetch(queue.coming):
            idle += 1
            _pause(idle)
    _ = queue.workers.fetch_sub(1)


struct ThreadPool(TrivialRegisterPassable):
    var address: Int
    var size: Int

    @always_inline
    def __init__(out self, handle: InputTensor[dtype=DType.int64, rank=1, ...]):
        self.address = Int(handle[0])
        self.size = Int(handle[1])

    @always_inline
    def run[J: Jobs](self, jobs: J, count: Int):
        """Returns when jobs 0 to `count - 1` are done."""
        self._submit(_run_job[J], Int(Pointer(to=jobs)), count)
        _ = jobs

    @always_inline
    def note_matrix(self, matrix: Region, *, looks_ahead: Bool):
        """Called for each matmul. If it `looks_ahead`, idle threads fetch the matrix that followed it last time."""
        ref queue = _queue(self.address)[]
        var history = Pointer[Region, MutUntrackedOrigin](unsafe_from_address=self.address + _QUEUE_BYTES)
        var number = Int(queue.matmuls.fetch_add(1))
        history[unsafe_offset=number % HISTORY] = matrix
        queue.coming = history[unsafe_offset=(number + 1) % HISTORY] if looks_ahead else Region(0, 0)

    @always_inline
    def expect_matrix(self, matrix: Region):
        """Has idle threads fetch this one instead."""
        _queue(self.address)[].coming = matrix

    @no_inline
    def _submit(self, run: def(Int, Int, Int) thin -> None, address: Int, count: Int):
        ref queue = _queue(self.address)[]
        var free = Int64(0)
        # MAX is free to run independent ops side by side; the second then works alone.
        if count <= 1 or self.size == 1 or not queue.busy.compare_exchange(free, 1):
            for index in range(count):
                run(address, index, 0)
            return
        queue.run = run
        queue.address = address
        queue.count = count
        queue.unfinished.store(Int64(count - 1))
        queue.unclaimed.store(Int64(count - 1))
        for _ in range(Int(queue.workers.load()), self.size - 1):
            var thread = Int(queue.workers.fetch_add(1)) + 1
            queue.tasks.create_task(_work(self.address, thread, self.size))
        run(address, 0, 0)
        var lookahead = Lookahead(0, self.size)
        var spins = 0
        while queue.unfinished.load():
            if not queue.take_job(0) and not lookahead.fetch(queue.coming):
                spins += 1
                _pause(spins)
        queue.busy.store(0)


@extensibility.register("pipelines_start_threads")
struct StartThreadsOp:
    """`memory` holds the thread count, then room for the queue, then the matrices that the last graph read.

    The other ops take the handle.
    """

    @staticmethod
    def execute(
        handle: OutputTensor[dtype=DType.int64, rank=1, ...],
        memory: MutableInputTensor[dtype=DType.int64, rank=1, ...],
    ) raises:
        comptime assert size_of[_Queue]() + 64 <= _QUEUE_BYTES, "the queue has outgrown its part of the memory"
        if memory.dim_size(0) * 8 < 8 + _QUEUE_BYTES + HISTORY * size_of[Region]():
            raise Error("the thread pool's memory is too small")
        var threads = min(Int(memory[0]), parallelism_level())
        var address = Int(memory.unsafe_ptr()) + 8
        _queue(address).unsafe_write(_Queue())
        handle[0] = Int64(address)
        handle[1] = Int64(threads)


@extensibility.register("pipelines_stop_threads")
struct StopThreadsOp:
    """`last` is the graph's last result; taking it puts this op after the kernels that lead to it.

    MAX may run any other kernel beside this op or after it. That one finishes first, or works alone.
    """

    @staticmethod
    def execute(
        memory: MutableInputTensor[dtype=DType.int64, rank=1, ...],
        last: InputTensor[dtype=DType.float32, rank=2, ...],
    ):
        var queue = _queue(Int(memory.unsafe_ptr()) + 8)
        var free = Int64(0)
        var spins = 0
        while not queue[].busy.compare_exchange(free, 1):
            free = 0
            spins += 1
            _pause(spins)
        queue[].unclaimed.store(-1)
        queue[].tasks.wait()
        queue.unsafe_deinit_pointee()

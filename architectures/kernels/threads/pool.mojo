"""Runs a kernel's jobs on several threads.

A decoding step is about five short kernels a layer, and handing each to MAX's own pool costs as much as a small
matmul. So a graph borrows MAX's threads as helpers, and its last op sends them back.

No cache line is written by many threads. The submitter announces a call on boards, which eight helpers each only
read. A thread claims its jobs in a lane of its own, and only then looks into a few others. A helper that is late or
absent delays nothing: the submitter takes whatever is unclaimed, and a graph ends without waiting for helpers to leave.
"""

import extensibility
from extensibility import OutputTensor
from std.atomic import Atomic, Ordering
from std.ffi import external_call
from std.math import align_up, ceildiv
from std.runtime import parallelism_level
from std.runtime._asyncrt import TaskGroup
from std.sys import CompilationTarget, llvm_intrinsic, size_of

from ..tensors import Handle, Matrix, ThreadMemory
from .lookahead import HISTORY, Lookahead, Region
from .sharing import Assignment, Sharing

comptime _LINE = 128
"""A cache line of Apple's processors, and the pair that others fetch together."""
comptime _BOARD_READERS = 8
comptime _MOST_THREADS = 512
comptime _POLITE_SPINS = 1024
"""After this many, a waiting thread offers its core to others."""
comptime _PATIENT_SPINS = 64 * _POLITE_SPINS
"""After this many between two kernels, a helper leaves: the graph may be queued behind it. A kernel restarts it."""
comptime _MOST_GRAPHS = 64
"""That may follow each other while some helper has yet to leave."""
comptime _ENDED = -1

comptime _Run = def(Int, Int) thin -> None


trait Jobs:
    def job(self, index: Int):
        """Does one part of the work. Parts may run in any order, on any thread."""
        ...


trait Ranges:
    def run(self, first: Int, end: Int):
        """As a job, for work that comes in equal units, such as rows."""
        ...


@fieldwise_init
struct _RangeJobs[R: Ranges](Jobs):
    var ranges: Pointer[Self.R, MutUntrackedOrigin]
    var units: Int
    var assignment: Assignment

    def job(self, index: Int):
        var first, end = self.assignment.part(self.units, index)
        self.ranges[].run(first, end)


def _run_job[J: Jobs](address: Int, index: Int):
    Pointer[J, MutUntrackedOrigin](unsafe_from_address=address)[].job(index)


@always_inline
def _pause(spins: Int):
    if spins % _POLITE_SPINS == _POLITE_SPINS - 1:
        _ = external_call["sched_yield", Int32]()
    comptime if CompilationTarget.is_x86():
        llvm_intrinsic["llvm.x86.sse2.pause", NoneType]()
    elif CompilationTarget.has_neon():  # Most Arm cores ignore `yield`, but this barrier makes them wait a little.
        llvm_intrinsic["llvm.aarch64.isb", NoneType](Int32(15))


@fieldwise_init
struct _Call(TrivialRegisterPassable):
    """A kernel's number and its assignment, in a word that can be read at once. Numbers only rise."""

    var word: Int

    @always_inline
    def __init__(out self, number: Int, assignment: Assignment):
        self.word = number << 32 | assignment.jobs << 10 | assignment.threads

    @always_inline
    def assignment(self) -> Assignment:
        return Assignment((self.word & 0xFFFFFFFF) >> 10, self.word & 1023)

    @always_inline
    def claims(self, jobs: Int) -> Int64:
        """A lane's word when so many of its jobs have been claimed, and none is running."""
        return Int64(self.word >> 32 << 32 | jobs << 10)


struct _Board:
    var call: Atomic[Int64]
    var run: _Run
    var address: Int
    var coming: Region  # The matrix that idle threads fetch


struct _Lane:
    # A call's number, its jobs that were claimed, and those that are running. An older number means none yet.
    var claims: Atomic[Int64]
    var has_helper: Atomic[Int64]


struct _Header:
    var is_made: Bool  # The memory starts as zeros.
    var threads: Int
    var graphs: Int
    var calls: Int
    var coming: Region
    var busy: Atomic[Int64]  # Held by the kernel that has jobs here, and from a graph's end to the next one's start
    var staffed: Atomic[Int64]  # The lanes before this one are known to have helpers.
    var matmuls: Atomic[Int64]  # That this graph has begun
    var tasks: TaskGroup

    def __init__(out self, threads: Int):
        self.is_made = True
        self.threads = threads
        self.graphs = 0
        self.calls = 0
        self.coming = Region.nothing()
        self.busy = Atomic[Int64](0)
        self.staffed = Atomic[Int64](0)
        self.matmuls = Atomic[Int64](0)
        self.tasks = TaskGroup()


@fieldwise_init
struct _Memory(TrivialRegisterPassable):
    """The header, the matrices that the last graph read, and for each eight threads a board and their lanes."""

    comptime HISTORY_START = 2 * _LINE
    comptime BOARDS_START = Self.HISTORY_START + align_up(HISTORY * size_of[Region](), _LINE)
    comptime BOARD_AND_LANES = (1 + _BOARD_READERS) * _LINE

    var address: Int

    @always_inline
    def __init__(out self, memory: ThreadMemory):
        """After the caller's two words."""
        self.address = align_up(Int(memory.unsafe_ptr()) + 16, _LINE)

    @always_inline
    def header(self) -> Pointer[_Header, MutUntrackedOrigin]:
        comptime assert size_of[_Header]() <= Self.HISTORY_START, "the header has outgrown its part of the memory"
        return Pointer[_Header, MutUntrackedOrigin](unsafe_from_address=self.address)

    @always_inline
    def history(self, matmul: Int) -> Pointer[Region, MutUntrackedOrigin]:
        var first = Pointer[Region, MutUntrackedOrigin](unsafe_from_address=self.address + Self.HISTORY_START)
        return first.unsafe_offset(matmul % HISTORY)

    @always_inline
    def board(self, thread: Int) -> Pointer[_Board, MutUntrackedOrigin]:
        var start = self.address + Self.BOARDS_START + thread // _BOARD_READERS * Self.BOARD_AND_LANES
        return Pointer[_Board, MutUntrackedOrigin](unsafe_from_address=start)

    @always_inline
    def lane(self, thread: Int) -> Pointer[_Lane, MutUntrackedOrigin]:
        var start = Int(self.board(thread)) + (1 + thread % _BOARD_READERS) * _LINE
        return Pointer[_Lane, MutUntrackedOrigin](unsafe_from_address=start)

    @always_inline
    def empty_lane(self, owner: Int, call: _Call, board: _Board):
        """Does a lane's jobs until all are claimed. If the call is over, the lane's word has passed them already."""
        ref claims = self.lane(owner)[].claims
        var none = call.claims(0)
        var all = call.claims(call.assignment().held_by(owner))
        var seen = claims.load()
        while seen < all:
            var before = max(seen, none)
            if claims.compare_exchange(seen, before + (1 << 10) + 1):
                # The board is read only now: the submitter cannot go on before this job is finished.
                board.run(board.address, owner + Int((before - none) >> 10) * call.assignment().threads)
                seen = claims.fetch_sub(1) - 1

    def announce_to_all(self, word: Int):
        for thread in range(0, self.header()[].threads, _BOARD_READERS):
            self.board(thread)[].call.store(Int64(word))

    def has_helpers(self) -> Bool:
        for thread in range(1, self.header()[].threads):
            if self.lane(thread)[].has_helper.load():
                return True
        return False

    def join(self):
        """Waits until every helper has left."""
        ref header = self.header()[]
        if not header.is_made:
            return
        self.announce_to_all(_ENDED)
        header.tasks.wait()
        for thread in range(header.threads):
            self.lane(thread)[].claims.store(0)
        header.is_made = False
        self.header().unsafe_deinit_pointee()


__async def _help(address: Int, thread: Int):
    var memory = _Memory(address)
    ref board = memory.board(thread)[]
    var lookahead = Lookahead(thread)
    var served = 0
    var idle = 0
    while True:
        var call = _Call(Int(board.call.load()))
        if call.word == _ENDED:
            break
        if call.word != served:
            served = call.word
            idle = 0
            _serve(memory, call, thread)
        elif not lookahead.fetch(board.coming):
            idle += 1
            if idle % _PATIENT_SPINS == 0 and not memory.header()[].busy.load():
                break
            _pause(idle)
    memory.lane(thread)[].has_helper.store(0)
    memory.header()[].staffed.store(0)


@always_inline
def _serve(memory: _Memory, call: _Call, thread: Int):
    """A helper's own jobs, then any that are left to the threads 1, 2, 4 and so on places after it."""
    var assignment = call.assignment()
    if thread >= assignment.threads:
        return
    ref board = memory.board(thread)[]
    memory.empty_lane(thread, call, board)
    var distance = 1
    while distance < assignment.threads and assignment.jobs > assignment.threads:
        memory.empty_lane((thread + distance) % assignment.threads, call, board)
        distance *= 2


struct ThreadPool(TrivialRegisterPassable):
    comptime HANDLE_WORDS = 3

    var _memory: _Memory
    var sharing: Sharing

    @always_inline
    def __init__(out self, handle: Handle):
        self._memory = _Memory(Int(handle[0]))
        self.sharing = Sharing(Int(handle[1]), Int(handle[2]))

    @always_inline
    def run[J: Jobs](self, jobs: J, assignment: Assignment):
        """Returns when all are done."""
        self._submit(_run_job[J], Int(Pointer(to=jobs)), assignment)
        _ = jobs

    @always_inline
    def run_ranges[R: Ranges](self, ranges: R, units: Int, unit_work: Int):
        var assignment = self.sharing.cut(units, units * unit_work)
        var pointer = Pointer[R, MutUntrackedOrigin](unsafe_from_address=Int(Pointer(to=ranges)))
        self.run(_RangeJobs(pointer, units, assignment), assignment)
        _ = ranges

    @always_inline
    def note_matrix(self, matrix: Region, *, looks_ahead: Bool):
        """Called for each matmul. If it `looks_ahead`, idle threads fetch the matrix that followed it last time."""
        var number = Int(self._memory.header()[].matmuls.fetch_add(1))
        self._memory.history(number)[] = matrix
        self.expect_matrix(self._memory.history(number + 1)[] if looks_ahead else Region.nothing())

    @always_inline
    def coming_matrix(self) -> Region:
        return self._memory.header()[].coming

    @always_inline
    def repeat_matrices(self):
        """The graph goes on with its first matmul."""
        self._memory.header()[].matmuls.store(0)

    @always_inline
    def expect_matrix(self, matrix: Region):
        """Has idle threads fetch this one instead."""
        self._memory.header()[].coming = matrix

    @no_inline
    def _submit(self, run: _Run, address: Int, assignment: Assignment):
        var memory = self._memory
        ref header = memory.header()[]
        var free = Int64(0)
        # MAX is free to run independent ops side by side; the second then works alone.
        if assignment.threads == 1 or not header.busy.compare_exchange(free, 1):
            for index in range(assignment.jobs):
                run(address, index)
            return
        header.calls += 1
        var call = _Call(header.calls, assignment)
        for thread in range(0, assignment.threads, _BOARD_READERS):
            ref board = memory.board(thread)[]
            board.run = run
            board.address = address
            board.coming = header.coming
            board.call.store[ordering=Ordering.RELEASE](Int64(call.word))
        if Int(header.staffed.load()) < assignment.threads:
            self._start_helpers(assignment.threads)
        for thread in range(assignment.threads):
            memory.empty_lane(thread, call, memory.board(0)[])
        var lookahead = Lookahead(0)
        var spins = 0
        for thread in range(assignment.threads):
            var finished = call.claims(assignment.held_by(thread))
            while memory.lane(thread)[].claims.load() != finished:
                if not lookahead.fetch(header.coming):
                    spins += 1
                    _pause(spins)
        header.busy.store[ordering=Ordering.RELEASE](0)

    @no_inline
    def _start_helpers(self, threads: Int):
        ref header = self._memory.header()[]
        header.staffed.store(Int64(threads))  # First, since a helper that leaves meanwhile resets it.
        for thread in range(1, threads):
            ref lane = self._memory.lane(thread)[]
            if not lane.has_helper.load():
                lane.has_helper.store(1)
                header.tasks.create_task(_help(self._memory.address, thread))


@extensibility.register("pipelines_start_threads")
struct StartThreadsOp:
    """`words` hold the thread count and the grain, then memory that is zero at first and kept from graph to graph.

    The other ops take the handle.
    """

    @staticmethod
    def execute(handle: OutputTensor[dtype=DType.int64, rank=1, ...], words: ThreadMemory) raises:
        var memory = _Memory(words)
        var threads = min(min(Int(words[0]), parallelism_level()), _MOST_THREADS)
        if Int(memory.lane(threads - 1)) + _LINE > Int(words.unsafe_ptr()) + 8 * words.dim_size(0):
            raise Error("the thread pool's memory is too small")
        ref header = memory.header()[]
        # A helper that missed the last graph's end simply serves this one too.
        if not header.is_made or header.graphs == _MOST_GRAPHS or not memory.has_helpers():
            memory.join()
            memory.header().unsafe_write(_Header(threads))
        header.graphs += 1
        header.matmuls.store(0)
        memory.announce_to_all(0)
        header.busy.store(0)
        handle[0] = Int64(memory.address)
        handle[1] = Int64(header.threads)
        handle[2] = words[1]


@extensibility.register("pipelines_stop_threads")
struct StopThreadsOp:
    """`last` is the graph's last result; taking it puts this op after the kernels that lead to it.

    MAX may run any other kernel beside this op or after it. That one finishes first, or works alone.
    """

    @staticmethod
    def execute(words: ThreadMemory, last: Matrix):
        var memory = _Memory(words)
        var free = Int64(0)
        var spins = 0
        while not memory.header()[].busy.compare_exchange(free, 1):
            free = 0
            spins += 1
            _pause(spins)
        memory.announce_to_all(_ENDED)


@extensibility.register("pipelines_join_threads")
struct JoinThreadsOp:
    """Must run before the memory or the graphs' code is freed. Gives the number of threads that the last graph had."""

    @staticmethod
    def execute(threads: OutputTensor[dtype=DType.int64, rank=1, ...], words: ThreadMemory):
        var memory = _Memory(words)
        threads[0] = Int64(memory.header()[].threads)
        memory.join()

"""How many threads an op takes, and how its work is assigned to them.

This and the `_cuts` files only count, so `benchmarks/balance.mojo` can weigh their jobs for any number of threads.
Work is estimated in multiply-adds of a matmul.
"""

from std.math import ceildiv

comptime READ_ROWS = 8
"""Reading a weight or a key from memory takes about as long as multiplying it with so many rows."""
comptime NUMBER_WORK = 32
"""Of normalizing, rounding or copying one number."""
comptime ENOUGH_JOBS = 4
"""For each thread, so that one which is quick can relieve one which is slow."""


@always_inline
def part(size: Int, index: Int, parts: Int) -> Tuple[Int, Int]:
    """The start and the end of one of several even parts."""
    return (size * index // parts, size * (index + 1) // parts)


@always_inline
def divides_evenly(units: Int, threads: Int) -> Bool:
    """Whether equal units keep the threads busy for nine tenths of the time."""
    return 10 * units >= 9 * threads * ceildiv(units, threads)


@fieldwise_init
struct Assignment(TrivialRegisterPassable):
    """Jobs go to threads round-robin: thread t has jobs t, t + threads, and so on."""

    var jobs: Int
    var threads: Int

    @always_inline
    def held_by(self, thread: Int) -> Int:
        return ceildiv(self.jobs - thread, self.threads)

    @always_inline
    def place(self, job: Int) -> Int:
        """In an order in which each thread's jobs follow each other."""
        var turn, thread = divmod(job, self.threads)
        var each, more = divmod(self.jobs, self.threads)
        return thread * each + min(thread, more) + turn

    @always_inline
    def part(self, size: Int, job: Int) -> Tuple[Int, Int]:
        return part(size, self.place(job), self.jobs)


@fieldwise_init
struct Sharing(TrivialRegisterPassable):
    var threads: Int
    var grain: Int  # The least work that repays handing it to another thread

    @always_inline
    def threads_for(self, work: Int) -> Int:
        return self.threads if work >= self.threads * self.grain else max(work // self.grain, 1)

    @always_inline
    def assign(self, jobs: Int, work: Int) -> Assignment:
        """For jobs that are cut already."""
        return Assignment(jobs, max(min(self.threads_for(work), jobs), 1))

    @always_inline
    def cut(self, units: Int, work: Int, most_each: Int = ENOUGH_JOBS) -> Assignment:
        """For jobs that each take an `Assignment.part` of these units."""
        var threads = self.assign(units, work).threads
        if threads == 1:
            return Assignment(1, 1)
        var each = min(most_each, min(units, work // self.grain) // threads)
        return Assignment(each * threads, threads)

"""Runs an op's items on either kind of device."""

from max.algorithm import elementwise, sync_parallelize
from max.gpu.host import DeviceContext
from std.math import ceildiv
from std.runtime import parallelism_level
from std.utils.coord import Coord

comptime _FEWEST_ITEMS = 64
"""For one thread of a CPU."""


trait Items(TrivialRegisterPassable):
    def item(self, index: Int):
        """On a GPU, neighbouring items should read neighbouring memory."""
        ...


@always_inline
def run_items[I: Items, //, target: StaticString](items: I, count: Int, context: DeviceContext) raises:
    comptime if target == "cpu":  # `elementwise` would take an item for too little work to share.
        var jobs = min(parallelism_level(), ceildiv(count, _FEWEST_ITEMS))

        def run_job(job: Int) raises {imm}:
            for index in range(count * job // jobs, count * (job + 1) // jobs):
                items.item(index)

        sync_parallelize(run_job, jobs)
    else:

        @always_inline
        def run[width: Int, alignment: Int = 1](index: Coord) {var items}:
            items.item(Int(index[0].value()))

        elementwise[1, target=target](run, Coord(count), context)

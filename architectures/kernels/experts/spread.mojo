"""A mixture of experts for many threads: each matmul is cut anywhere, and leaves a row in memory for each choice.

A last step adds a token's rows in the order of its experts, with the arithmetic of `experts/fused.mojo`.
"""

from std.math import fma

from ..common import FloatPtr, Floats, Scratch, W, load_up_to
from ..matmul.driver import Matmul
from ..matmul.epilogue import Epilogue
from ..matmul.jobs import Block, multiply_blocks
from ..norm import NO_NORM
from ..routing import ChoicePtr, Group
from ..threads.lookahead import Region
from ..threads.pool import Ranges, ThreadPool
from ..threads.sharing import NUMBER_WORK
from ..weights.panels import PANEL


@fieldwise_init
struct _Sums(Ranges):
    """A unit is one panel's columns of a token."""

    var end: Epilogue
    var panels: Int
    var rows: FloatPtr  # [choices, outputs], sorted by expert
    var choices: ChoicePtr
    var places: List[Int]  # [tokens, chosen]: each token's choices, in order
    var chosen: Int

    def run(self, first: Int, end: Int):
        var outputs = self.end.outputs
        for unit in range(first, end):
            var token, panel = divmod(unit, self.panels)
            for column in range(panel * PANEL, min((panel + 1) * PANEL, outputs), W):
                var count = outputs - column
                var total = Floats(0)
                for i in range(token * self.chosen, (token + 1) * self.chosen):
                    var place = self.places[i]
                    var value = load_up_to(self.rows.unsafe_offset(place * outputs + column), count)
                    total = fma(value, Floats(self.choices[unsafe_offset=place].weight), total)
                self.end.finish_experts(total, token, column)


@no_inline
def run_spread[
    up_type: StaticString, down_type: StaticString
](
    up: Matmul[up_type],
    down: Matmul[down_type],
    groups: List[Group],
    by_expert: ChoicePtr,
    chosen: Int,
    threads: ThreadPool,
):
    var choices = up.rows * chosen
    var outputs = down.epilogue.outputs
    var memory = Scratch(choices * (down.inputs + outputs) * 4)
    var inner = memory.start[DType.float32]()
    var rows = inner.unsafe_offset(choices * down.inputs)
    var ups = List[Block[up_type]](capacity=len(groups))
    var downs = List[Block[down_type]](capacity=len(groups))
    for group in groups:
        var first = up.of_expert(group)
        first.epilogue.result = inner.unsafe_offset(group.first * down.inputs)
        first.epilogue.stride = down.inputs
        ups.append(Block(first, 0, group.rows, by_expert.unsafe_offset(group.first)))
        var second = down.of_expert(group)
        second.x = first.epilogue.result
        second.norm.kind = NO_NORM
        second.epilogue.result = rows.unsafe_offset(group.first * outputs)
        second.epilogue.scale = 1
        second.epilogue.adds = False
        downs.append(Block(second, 0, group.rows, None))
    multiply_blocks(ups^, threads)
    threads.note_matrix(Region.nothing(), looks_ahead=up.rows <= up.ROWS)  # The next token will have other experts.
    multiply_blocks(downs^, threads)

    var places = List[Int](length=choices, fill=0)
    var counts = List[Int](length=up.rows, fill=0)
    for place in range(choices):
        var token = Int(by_expert[unsafe_offset=place].number)
        places[token * chosen + counts[token]] = place
        counts[token] += 1
    var sums = _Sums(down.epilogue, down.panels, rows, by_expert, places^, chosen)
    threads.run_ranges(sums, up.rows * down.panels, chosen * PANEL * NUMBER_WORK)
    _ = memory^

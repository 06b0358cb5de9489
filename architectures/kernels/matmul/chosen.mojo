"""A matmul for some panels of its outputs, which is all that a draft needs of its head."""

from ..common import IntPtr, Scratch
from ..threads.lookahead import Region
from ..threads.pool import Ranges, ThreadPool
from .cuts import MOST_ROWS
from .driver import Matmul


@fieldwise_init
struct _Chosen[weight_type: StaticString](Ranges):
    var matmul: Matmul[Self.weight_type]
    var panels: IntPtr

    def run(self, first: Int, end: Int):
        for first_row in range(0, self.matmul.rows, MOST_ROWS):
            var rows = min(MOST_ROWS, self.matmul.rows - first_row)
            var scratch = Scratch(self.matmul.staged_bytes(rows))
            self.matmul.stage(scratch.start[DType.uint8](), first_row, rows)
            for i in range(first, end):
                var panel = Int(self.panels[unsafe_offset=i])
                var following = Int(self.panels[unsafe_offset=min(i + 1, end - 1)])
                self.matmul.multiply_run(scratch.start[DType.uint8](), first_row, rows, panel, panel + 1, following)
            _ = scratch^


@no_inline
def multiply_chosen[
    weight_type: StaticString
](matmul: Matmul[weight_type], panels: IntPtr, count: Int, threads: ThreadPool):
    """The other outputs stay as they are."""
    threads.note_matrix(Region.nothing(), looks_ahead=False)
    threads.run_ranges(_Chosen(matmul, panels), count, matmul.shape().work(matmul.rows) // matmul.panels)

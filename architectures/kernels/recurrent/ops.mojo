"""The op of a recurrent layer, between its two matmuls, and how its work is cut into jobs.

| Rule | A row holds | Steps |
|---|---|---|
| `convolution` | b, c, x | The convolution alone |
| `mamba2` | gate, value, key, query, step | Convolution, scan, gate, and a norm for each key head's outputs |
| `delta` | query, key, value, gate, rate, step | Convolution, scan, a norm for each head, and gate |

A state is the scan's panels, then the convolution's history.
"""

import extensibility
from std.math import ceildiv, exp, fma, log1p, sqrt

from ..activations import SIGMOID, SILU, activate
from ..arithmetic import exp_nonpositive
from ..common import FloatPtr, Floats, Scratch, W, load_up_to, store_up_to
from ..norm import Norm, RMS_NORM
from ..tensors import Handle, IntVector, Matrix, OutMatrix, SlotPool, data
from ..threads.pool import Jobs, Ranges, ThreadPool
from ..threads.sharing import NUMBER_WORK, part
from ..weights.panels import PANEL
from .convolution import Convolution
from .scan import Scan, assign_scan
from .slots import Slots

comptime _CHANNEL_WORK = 4 * NUMBER_WORK
"""Of one token in one channel of a convolution."""


@always_inline
def _sequence_of(slots: Slots, row: Int, earliest: Int) -> Int:
    var sequence = earliest
    while slots.first_row(sequence + 1) <= row:
        sequence += 1
    return sequence


@fieldwise_init
struct _Convolve(Ranges):
    var convolution: Convolution[True]

    def run(self, first: Int, end: Int):
        var sequence = 0
        for row in range(first, end):
            sequence = _sequence_of(self.convolution.slots, row, sequence)
            self.convolution.apply(sequence, row, 0, self.convolution.channels)


@fieldwise_init
struct _Prepare[delta: Bool](Ranges):
    """All that a token needs before the scan. A unit is a part of one row's channels."""

    var convolution: Convolution[False]
    var scan: Scan[Self.delta]
    var projected_steps: FloatPtr  # Columns of the rows. For the delta rule, the rates come before them.
    var dynamics: FloatPtr  # [log of the speed of decay or the step's bias, heads]
    var parts: Int

    def run(self, first: Int, end: Int):
        var size = self.scan.key_dim  # No part ends within a query or a key of the delta rule.
        var sequence = 0
        for unit in range(first, end):
            var row, number = divmod(unit, self.parts)
            var first_head, end_head = part(ceildiv(self.convolution.channels, size), number, self.parts)
            var low = first_head * size
            var high = min(end_head * size, self.convolution.channels)
            sequence = _sequence_of(self.scan.slots, row, sequence)
            self.convolution.apply(sequence, row, low, high)
            comptime if Self.delta:
                for channel in range(low, min(high, 2 * self.scan.key_heads * size), size):
                    var length = 1 / sqrt(Float32(size)) if channel < self.scan.key_heads * size else 1
                    self._scale_to(self.convolution.result.unsafe_offset(row * self.scan.stride + channel), length)
            if number == 0:
                self._steps(row)

    @always_inline
    def _scale_to(self, head: FloatPtr, length: Float32):
        var size = self.scan.key_dim
        var squares = Floats(0)
        for i in range(0, size, W):
            var value = load_up_to(head.unsafe_offset(i), size - i)
            squares = fma(value, value, squares)
        var factor = length / sqrt(squares.reduce_add() + 1e-6)
        for i in range(0, size, W):
            store_up_to(head.unsafe_offset(i), load_up_to(head.unsafe_offset(i), size - i) * factor, size - i)

    @no_inline
    def _steps(self, row: Int):
        var heads = self.scan.heads
        for head in range(0, heads, W):
            var count = heads - head
            var source = self.projected_steps.unsafe_offset(row * self.convolution.stride + head)
            var x = load_up_to(source, count) + load_up_to(self.dynamics.unsafe_offset(heads + head), count)
            var step = max(x, 0) + log1p(exp_nonpositive(-abs(x)))  # softplus
            var speed = exp(load_up_to(self.dynamics.unsafe_offset(head), count))
            var rate = activate(load_up_to(source.unsafe_offset(-heads), count), SIGMOID) if Self.delta else step
            var target = self.scan.steps.unsafe_offset(2 * row * heads + head)
            store_up_to(target, exp_nonpositive(-speed * step), count)
            store_up_to(target.unsafe_offset(heads), rate, count)


@fieldwise_init
struct _Scan[delta: Bool](Jobs):
    """A job is one sequence and a part of its panels."""

    var convolution: Convolution[False]
    var scan: Scan[Self.delta]
    var parts: Int

    def job(self, index: Int):
        var sequence, number = divmod(index, self.parts)
        if number == 0:
            self.convolution.advance(sequence)
        var first, end = part(self.scan.panels(), number, self.parts)
        for panel in range(first, end):
            self.scan.run(sequence, panel)


@fieldwise_init
struct _Finish[delta: Bool](Ranges):
    var result: FloatPtr  # [rows, width]
    var gates: FloatPtr  # [rows, stride]
    var stride: Int
    var norm: Norm
    var size: Int  # Of what is normalized together
    var width: Int

    def run(self, first: Int, end: Int):
        for row in range(first, end):
            for column in range(0, self.width, self.size):
                var values = self.result.unsafe_offset(row * self.width + column)
                var gates = self.gates.unsafe_offset(row * self.stride + column)
                comptime if Self.delta:
                    self.norm.apply(values, values, self.size)
                    self._gate(values, gates)
                else:
                    self._gate(values, gates)
                    var own = Norm(self.norm.kind, self.norm.weights.unsafe_offset(column), self.norm.eps)
                    own.apply(values, values, self.size)

    @always_inline
    def _gate(self, values: FloatPtr, gates: FloatPtr):
        var size = self.size
        for i in range(0, size, W):
            var gate = activate(load_up_to(gates.unsafe_offset(i), size - i), SILU)
            store_up_to(values.unsafe_offset(i), load_up_to(values.unsafe_offset(i), size - i) * gate, size - i)


@extensibility.register("pipelines_recurrent")
struct RecurrentOp:
    @staticmethod
    def execute[
        rule: StaticString, head_dim: Int, key_heads: Int, key_dim: Int, tiled: Bool, biased: Bool, eps: Float32
    ](
        result: OutMatrix,
        pool: SlotPool,
        rows: Matrix,
        offsets: IntVector,
        table: IntVector,
        saves: IntVector,
        filters: Matrix,
        filter_bias: Matrix,
        dynamics: Matrix,
        norm_weights: Matrix,
        layer: IntVector,
        threads: Handle,
    ):
        var workers = ThreadPool(threads)
        var slots = Slots(
            data(pool).unsafe_offset(Int(layer[0]) * pool.dim_size(2)),
            pool.dim_size(1) * pool.dim_size(2),
            data(table),
            data(offsets),
            data(saves),
        )
        var sequences = table.dim_size(0)
        var tokens = rows.dim_size(0)
        var output = data(result)
        var inputs = data(rows)
        var stride = rows.dim_size(1)
        var weights = data(filters)
        var bias = Optional(data(filter_bias)) if biased else None
        var taps = filters.dim_size(0)
        var channels = filters.dim_size(1)
        comptime if rule == "convolution":
            var convolution = Convolution[True](output, inputs, stride, weights, bias, channels, taps, slots, 0)
            workers.run_ranges(_Convolve(convolution), tokens, channels * _CHANNEL_WORK)
            for sequence in range(sequences):
                convolution.advance(sequence)
        else:
            comptime DELTA = rule == "delta"
            comptime assert DELTA or rule == "mamba2", "no kernel has this rule"
            comptime KEYS = key_heads * key_dim
            var width = result.dim_size(1)
            var heads = width // head_dim
            var scratch = Scratch(tokens * (channels + 2 * heads) * 4)
            var mixed = scratch.start[DType.float32]()
            var constants = data(dynamics)
            var scan = Scan[DELTA](
                result=output,
                queries=mixed.unsafe_offset(0 if DELTA else width + KEYS),
                keys=mixed.unsafe_offset(KEYS if DELTA else width),
                values=mixed.unsafe_offset(2 * KEYS if DELTA else 0),
                stride=channels,
                steps=mixed.unsafe_offset(tokens * channels),
                skips=constants.unsafe_offset(2 * heads),
                heads=heads,
                head_dim=head_dim,
                key_heads=key_heads,
                key_dim=key_dim,
                tiled=tiled,
                slots=slots,
            )
            var history = scan.panels() * key_dim * PANEL
            var unmixed = inputs.unsafe_offset(0 if DELTA else width)
            var convolution = Convolution[False](mixed, unmixed, stride, weights, bias, channels, taps, slots, history)

            var sharing = workers.sharing
            var row_work = channels * _CHANNEL_WORK
            var parts = min(ceildiv(sharing.threads_for(tokens * row_work), tokens), ceildiv(channels, key_dim))
            var steps = inputs.unsafe_offset(stride - heads)
            workers.run_ranges(_Prepare(convolution, scan, steps, constants, parts), tokens * parts, row_work // parts)
            var assignment = assign_scan(scan.panels(), key_dim * PANEL, tokens, sequences, sharing)
            workers.run(_Scan(convolution, scan, assignment.jobs // sequences), assignment)
            var norm = Norm(RMS_NORM, data(norm_weights), eps)
            var gates = inputs.unsafe_offset(channels if DELTA else 0)
            var size = head_dim if DELTA else width // key_heads
            workers.run_ranges(_Finish[DELTA](output, gates, stride, norm, size, width), tokens, width * _CHANNEL_WORK)
            _ = scratch^

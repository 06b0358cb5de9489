"""The recurrence of Mamba2 and of the gated delta net.

A head's state is a matrix of [key size, head size]. For each token, in both:

    state = decay * state + outer(key, update)
    output = query @ state

Mamba2's update is `rate * value`. The delta rule's is `rate * (value - decay * key @ state)`.

The matrix is stored in panels of 32 columns. Columns do not depend on each other, so a panel stays in the first-level
cache while all of a sequence's tokens pass. Tokens pass one at a time, so prefill does the arithmetic of decoding.
"""

from std.math import ceildiv, fma

from ..common import FloatPtr, copy, prefetch_for_write, prefetch_l1, prefetch_l2
from ..threads.sharing import Assignment, ENOUGH_JOBS, READ_ROWS, Sharing
from ..weights.panels import PANEL
from .slots import Slots

comptime _Lanes = SIMD[DType.float32, PANEL]
comptime _AHEAD_ROWS = 4
comptime _STATE_WORK = 8
"""Of one token in one number of a state."""


def scan_work(size: Int, tokens: Int, sequences: Int) -> Int:
    return size * _STATE_WORK * (tokens + sequences * READ_ROWS)


def assign_scan(panels: Int, panel_size: Int, tokens: Int, sequences: Int, sharing: Sharing) -> Assignment:
    """A job is one sequence and an even part of its panels."""
    var work = scan_work(panels * panel_size, tokens, sequences)
    var threads = sharing.threads_for(work)
    # Decoding is bound by memory, which is read fastest in long runs. Otherwise sequences may differ widely.
    var parts = threads * (1 if tokens == sequences else ENOUGH_JOBS)
    if panels < ENOUGH_JOBS * parts and panels % parts:
        parts = panels
    return sharing.assign(sequences * parts, work)


@always_inline
def _load_lanes(source: FloatPtr, count: Int) -> _Lanes:
    if count >= PANEL:
        return source.unsafe_load[width=PANEL]()
    var lanes = _Lanes(0)
    for lane in range(count):
        lanes[lane] = source[unsafe_offset=lane]
    return lanes


@always_inline
def _store_lanes(target: FloatPtr, lanes: _Lanes, count: Int):
    if count >= PANEL:
        target.unsafe_store(lanes)
    else:
        for lane in range(count):
            target[unsafe_offset=lane] = lanes[lane]


@fieldwise_init
struct Scan[delta: Bool](ImplicitlyCopyable):
    var result: FloatPtr  # [rows, heads * head_dim]
    var queries: FloatPtr  # These three are columns of [rows, stride].
    var keys: FloatPtr
    var values: FloatPtr
    var stride: Int
    var steps: FloatPtr  # [rows, decay or rate, heads]
    var skips: FloatPtr  # [heads]: Mamba2 adds so much of the value to the output.
    var heads: Int
    var head_dim: Int
    var key_heads: Int
    var key_dim: Int
    var tiled: Bool  # Neighbouring heads have different keys, rather than the same.
    var slots: Slots

    @always_inline
    def panels(self) -> Int:
        """Of all heads."""
        return self.heads * ceildiv(self.head_dim, PANEL)

    @no_inline
    def run(self, sequence: Int, panel: Int):
        var head, part = divmod(panel, ceildiv(self.head_dim, PANEL))
        var key_head = head % self.key_heads if self.tiled else head // (self.heads // self.key_heads)
        var column = head * self.head_dim + part * PANEL
        var lanes = self.head_dim - part * PANEL
        var size = self.key_dim
        var width = self.heads * self.head_dim
        var state = self.slots.state(sequence).unsafe_offset(panel * size * PANEL)
        var first = self.slots.first_row(sequence)
        var end = self.slots.first_row(sequence + 1)
        var keys = self.keys.unsafe_offset(first * self.stride + key_head * size)
        var queries = self.queries.unsafe_offset(first * self.stride + key_head * size)

        var recalled = _Lanes(0)  # key @ state. Each token's pass sums it for the next token.
        comptime if Self.delta:
            for n in range(size):
                recalled = fma(state.unsafe_load[width=PANEL](n * PANEL), _Lanes(keys[unsafe_offset=n]), recalled)
        for row in range(first, end):
            var is_last = row == end - 1
            var values = self.values.unsafe_offset(row * self.stride + column)
            var target = self.result.unsafe_offset(row * width + column)
            if not is_last:
                self._prefetch(keys, queries, values, target)
            var decay = self.steps[unsafe_offset=2 * row * self.heads + head]
            var rate = self.steps[unsafe_offset=(2 * row + 1) * self.heads + head]
            var value = _load_lanes(values, lanes)
            var update = (fma(recalled, _Lanes(-decay), value) if Self.delta else value) * rate
            var output = _Lanes(0) if Self.delta else value * self.skips[unsafe_offset=head]
            var next_keys = keys if is_last else keys.unsafe_offset(self.stride)
            var ahead = Int(state.unsafe_offset(size * PANEL if is_last else 0))  # At the end, the next panel
            recalled = _Lanes(0)
            for n in range(size):
                if is_last:
                    prefetch_l2(ahead + n * PANEL * 4)
                    prefetch_l2(ahead + n * PANEL * 4 + 64)
                var held = fma(update, _Lanes(keys[unsafe_offset=n]), state.unsafe_load[width=PANEL](n * PANEL) * decay)
                state.unsafe_store(n * PANEL, held)
                output = fma(held, _Lanes(queries[unsafe_offset=n]), output)
                comptime if Self.delta:
                    recalled = fma(held, _Lanes(next_keys[unsafe_offset=n]), recalled)
            _store_lanes(target, output, lanes)
            var saved = self.slots.copy_after(row)
            if saved:
                copy(saved.value().unsafe_offset(panel * size * PANEL), state, size * PANEL)
            keys = next_keys
            queries = queries.unsafe_offset(self.stride)

    @always_inline
    def _prefetch(self, keys: FloatPtr, queries: FloatPtr, values: FloatPtr, target: FloatPtr):
        """Rows lie too far apart for the processor to foresee."""
        var ahead = _AHEAD_ROWS * self.stride
        for i in range(0, self.key_dim, 16):
            prefetch_l1(Int(keys.unsafe_offset(ahead + i)))
            prefetch_l1(Int(queries.unsafe_offset(ahead + i)))
        comptime for i in range(0, PANEL, 16):
            prefetch_l1(Int(values.unsafe_offset(ahead + i)))
            prefetch_for_write(Int(target.unsafe_offset(_AHEAD_ROWS * self.heads * self.head_dim + i)))

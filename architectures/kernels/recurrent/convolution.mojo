"""A causal convolution over each channel. Its state is the inputs of the last `taps - 1` tokens."""

from std.math import fma

from ..activations import SILU, activate
from ..common import FloatPtr, Floats, W, load_up_to, store_up_to
from .slots import Slots


@fieldwise_init
struct Convolution[gated: Bool](ImplicitlyCopyable):
    """`silu(conv(x))`; or if it is `gated`, `c * conv(b * x)` for rows that hold b, c and x."""

    var result: FloatPtr  # [rows, channels]
    var inputs: FloatPtr  # [rows, stride]
    var stride: Int
    var weights: FloatPtr  # [taps, channels], the oldest token's first
    var bias: Optional[FloatPtr]
    var channels: Int
    var taps: Int
    var slots: Slots
    var history: Int  # Where [taps - 1, channels] start within a state

    @always_inline
    def _input(self, history: FloatPtr, first_row: Int, row: Int, channel: Int, count: Int) -> Floats:
        """A row before the sequence's first is one of its history."""
        if row < first_row:
            var age = first_row - row
            return load_up_to(history.unsafe_offset((self.taps - 1 - age) * self.channels + channel), count)
        var source = self.inputs.unsafe_offset(row * self.stride + channel)
        comptime if Self.gated:
            return load_up_to(source, count) * load_up_to(source.unsafe_offset(2 * self.channels), count)
        else:
            return load_up_to(source, count)

    @no_inline
    def apply(self, sequence: Int, row: Int, low: Int, high: Int):
        """For channels from `low` to `high`."""
        var local = self  # The compiler need not load a copy's fields again after each store.
        var history = self.slots.state(sequence).unsafe_offset(self.history)
        var first_row = self.slots.first_row(sequence)
        for channel in range(low, high, W):
            var count = high - channel
            var total = load_up_to(local.bias.value().unsafe_offset(channel), count) if local.bias else Floats(0)
            for tap in range(local.taps):
                var weight = load_up_to(local.weights.unsafe_offset(tap * local.channels + channel), count)
                total = fma(local._input(history, first_row, row + 1 - local.taps + tap, channel, count), weight, total)
            comptime if Self.gated:
                total *= load_up_to(local.inputs.unsafe_offset(row * local.stride + local.channels + channel), count)
            else:
                total = activate(total, SILU)
            store_up_to(local.result.unsafe_offset(row * local.channels + channel), total, count)

    @no_inline
    def advance(self, sequence: Int):
        """Once all rows have been applied, moves the sequence's history on to its end."""
        var end = self.slots.first_row(sequence + 1)
        for row in range(self.slots.first_row(sequence), end):
            var copy = self.slots.copy_after(row)
            if copy:
                self._write_history(copy.value(), sequence, row)
        self._write_history(self.slots.state(sequence), sequence, end - 1)

    @no_inline
    def _write_history(self, state: FloatPtr, sequence: Int, last_row: Int):
        """The oldest first, so that it can be done in place."""
        var local = self
        var history = self.slots.state(sequence).unsafe_offset(self.history)
        var first_row = self.slots.first_row(sequence)
        for place in range(local.taps - 1):
            var target = state.unsafe_offset(local.history + place * local.channels)
            var row = last_row + 2 - local.taps + place
            for channel in range(0, local.channels, W):
                var count = local.channels - channel
                store_up_to(target.unsafe_offset(channel), local._input(history, first_row, row, channel, count), count)

"""Finishes a tile's sums while they are hot: adapters, bias, activation, scale, gate and residual."""

from std.math import fma

from ..activations import CLAMPED_SWIGLU, IDENTITY, SOFT_CAP, activate, clamped_swiglu, soft_cap
from ..common import FloatPtr, Floats, W, load_up_to, prefetch_for_write, prefetch_l2, store_up_to
from ..routing import ChoicePtr
from ..weights.panels import HALF, PANEL, STRIPS
from .adapters import ShrunkPtr


@fieldwise_init
struct Epilogue(ImplicitlyCopyable):
    var result: FloatPtr  # [rows, stride]
    var bias: FloatPtr  # [outputs], twice that if gated
    var residual: FloatPtr  # [rows, stride]
    var biased: Bool
    var adds: Bool
    var activation: Int
    var scale: Float32  # Multiplies the activated value. For an activation with a bound, it is that.
    var gated: Bool  # A panel's activated low half multiplies its high half.
    var outputs: Int
    var stride: Int  # More than `outputs` where other matmuls fill the rest of each row
    # If set, each row is weighted and added to its token's row of the result, which has room for whole panels.
    var tokens: Optional[ChoicePtr]
    # If any row has an adapter for this matrix. Held in place, it would slow decoding without adapters by 4%.
    var shrunk: Optional[ShrunkPtr]

    @always_inline
    def move_on(mut self, outputs: Int, bias: FloatPtr):
        """To the next columns of the result."""
        self.result = self.result.unsafe_offset(self.outputs)
        self.outputs = outputs
        self.bias = bias

    @always_inline
    def prefetch(self, first_row: Int, rows: Int, panel: Int, panels: Int):
        """Rows lie too far apart for the processor to foresee what `finish` will touch."""
        if self.tokens:
            return
        var width = HALF if self.gated else PANEL
        var start = first_row * self.stride + panel * width
        for _ in range(rows):
            for line in range(panels * width // 16):
                prefetch_for_write(Int(self.result.unsafe_offset(start + 16 * line)))
                if self.adds:
                    prefetch_l2(Int(self.residual.unsafe_offset(start + 16 * line)))
            start += self.stride

    @no_inline
    def finish(self, sums: FloatPtr, first_row: Int, rows: Int, strip: Int):
        """`sums` are [rows, 2, W]."""
        var panel, part = divmod(UInt(strip), UInt(STRIPS))
        var column = Int(panel) * (HALF if self.gated else PANEL) + Int(part) * W
        if self.shrunk:
            self.shrunk.value()[].expand(sums, first_row, rows, strip)
        if self.tokens:
            self._add_to_tokens(sums, first_row, rows, column)
            return
        for half in range(1 if self.gated else 2):
            var room = self.outputs - column
            # The usual cases get loops of their own, without branches.
            if room < W:
                self._columns(sums.unsafe_offset(half * W), first_row, rows, column, room, self.activation)
            elif self.activation == IDENTITY:
                self._columns(sums.unsafe_offset(half * W), first_row, rows, column, W, IDENTITY)
            else:
                self._columns(sums.unsafe_offset(half * W), first_row, rows, column, W, self.activation)
            column += HALF

    @always_inline
    def finish_experts(self, total: Floats, token: Int, column: Int):
        """`total` is the weighted sum of a token's experts."""
        var at = token * self.stride + column
        var count = self.outputs - column
        var base = load_up_to(self.residual.unsafe_offset(at), count) if self.adds else Floats(0)
        store_up_to(self.result.unsafe_offset(at), fma(total, Floats(self.scale), base), count)

    @always_inline
    def _add_to_tokens(self, sums: FloatPtr, first_row: Int, rows: Int, column: Int):
        var tokens = self.tokens.value().unsafe_offset(first_row)
        var stride = self.stride
        comptime for half in range(2):
            var at = column + half * HALF
            var result = self.result.unsafe_offset(at)
            var bias = load_up_to(self.bias.unsafe_offset(at), self.outputs - at) if self.biased else Floats(0)
            for r in range(rows):
                var token = tokens[unsafe_offset=r]
                var target = result.unsafe_offset(Int(token.number) * stride)
                var value = sums.unsafe_load[width=W]((2 * r + half) * W) + bias
                target.unsafe_store(fma(value, Floats(token.weight), target.unsafe_load[width=W]()))

    @always_inline
    def _columns(self, sums: FloatPtr, first_row: Int, rows: Int, column: Int, count: Int, activation: Int):
        var bias = Floats(0)
        var factor_bias = Floats(0)
        var gated = self.gated
        var adds = self.adds
        var scale = self.scale
        var result = self.result
        var residual = self.residual
        var stride = self.stride
        if self.biased:
            bias = load_up_to(self.bias.unsafe_offset(column), count)
            if gated:
                factor_bias = load_up_to(self.bias.unsafe_offset(self.outputs + column), count)
        for r in range(rows):
            var value = sums.unsafe_load[width=W](2 * r * W) + bias
            if activation == CLAMPED_SWIGLU:
                value = clamped_swiglu(value, sums.unsafe_load[width=W]((2 * r + 1) * W) + factor_bias, scale)
            else:
                value = soft_cap(value, scale) if activation == SOFT_CAP else activate(value, activation) * scale
                if gated:
                    value *= sums.unsafe_load[width=W]((2 * r + 1) * W) + factor_bias
            var at = (first_row + r) * stride + column
            if adds:
                value += load_up_to(residual.unsafe_offset(at), count)
            store_up_to(result.unsafe_offset(at), value, count)

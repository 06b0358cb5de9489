"""Reads packed weights; `architectures/weights/layouts.py` writes them.

A panel holds 32 outputs side by side, so a vector holds one input's weights for W outputs and no
sum crosses lanes. A strip is W outputs of the panel's low half with the same W of its high half.
A quantized panel holds the GGUF blocks of its 32 outputs, interleaved field by field.
"""

from std.memory import bitcast

from ..common import BytePtr, Floats, W, raw

comptime PANEL = 32
comptime HALF = PANEL // 2
comptime STRIPS = HALF // W
"""Strips in a panel."""


@fieldwise_init
struct Strip(TrivialRegisterPassable):
    var panel: BytePtr
    var panel_bytes: Int
    var lane: Int

    @staticmethod
    @always_inline
    def at(weights: BytePtr, panel_bytes: Int, index: Int) -> Self:
        var panel = Int(UInt(index) // UInt(STRIPS))
        return Self(weights.unsafe_offset(panel * panel_bytes), panel_bytes, (index - panel * STRIPS) * W)

    @always_inline
    def beside[strips: Int](self) -> Self:
        """A later strip, counting from the first of a panel."""
        var panel = self.panel.unsafe_offset(strips // STRIPS * self.panel_bytes)
        return Self(panel, self.panel_bytes, self.lane + strips % STRIPS * W)

    @always_inline
    def after(self, bytes: Int) -> Self:
        """Without the first bytes of each output's row."""
        return Self(self.panel.unsafe_offset(bytes * PANEL), self.panel_bytes, self.lane)

    @always_inline
    def field[dtype: DType, half: Int](self, byte: Int) -> SIMD[dtype, W]:
        """What each output has at this offset of its own row."""
        return raw[dtype](self.panel.unsafe_offset(byte * PANEL)).unsafe_load[width=W](half * HALF + self.lane)

    @always_inline
    def floats[weight_type: StaticString, half: Int](self, input: Int) -> Floats:
        """One input's weights in a float type."""
        comptime if weight_type == "bfloat16":
            # A word holds output j below output j + 16: a shift or a mask widens it.
            var pairs = self.field[DType.uint32, 0](2 * input)
            return bitcast[DType.float32, W](pairs << 16 if half == 0 else pairs & 0xFFFF0000)
        elif weight_type == "float16":
            return self.field[DType.float16, half](2 * input).cast[DType.float32]()
        else:
            comptime assert weight_type == "float32", "this weight type has no reader of floats"
            return self.field[DType.float32, half](4 * input)

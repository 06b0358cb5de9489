"""Reads packed weights; `architectures/weights/layouts.py` writes them.

A panel holds 32 outputs side by side, so a vector holds one input's weights for W outputs and no
sum crosses lanes. A strip is W outputs of the panel's low half with the same W of its high half.
Inputs come in blocks of 32. A quantized panel holds the GGUF blocks of its 32 outputs, interleaved
field by field in words of four bytes (two for a float16 scale).
"""

from std.memory import bitcast

from .common import BytePtr, Floats, W, Words, raw

comptime PANEL = 32
comptime HALF = PANEL // 2
comptime BLOCK = 32
comptime STRIPS = HALF // W
"""Strips in a panel."""


struct Format(ImplicitlyCopyable):
    """What the tiles need to know of a weight type."""

    var cache_lines: Int  # That a panel's block of 32 inputs takes, rounded up
    var quantized: Bool
    var signed: Bool  # Its codes are signed bytes.
    var code_offset: Int  # What is taken from a stored code to give its signed value
    var scale_groups: Int  # Scales in a block of 32 inputs
    var has_minimum: Bool  # Something is taken from every weight of a block.

    def __init__(
        out self,
        *,
        cache_lines: Int,
        quantized: Bool = True,
        signed: Bool = False,
        code_offset: Int = 0,
        scale_groups: Int = 1,
        has_minimum: Bool = False,
    ):
        self.cache_lines = cache_lines
        self.quantized = quantized
        self.signed = signed
        self.code_offset = code_offset
        self.scale_groups = scale_groups
        self.has_minimum = has_minimum


def format_of[weight_type: StaticString]() -> Format:
    """The names are those of `architectures/weights/types.py`. No other file of the kernels spells one."""
    comptime if weight_type == "float32":
        return Format(cache_lines=64, quantized=False)
    elif weight_type == "bfloat16" or weight_type == "float16":
        return Format(cache_lines=32, quantized=False)
    elif weight_type == "q8_0":
        return Format(cache_lines=17, signed=True)
    elif weight_type == "q4_0":
        return Format(cache_lines=9, code_offset=8)
    elif weight_type == "q4_k":
        return Format(cache_lines=9, has_minimum=True)
    elif weight_type == "q6_k":
        return Format(cache_lines=14, code_offset=32, scale_groups=2)
    else:
        comptime assert False, "no kernel reads this weight type"


@fieldwise_init
struct Strip[weight_type: StaticString](TrivialRegisterPassable):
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
    def floats[half: Int](self, input: Int) -> Floats:
        """One input's weights in a float type."""
        comptime if Self.weight_type == "bfloat16":
            # A word holds output j below output j + 16: a shift or a mask widens it.
            var pairs = raw[DType.uint32](self.panel).unsafe_load[width=W](input * HALF + self.lane)
            return bitcast[DType.float32, W](pairs << 16 if half == 0 else pairs & 0xFFFF0000)
        elif Self.weight_type == "float16" or Self.weight_type == "float32":
            comptime dtype = DType.float16 if Self.weight_type == "float16" else DType.float32
            var at = input * PANEL + half * HALF + self.lane
            return raw[dtype](self.panel).unsafe_load[width=W](at).cast[DType.float32]()
        else:
            comptime assert False, "this weight type has no reader of floats"

    @always_inline
    def _word[half: Int](self, byte: Int) -> Words:
        """The four bytes at this offset of each output's own GGUF row."""
        var field = raw[DType.uint32](self.panel.unsafe_offset(byte * PANEL))
        return field.unsafe_load[width=W](half * HALF + self.lane)

    @always_inline
    def _float16[half: Int](self, byte: Int) -> Floats:
        var field = raw[DType.float16](self.panel.unsafe_offset(byte * PANEL))
        return field.unsafe_load[width=W](half * HALF + self.lane).cast[DType.float32]()

    @always_inline
    def codes[half: Int](self, block: Int, word: Int) -> Words:
        """The codes of inputs 4 * word to 4 * word + 3 of a block, one to a byte."""
        comptime NIBBLES = 0x0F0F0F0F
        comptime if Self.weight_type == "q8_0":
            return self._word[half](block * 34 + 2 + 4 * word)
        elif Self.weight_type == "q4_0":
            return (self._word[half](block * 18 + 2 + 4 * (word & 3)) >> Words(word & 4)) & NIBBLES
        elif Self.weight_type == "q4_k":
            var at = (block >> 3) * 144 + 16 + (block & 6) * 16 + 4 * word
            return (self._word[half](at) >> Words(4 * (block & 1))) & NIBBLES
        elif Self.weight_type == "q6_k":
            var start = (block >> 3) * 210 + 4 * word
            var low = self._word[half](start + (block & 4) * 16 + (block & 1) * 32)
            var high = self._word[half](start + 128 + (block & 4) * 8) >> Words(2 * (block & 3))
            return ((low >> Words(2 * (block & 2))) & NIBBLES) | ((high & 0x03030303) << 4)
        else:
            comptime assert False, "this weight type has no reader of codes"

    @always_inline
    def _six_bits[half: Int, which: Int](self, block: Int) -> Floats:
        """Q4_K's factor (0) or minimum (1) of a block, times its float16 unit."""
        var start = (block >> 3) * 144
        var shift = Words(8 * (block & 3))
        var bits = self._word[half](start + 4 + 4 * which) >> shift
        if block & 4:
            var rest = self._word[half](start + 12) >> (shift + Words(4 * which))
            bits = (rest & 15) | ((bits >> 2) & 48)
        var steps = (bits & 63).cast[DType.int32]().cast[DType.float32]()
        return self._float16[half](start + 2 * which) * steps

    @always_inline
    def scale[half: Int](self, block: Int, group: Int) -> Floats:
        comptime if Self.weight_type == "q4_k":
            return self._six_bits[half, 0](block)
        elif Self.weight_type == "q6_k":
            var start = (block >> 3) * 210
            var index = 2 * (block & 7) + group
            var word = self._word[half](start + 192 + (index & 12)) << Words(24 - 8 * (index & 3))
            var factor = bitcast[DType.int32, W](word) >> 24
            return self._float16[half](start + 208) * factor.cast[DType.float32]()
        elif Self.weight_type == "q8_0":
            return self._float16[half](block * 34)
        elif Self.weight_type == "q4_0":
            return self._float16[half](block * 18)
        else:
            comptime assert False, "this weight type has no reader of scales"

    @always_inline
    def minimum[half: Int](self, block: Int) -> Floats:
        """What is taken from each weight of a block."""
        comptime assert Self.weight_type == "q4_k", "this weight type has no reader of minimums"
        return self._six_bits[half, 1](block)

    @always_inline
    def weights[half: Int](self, input: Int) -> Floats:
        """One input's weights in any type."""
        comptime FORMAT = format_of[Self.weight_type]()
        comptime if FORMAT.quantized:
            var block = input >> 5
            var word = self.codes[half](block, (input & 31) >> 2) << Words(24 - 8 * (input & 3))
            var code = (bitcast[DType.int32, W](word) >> 24) - Int32(FORMAT.code_offset)
            var value = self.scale[half](block, (input >> 4) & 1) * code.cast[DType.float32]()
            comptime if FORMAT.has_minimum:
                value -= self.minimum[half](block)
            return value
        else:
            return self.floats[half](input)

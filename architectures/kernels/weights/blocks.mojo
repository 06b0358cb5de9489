"""Unpacks the blocks of each quantized type into the terms of `weights/formats.mojo`.

Offsets are those of GGUF's blocks, from the start of a span.
"""

from std.memory import bitcast

from ..common import FEW_REGISTERS, Floats, Ints, W, Words, opaque
from .dots import as_multiplier, look_up
from .formats import Format, WORDS, format_of
from .panels import Strip

comptime _Table = SIMD[DType.int16, 16]
comptime _IQ4_VALUES = _Table(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
comptime _FP4_VALUES = _Table(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice the 4-bit floats."""
comptime _EACH_BYTE = 0x01010101


trait Blocks(TrivialRegisterPassable):
    """A strip's quantized weights. `block` counts from the start of a span."""

    comptime FORMAT: Format
    comptime INTERLEAVED: Bool = False
    """Whether the codes lie as `two_words` gives them."""

    def span[strip: Int](self, index: Int) -> Self:
        """Starts so many spans later, and so many strips further."""
        ...

    def afresh(self) -> Self:
        """Loads again what blocks share. The compiler would rather keep it, and run out of registers."""
        return self

    def codes[half: Int](self, block: Int, word: Int) -> Words:
        """Of inputs 4 * word to 4 * word + 3, one to a byte. A word of int16 has only two."""
        ...

    @always_inline
    def two_words[half: Int](self, block: Int, word: Int) -> SIMD[DType.uint32, 2 * W]:
        """An even word and the next, side by side for each output."""
        var both = self.codes[half](block, word).interleave(self.codes[half](block, word + 1))
        return rebind[SIMD[DType.uint32, 2 * W]](both)

    def scale[half: Int](self) -> Floats:
        ...

    def multiplier[half: Int](self, block: Int, group: Int) -> Ints:
        """The group's factor, as `widen` takes it."""
        ...

    def minimum[half: Int](self) -> Floats:
        """In a type with factors, each group has a multiple of it."""
        ...

    def two_multiples[half: Int](self, pair: Int) -> Words:
        """Of the minimum, as int16, for groups 2 * pair and 2 * pair + 1 of the span."""
        ...


@fieldwise_init
struct Packed[name: StaticString](Blocks):
    comptime FORMAT = format_of[Self.name]()

    var strip: Strip

    @always_inline
    def span[strip: Int](self, index: Int) -> Self:
        comptime BYTES = Self.FORMAT.span_bytes
        return Self(self.strip.beside[strip]().after(index * BYTES))

    @always_inline
    def afresh(self) -> Self:
        var strip = self.strip
        comptime if FEW_REGISTERS and Self.FORMAT.has_factors():
            strip = Strip(opaque(strip.panel.unsafe_offset(4 * strip.lane)), strip.panel_bytes, 0)
        return Self(strip)

    @always_inline
    def codes[half: Int](self, block: Int, word: Int) -> Words:
        comptime OFFSET = Self.FORMAT.offset
        comptime if Self.name == "int16":
            return self._word[half](4 + 64 * block + 4 * word)
        elif Self.name == "q8_0":
            return self._word[half](2 + 4 * word) ^ Words(OFFSET * _EACH_BYTE)
        elif Self.name == "q4_0":
            return self._nibbles[half](2, word)
        elif Self.name == "q4_1":
            return self._nibbles[half](4, word)
        elif Self.name == "q5_0":
            return self._nibbles[half](6, word) | self._fifth_bits[half](2, word)
        elif Self.name == "q5_1":
            return self._nibbles[half](8, word) | self._fifth_bits[half](4, word)
        elif Self.name == "iq4_nl":
            return self._values[_IQ4_VALUES](self._nibbles[half](2, word))
        elif Self.name == "mxfp4":
            return self._values[_FP4_VALUES](self._nibbles[half](1, word))
        elif Self.name == "iq4_xs":
            return self._values[_IQ4_VALUES](self._nibbles[half](8 + 16 * block, word))
        elif Self.name == "q2_k":
            return self._bits[half, 2](16 + (block & 4) * 8 + 4 * word, block & 3)
        elif Self.name == "q3_k":
            var low = self._bits[half, 2](32 + (block & 4) * 8 + 4 * word, block & 3)
            return low | (self._bits[half, 1](4 * word, block) << 2)
        elif Self.name == "q4_k":
            return self._bits[half, 4](16 + (block & 6) * 16 + 4 * word, block & 1)
        elif Self.name == "q5_k":
            var low = self._bits[half, 4](48 + (block & 6) * 16 + 4 * word, block & 1)
            return low | (self._bits[half, 1](16 + 4 * word, block) << 4)
        else:
            comptime assert Self.name == "q6_k", "this weight type has no reader of codes"
            var low = self._bits[half, 4]((block & 4) * 16 + (block & 1) * 32 + 4 * word, (block >> 1) & 1)
            return low | (self._bits[half, 2](128 + (block & 4) * 8 + 4 * word, block & 3) << 4)

    @always_inline
    def scale[half: Int](self) -> Floats:
        comptime if Self.name == "mxfp4":  # Half of 2 ** (exponent - 127)
            var exponent = self.strip.field[DType.uint8, half](0).cast[DType.uint32]()
            return bitcast[DType.float32, W](exponent.lt(2).select((exponent + 1) << 21, (exponent - 1) << 23))
        elif Self.name == "int16":
            return self.strip.field[DType.float32, half](0)
        elif Self.name == "q2_k":
            return self._float16[half](80)
        elif Self.name == "q3_k":
            return self._float16[half](108)
        elif Self.name == "q6_k":
            return self._float16[half](208)
        else:
            return self._float16[half](0)

    @always_inline
    def multiplier[half: Int](self, block: Int, group: Int) -> Ints:
        return as_multiplier(self.factor[half](block, group))

    @always_inline
    def factor[half: Int](self, block: Int, group: Int) -> Ints:
        var index = 2 * block + group
        comptime if not Self.FORMAT.has_factors():
            return Ints(1)
        elif Self.name == "q2_k":
            return self._byte[half](index) & 15
        elif Self.name == "q3_k":
            var low = self._byte[half](96 + (index & 7)) >> Ints(4 * (index >> 3))
            var high = self._byte[half](104 + (index & 3)) >> Ints(2 * (index >> 2))
            return ((low & 15) | ((high & 3) << 4)) - 32
        elif Self.name == "q4_k" or Self.name == "q5_k":
            return self._six_bits[half, 0](block)
        elif Self.name == "q6_k":
            return self._byte[half](192 + index) << 24 >> 24
        else:
            comptime assert Self.name == "iq4_xs", "this weight type has no reader of factors"
            var low = self._byte[half](4) >> Ints(4 * block)
            var high = self.strip.field[DType.uint16, half](2).cast[DType.int32]() >> Ints(2 * block)
            return ((low & 15) | ((high & 3) << 4)) - 32

    @always_inline
    def minimum[half: Int](self) -> Floats:
        comptime if Self.FORMAT.has_factors():
            return -self._float16[half](82 if Self.name == "q2_k" else 2)
        else:
            return self._float16[half](2)

    @always_inline
    def two_multiples[half: Int](self, pair: Int) -> Words:
        return bitcast[DType.uint32, W](self._multiple[half](2 * pair) | self._multiple[half](2 * pair + 1) << 16)

    @always_inline
    def _multiple[half: Int](self, group: Int) -> Ints:
        """`group` counts from the start of the span."""
        comptime if not Self.FORMAT.has_factors():
            return Ints(1)
        elif Self.name == "q2_k":
            return (self._byte[half](group) >> 4) & 15
        else:
            comptime assert Self.name == "q4_k" or Self.name == "q5_k", "this weight type has no reader of minimums"
            return self._six_bits[half, 1](group)

    @always_inline
    def four_weights[half: Int](self, block: Int, word: Int) -> Array[Floats, 4]:
        """Each output's weights for inputs 4 * word to 4 * word + 3."""
        comptime FORMAT = Self.FORMAT
        var group = word * FORMAT.groups // WORDS
        var scale = self.scale[half]() * self.factor[half](block, group).cast[DType.float32]()
        var weights = Array[Floats, 4](fill=0)
        comptime BITS = 16 if FORMAT.is_int16 else 8
        comptime for i in range(4):
            var codes = self.codes[half](block, (4 * word + i) * BITS // 32)
            var top = codes << Words(32 - BITS - i * BITS % 32)
            var code = bitcast[DType.int32, W](top >> Words(32 - BITS))
            comptime if FORMAT.signed or FORMAT.is_int16:
                code = bitcast[DType.int32, W](top) >> Ints(32 - BITS)
            weights[i] = scale * (code - Int32(FORMAT.offset)).cast[DType.float32]()
            comptime if FORMAT.has_minimum:
                var multiple = self._multiple[half](block * FORMAT.groups + group).cast[DType.float32]()
                weights[i] += self.minimum[half]() * multiple
        return weights^

    @always_inline
    def _word[half: Int](self, byte: Int) -> Words:
        return self.strip.field[DType.uint32, half](byte)

    @always_inline
    def _float16[half: Int](self, byte: Int) -> Floats:
        return self.strip.field[DType.float16, half](byte).cast[DType.float32]()

    @always_inline
    def _byte[half: Int](self, byte: Int) -> Ints:
        """In the low bits, under the rest of its word."""
        return bitcast[DType.int32, W](self._word[half](byte & ~3) >> Words(8 * (byte & 3)))

    @always_inline
    def _bits[half: Int, width: Int](self, byte: Int, which: Int) -> Words:
        """Of each byte of a word, one of its fields of this width."""
        return (self._word[half](byte) >> Words(which * width)) & Words(((1 << width) - 1) * _EACH_BYTE)

    @always_inline
    def _nibbles[half: Int](self, start: Int, word: Int) -> Words:
        """Sixteen bytes hold a block's first half in their low bits, and its second half above."""
        return self._bits[half, 4](start + 4 * (word & 3), word >> 2)

    @always_inline
    def _fifth_bits[half: Int](self, byte: Int, word: Int) -> Words:
        """Packing has moved each to the byte of its code."""
        var bits = self._word[half](byte)
        return (bits << Words(4 - word) if word < 4 else bits >> Words(word - 4)) & Words(16 * _EACH_BYTE)

    @always_inline
    def _values[table: _Table](self, indices: Words) -> Words:
        comptime CODES = (table + Int16(Self.FORMAT.offset)).cast[DType.uint8]()
        return look_up(CODES, indices)

    @always_inline
    def _six_bits[half: Int, which: Int](self, block: Int) -> Ints:
        """A block's factor (0) or its minimum's (1), in Q4_K and Q5_K."""
        # Four blocks' are put together at once, a byte each.
        var four = self._word[half](4 + 4 * which)
        if block & 4:
            four = self._bits[half, 4](12, which) | ((four >> 2) & Words(48 * _EACH_BYTE))
        else:
            four &= Words(63 * _EACH_BYTE)
        return bitcast[DType.int32, W]((four >> Words(8 * (block & 3))) & 255)


@always_inline
def read_weights[weight_type: StaticString, half: Int](strip: Strip, word: Int) -> Array[Floats, 4]:
    """Of any type, as floats, for inputs 4 * word to 4 * word + 3. Rows are padded to whole blocks."""
    comptime FORMAT = format_of[weight_type]()
    comptime if FORMAT.quantized:
        comptime SPAN = FORMAT.span
        var span, block = divmod(word // WORDS, SPAN)
        return Packed[weight_type](strip).span[0](span).four_weights[half](block, word % WORDS)
    else:
        var weights = Array[Floats, 4](fill=0)
        comptime for i in range(4):
            weights[i] = strip.floats[weight_type, half](4 * word + i)
        return weights^

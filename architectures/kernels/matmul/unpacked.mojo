"""A part of a strip with a byte for each code, for the many tiles that read it in turn."""

from std.memory import bitcast

from ..common import Floats, Ints, Raw, W, Words
from ..weights.blocks import Blocks
from ..weights.dots import MATRIX_DOTS
from ..weights.formats import Format, SEGMENT_BLOCKS, WORDS

comptime UNPACKED_BLOCKS = 5 * SEGMENT_BLOCKS // 2
"""The most that are unpacked at once: two segments, and a short last one. They stay in the first-level cache."""
# A block's pairs of vectors: its words of codes, then these.
comptime _SCALE = WORDS
comptime _MULTIPLIERS = _SCALE + 1
comptime _MINIMUM = _MULTIPLIERS + 2
comptime _MULTIPLES = _MINIMUM + 1
comptime _PAIRS = _MULTIPLES + 1
comptime UNPACKED_WORDS = UNPACKED_BLOCKS * _PAIRS * 2 * W


@fieldwise_init
struct Unpacked[format: Format](Blocks):
    comptime FORMAT = Self.format
    comptime INTERLEAVED = MATRIX_DOTS

    var memory: Raw[DType.uint32]

    @always_inline
    def span[strip: Int](self, index: Int) -> Self:
        comptime assert strip == 0, "only one strip is unpacked"
        comptime SPAN = Self.format.span
        return Self(self._at[0](index * SPAN, 0))

    @always_inline
    def codes[half: Int](self, block: Int, word: Int) -> Words:
        comptime if Self.INTERLEAVED:
            var even, odd = self.two_words[half](block, word & ~1).deinterleave()
            return rebind[Words](odd if word & 1 else even)
        else:
            return self._load[DType.uint32, half](block, word)

    @always_inline
    def two_words[half: Int](self, block: Int, word: Int) -> SIMD[DType.uint32, 2 * W]:
        comptime assert Self.INTERLEAVED, "only interleaved codes lie so"
        return self._at[0](block, word + half).unsafe_load[width=2 * W]()

    @always_inline
    def scale[half: Int](self) -> Floats:
        return self._load[DType.float32, half](0, _SCALE)

    @always_inline
    def multiplier[half: Int](self, block: Int, group: Int) -> Ints:
        return self._load[DType.int32, half](block, _MULTIPLIERS + group)

    @always_inline
    def minimum[half: Int](self) -> Floats:
        return self._load[DType.float32, half](0, _MINIMUM)

    @always_inline
    def two_multiples[half: Int](self, pair: Int) -> Words:
        return self._load[DType.uint32, half](pair, _MULTIPLES)

    @no_inline
    def fill(self, packed: Some[Blocks], spans: Int):
        comptime SPAN = Self.format.span
        for index in range(spans):
            var source = packed.span[0](index)
            var target = self.span[0](index)
            comptime for half in range(2):
                target._store[half](0, _SCALE, source.scale[half]())
                comptime if Self.format.has_minimum:
                    target._store[half](0, _MINIMUM, source.minimum[half]())
                    comptime for pair in range(Self.format.pairs_of_groups()):
                        target._store[half](pair, _MULTIPLES, source.two_multiples[half](pair))
            for block in range(SPAN):
                comptime for half in range(2):
                    comptime if Self.INTERLEAVED:
                        comptime for word in range(0, WORDS, 2):
                            target._at[0](block, word + half).unsafe_store(source.two_words[half](block, word))
                    else:
                        comptime for word in range(WORDS):
                            target._store[half](block, word, source.codes[half](block, word))
                    comptime if Self.format.has_factors():
                        comptime for group in range(Self.format.groups):
                            target._store[half](block, _MULTIPLIERS + group, source.multiplier[half](block, group))

    @always_inline
    def _at[half: Int](self, block: Int, pair: Int) -> Raw[DType.uint32]:
        return self.memory.unsafe_offset(((block * _PAIRS + pair) * 2 + half) * W)

    @always_inline
    def _load[dtype: DType, half: Int](self, block: Int, pair: Int) -> SIMD[dtype, W]:
        return bitcast[dtype, W](self._at[half](block, pair).unsafe_load[width=W]())

    @always_inline
    def _store[half: Int](self, block: Int, pair: Int, value: SIMD[_, W]):
        self._at[half](block, pair).unsafe_store(bitcast[DType.uint32, W](value))

"""How a head's keys, or its values, lie in a page: as float32, float16, int16, or q8_0's signed bytes.

Keys lie as [width, PAGE] and values as [PAGE, width]: both of attention's matmuls then run along vectors of outputs,
and no sum crosses lanes. Integers of neighbouring rows share a word, as dot products take them, and their scales
follow: for int16 a float32 for each position, and for bytes a float16 for each 32 of a position, as [width / 32, PAGE].
A position is rounded alone.
"""

from std.sys import size_of

from ..common import BytePtr, FloatPtr, Raw, W, raw
from ..weights.formats import BLOCK
from ..weights.rounding import codes_of, int8_steps, largest_magnitude

comptime PAGE = 32
comptime CACHE_TYPES = [DType.float32, DType.float16, DType.int16, DType.int8]
comptime _LARGEST_FLOAT16 = Float32(65504)


@always_inline
def stored_bytes[dtype: DType](width: Int) -> Int:
    """Of a head's keys in a page, or of its values."""
    var scale_bytes = 4 if dtype == DType.int16 else (2 * width // BLOCK if dtype == DType.int8 else 0)
    return PAGE * (width * size_of[dtype]() + scale_bytes)


@fieldwise_init
struct Stored[dtype: DType, are_keys: Bool](TrivialRegisterPassable):
    """A matrix, whose rows are dimensions for keys and positions for values."""

    comptime TOGETHER = 4 // size_of[Self.dtype]() if Self.dtype.is_integral() else 1
    """Rows whose numbers lie side by side."""
    comptime SCALE = DType.float32 if Self.dtype == DType.int16 else DType.float16

    var start: BytePtr
    var width: Int

    @always_inline
    def at(self, row: Int, column: Int) -> Raw[Self.dtype]:
        """`row` is the first of those that lie together."""
        var columns = PAGE if Self.are_keys else self.width
        return raw[Self.dtype](self.start).unsafe_offset(row * columns + column * Self.TOGETHER)

    @always_inline
    def scales[count: Int = W](self, first_dimension: Int, slot: Int) -> SIMD[DType.float32, count]:
        """Of so many positions, for the block that starts at this dimension."""
        return self._scales().unsafe_load[width=count](first_dimension + slot).cast[DType.float32]()

    @always_inline
    def store(self, slot: Int, numbers: FloatPtr, int16_scale: Float32):
        """One position's, which are padded with zeros to the width."""
        comptime if Self.dtype == DType.int16:
            self._scales()[unsafe_offset=slot] = int16_scale.cast[Self.SCALE]()
        for first in range(0, self.width, BLOCK):
            var source = numbers.unsafe_offset(first)
            var block = source.unsafe_load[width=BLOCK]()
            comptime if Self.dtype == DType.int16:
                self._put(slot, first, codes_of[Self.dtype](source, 1 / int16_scale))
            elif Self.dtype == DType.int8:
                var largest = largest_magnitude(source, BLOCK)
                var scale = _LARGEST_FLOAT16 if largest > 127 * _LARGEST_FLOAT16 else largest / 127
                self._scales()[unsafe_offset=first + slot] = scale.cast[Self.SCALE]()
                self._put(slot, first, codes_of[Self.dtype](source, int8_steps(largest)))
            elif Self.dtype == DType.float16:
                self._put(slot, first, block.clamp(-_LARGEST_FLOAT16, _LARGEST_FLOAT16).cast[Self.dtype]())
            else:
                self._put(slot, first, block.cast[Self.dtype]())

    @always_inline
    def _put(self, slot: Int, first: Int, block: SIMD[Self.dtype, BLOCK]):
        """Writes no other position's bytes, which another thread may be storing."""
        comptime TOGETHER = Self.TOGETHER
        comptime if Self.are_keys:
            comptime for d in range(0, BLOCK, TOGETHER):
                self.at(first + d, slot).unsafe_store(block.slice[TOGETHER, offset=d]())
        elif TOGETHER == 1:
            self.at(slot, first).unsafe_store(block)
        else:
            var target = self.at(slot & -TOGETHER, first).unsafe_offset(slot & (TOGETHER - 1))
            comptime for d in range(BLOCK):
                target[unsafe_offset=d * TOGETHER] = block[d]

    @always_inline
    def _scales(self) -> Raw[Self.SCALE]:
        return raw[Self.SCALE](raw[Self.dtype](self.start).unsafe_offset(PAGE * self.width))

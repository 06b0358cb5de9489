"""How a head's keys, or its values, lie in a page: as float32, float16, or q8_0's signed bytes.

Keys lie as [width, PAGE] and values as [PAGE, width]: both of attention's matmuls then run along vectors of outputs,
and no sum crosses lanes. Bytes are followed by a float16 scale for each 32 of a position, as [width / 32, PAGE].
A position is rounded alone, and widens to float32 exactly, so the arithmetic is the same for every type.
"""

from ..common import BytePtr, FloatPtr, Floats, W, raw
from ..weights.formats import BLOCK

comptime PAGE = 32
comptime CACHE_TYPES = [DType.float32, DType.float16, DType.int8]
comptime _LARGEST_FLOAT16 = Float32(65504)


def block_bytes(dtype: DType) -> Int:
    """That 32 numbers take."""
    return BLOCK + 2 if dtype == DType.int8 else BLOCK * (2 if dtype == DType.float16 else 4)


@fieldwise_init
struct Stored[dtype: DType, are_keys: Bool](TrivialRegisterPassable):
    """A matrix, whose rows are dimensions for keys and positions for values."""

    var start: BytePtr
    var width: Int

    @always_inline
    def load(self, first_row: Int, row: Int, column: Int) -> Floats:
        """`first_row` is that of the row's run of 32. Apart, it lets the compiler load the keys' scales only once."""
        var at = (first_row + row) * (PAGE if Self.are_keys else self.width) + column
        var numbers = raw[Self.dtype](self.start).unsafe_load[width=W](at).cast[DType.float32]()
        comptime if Self.dtype != DType.int8:
            return numbers
        elif Self.are_keys:
            return numbers * self._scales().unsafe_load[width=W](first_row + column).cast[DType.float32]()
        else:
            return numbers * Floats(self._scales()[unsafe_offset=(column & -BLOCK) + row].cast[DType.float32]())

    @always_inline
    def store(self, slot: Int, numbers: FloatPtr):
        """One position's, which are padded with zeros to the width."""
        for first in range(0, self.width, BLOCK):
            var block = numbers.unsafe_load[width=BLOCK](first)
            comptime if Self.dtype == DType.int8:
                var largest = abs(block).reduce_max()
                self._scales()[unsafe_offset=first + slot] = min(largest / 127, _LARGEST_FLOAT16).cast[DType.float16]()
                block = round(block * (127 / largest if largest > 1e-30 else 0))
            elif Self.dtype == DType.float16:
                block = block.clamp(-_LARGEST_FLOAT16, _LARGEST_FLOAT16)
            var stored = block.cast[Self.dtype]()
            var target = raw[Self.dtype](self.start)
            comptime if Self.are_keys:
                for d in range(BLOCK):
                    target[unsafe_offset=(first + d) * PAGE + slot] = stored[d]
            else:
                target.unsafe_store(slot * self.width + first, stored)

    @always_inline
    def _scales(self) -> Pointer[Float16, MutUntrackedOrigin]:
        return raw[DType.float16](self.start.unsafe_offset(PAGE * self.width))

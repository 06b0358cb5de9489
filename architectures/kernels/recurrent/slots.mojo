"""One layer's view of the slots that hold recurrent state. The pool is [slot, layer, floats]."""

from ..common import FloatPtr, IntPtr


@fieldwise_init
struct Slots(ImplicitlyCopyable):
    var layer: FloatPtr  # This layer's part of slot 0
    var slot_stride: Int
    var table: IntPtr  # [sequences]
    var offsets: IntPtr  # [sequences + 1]: where each sequence's rows start
    var saves: IntPtr  # [rows]: the slot that gets a copy of the state after this row, or -1

    @always_inline
    def first_row(self, sequence: Int) -> Int:
        return Int(self.offsets[unsafe_offset=sequence])

    @always_inline
    def state(self, sequence: Int) -> FloatPtr:
        return self.layer.unsafe_offset(Int(self.table[unsafe_offset=sequence]) * self.slot_stride)

    @always_inline
    def copy_after(self, row: Int) -> Optional[FloatPtr]:
        var slot = Int(self.saves[unsafe_offset=row])
        return Optional(self.layer.unsafe_offset(slot * self.slot_stride)) if slot >= 0 else None

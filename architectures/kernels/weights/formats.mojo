"""What the tiles need to know of each weight type.

A quantized weight is `scale * factor * (code - offset) + minimum * multiple`. Inputs come in blocks of 32. The K types
share one float scale among eight blocks, and give each group of 16 or 32 inputs a small integer factor and multiple.
Codes are at most a byte, and so are the inputs that they meet; only `int16` has 16 bits for both.
"""

from std.math import ceildiv

from .dots import SHORT_SUMS, UNSIGNED_BYTES

comptime BLOCK = 32
comptime WORDS = BLOCK // 4
"""Words of four codes in a block."""
comptime INT16_RUN = 16
"""Products of int16 in one 32-bit sum. The fewer they are, the larger and so the more exact their codes can be."""
comptime SEGMENT_BLOCKS = 8
"""Each segment of the inputs is summed from zero, and the segments are added in order: so threads can share them."""


struct Format(ImplicitlyCopyable):
    var span_bytes: Int  # That one output's span takes
    var quantized: Bool
    var is_int16: Bool
    var signed: Bool  # Codes are signed bytes, and have no offset.
    var offset: Int
    var largest: Int  # The greatest magnitude of `code - offset`
    var span: Int  # Blocks that share a scale
    var groups: Int  # In a block
    var has_minimum: Bool

    def __init__(out self, *, float_bytes: Int):
        self = Self(span_bytes=float_bytes * BLOCK, largest=0)
        self.quantized = False

    def __init__(
        out self,
        *,
        span_bytes: Int,
        largest: Int,
        offset: Int = 0,
        span: Int = 1,
        groups: Int = 1,
        has_minimum: Bool = False,
    ):
        self.span_bytes = span_bytes
        self.quantized = True
        self.is_int16 = largest > 128
        self.signed = largest == 128 and not UNSIGNED_BYTES
        self.offset = 0 if self.signed else offset
        self.largest = largest
        self.span = span
        self.groups = groups
        self.has_minimum = has_minimum

    def has_factors(self) -> Bool:
        return self.span > 1 and not self.is_int16

    def pairs_of_groups(self) -> Int:
        """In a span."""
        return self.span * self.groups // 2

    def cache_lines(self) -> Int:
        """That a block of 32 outputs takes, rounded up."""
        return ceildiv(self.span_bytes, 2 * self.span)

    def run(self) -> Int:
        """Words whose products are added up before they are widened: a group, or as many as 16 bits hold."""
        var group = WORDS // self.groups
        return min(group, 128 // self.largest) if SHORT_SUMS else group


def format_of[weight_type: StaticString]() -> Format:
    """The names are those of `architectures/weights/types.py`."""
    comptime if weight_type == "float32":
        return Format(float_bytes=4)
    elif weight_type == "bfloat16" or weight_type == "float16":
        return Format(float_bytes=2)
    elif weight_type == "int16":
        return Format(span_bytes=132, largest=32767, span=2)
    elif weight_type == "q8_0":
        return Format(span_bytes=34, largest=128, offset=128)
    elif weight_type == "q4_0":
        return Format(span_bytes=18, largest=8, offset=8)
    elif weight_type == "q4_1":
        return Format(span_bytes=20, largest=15, has_minimum=True)
    elif weight_type == "q5_0":
        return Format(span_bytes=22, largest=16, offset=16)
    elif weight_type == "q5_1":
        return Format(span_bytes=24, largest=31, has_minimum=True)
    elif weight_type == "iq4_nl":
        return Format(span_bytes=18, largest=128, offset=128)
    elif weight_type == "mxfp4":
        return Format(span_bytes=17, largest=12, offset=12)
    elif weight_type == "q2_k":
        return Format(span_bytes=84, largest=3, span=8, groups=2, has_minimum=True)
    elif weight_type == "q3_k":
        return Format(span_bytes=110, largest=4, offset=4, span=8, groups=2)
    elif weight_type == "q4_k":
        return Format(span_bytes=144, largest=15, span=8, has_minimum=True)
    elif weight_type == "q5_k":
        return Format(span_bytes=176, largest=31, span=8, has_minimum=True)
    elif weight_type == "q6_k":
        return Format(span_bytes=210, largest=32, offset=32, span=8, groups=2)
    elif weight_type == "iq4_xs":
        return Format(span_bytes=136, largest=128, offset=128, span=8)
    else:
        comptime assert False, "no kernel reads this weight type"

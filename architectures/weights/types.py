"""The types in which matrices are stored. `kernels/weights/formats.mojo` has a row for each, under the same name.

Light enough for `--help` to import.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class WeightType:
    """Rows are padded to whole blocks. The quantized types after `int16` have GGUF's names and blocks."""

    block_weights: int
    runs: tuple[tuple[int, int], ...]
    """The runs of a block's bytes: how many each has, and how many of them stay together in a panel."""
    quantized: bool = True
    writable: bool = False
    """Whether we can convert to it, and so offer it as an encoding."""
    vocabulary_type: str | None = None
    """The type that the embeddings and the output head take instead, since they lose the most accuracy."""
    pairs_halves: bool = False
    """Whether a panel's two halves share words."""
    fifth_bits: int | None = None
    """Where a block has a word with one more bit for each of its codes."""

    @property
    def block_bytes(self) -> int:
        return sum(size for size, _ in self.runs)


WEIGHT_TYPES = {
    "float32": WeightType(32, ((128, 4),), quantized=False, writable=True),
    "bfloat16": WeightType(32, ((64, 2),), quantized=False, writable=True, pairs_halves=True),
    "float16": WeightType(32, ((64, 2),), quantized=False, writable=True),
    "int16": WeightType(64, ((132, 4),), writable=True),
    "q8_0": WeightType(32, ((2, 2), (32, 4)), writable=True),
    "q4_0": WeightType(32, ((2, 2), (16, 4)), writable=True, vocabulary_type="q8_0"),
    "q4_1": WeightType(32, ((4, 2), (16, 4))),
    "q5_0": WeightType(32, ((2, 2), (20, 4)), fifth_bits=2),
    "q5_1": WeightType(32, ((4, 2), (20, 4)), fifth_bits=4),
    "iq4_nl": WeightType(32, ((2, 2), (16, 4))),
    "mxfp4": WeightType(32, ((1, 1), (16, 4))),
    "q2_k": WeightType(256, ((80, 4), (4, 2))),
    "q3_k": WeightType(256, ((108, 4), (2, 2))),
    "q4_k": WeightType(256, ((4, 2), (140, 4))),
    "q5_k": WeightType(256, ((4, 2), (172, 4))),
    "q6_k": WeightType(256, ((208, 4), (2, 2))),
    "iq4_xs": WeightType(256, ((4, 2), (132, 4))),
}

"""The types in which keys and values are kept; `kernels/attention/cache_types.mojo` has the layout.

Light enough for `--help` to import.
"""

from typing import NamedTuple

BLOCK = 32


class CacheType(NamedTuple):
    """By the names of NumPy's types."""

    numbers: str
    scales: str | None = None
    """Only integers have any."""
    block: int | None = None
    """Numbers under one scale, if not all of a head's."""

    def scale_count(self, head_dim: int) -> int:
        """For one position's key, or its value."""
        if self.scales is None:
            return 0
        return -(-head_dim // self.block) if self.block else 1


CACHE_TYPES = {
    "float32": CacheType("float32"),
    "float16": CacheType("float16"),
    "int16": CacheType("int16", scales="float32"),
    "q8_0": CacheType("int8", scales="float16", block=BLOCK),
}

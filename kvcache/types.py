"""The types in which keys and values are kept; `kernels/attention/cache_types.mojo` has the layout.

Light enough for `--help` to import.
"""

from typing import NamedTuple

BLOCK = 32


class CacheType(NamedTuple):
    numbers: str
    """Their NumPy type."""
    block_bytes: int
    scaled: bool = False
    """Each block has a float16 scale."""


CACHE_TYPES = {
    "float32": CacheType("float32", 4 * BLOCK),
    "float16": CacheType("float16", 2 * BLOCK),
    "q8_0": CacheType("int8", BLOCK + 2, scaled=True),
}

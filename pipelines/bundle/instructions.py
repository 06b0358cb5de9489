"""The instruction sets that graphs are compiled for: this processor's, unless the user limits them to AVX2."""

import os

from pipelines.errors import PipelinesError
from pipelines.machine import processor

VARIABLE = "PIPELINES_INSTRUCTIONS"
_BEYOND_AVX2 = ("avx512", "avx10", "avx_", "amx", "apx", "gfni")


def allowed_features() -> frozenset[str]:
    _, features = processor()
    limit = os.environ.get(VARIABLE)
    if not limit:
        return features
    if limit != "avx2":
        raise PipelinesError(f"{VARIABLE} is {limit!r}; set it to avx2, or leave it unset")
    if "avx2" not in features:
        raise PipelinesError(f"{VARIABLE} is avx2, which this processor lacks")
    return frozenset(feature for feature in features if not feature.startswith(_BEYOND_AVX2))


def cpu_target() -> str | None:
    """An older processor of the same make, if this one has more than is allowed."""
    _, features = processor()
    if allowed_features() == features:
        return None
    return "znver3" if "sse4a" in features else "broadwell"

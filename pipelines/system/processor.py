"""The processor's instruction sets, and those that graphs are compiled for: all, unless the user asks for AVX2."""

import contextlib
import functools
import os
import platform
import re

from pipelines.errors import PipelinesError
from pipelines.system.cores import sysctl

VARIABLE = "PIPELINES_INSTRUCTIONS"
_BEYOND_AVX2 = ("avx512", "avx10", "avx_", "amx", "apx", "gfni")
# x86 lists much beside its instruction sets; these are the ones that a compiler may use unasked.
_X86_INSTRUCTIONS = re.compile(r"s?sse|pni|avx|amx|apx|fma|f16c|bmi|abm|adx|popcnt|movbe|gfni|v?pclmul|xop|tbm")


@functools.cache
def processor() -> tuple[str, frozenset[str]]:
    """The platform, and the instruction sets that code compiled here may use."""
    name = f"{platform.machine()}-{platform.system()}".lower()
    if flags := processor_fact("flags"):
        return name, frozenset(flag for flag in flags.split() if _X86_INSTRUCTIONS.match(flag))
    if features := processor_fact("Features"):
        return name, frozenset(features.split())
    # With no list to go by, only the same model of processor fits.
    return name, frozenset([sysctl("machdep.cpu.brand_string")])


def processor_fact(*keys: str) -> str:
    """The first that Linux lists under any of these keys; empty if it has none, or on another system."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            key, _, value = line.partition(":")
            if key.strip() in keys:
                return value.strip()
    return ""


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


def has_int16_dots() -> bool:
    """Whether int16 multiplies faster than float32. Arm's instructions for the two do the same work."""
    return "avx2" in processor()[1]


def cpu_target() -> str | None:
    """An older processor of the same make, if this one has more than is allowed."""
    _, features = processor()
    if allowed_features() == features:
        return None
    return "znver3" if "sse4a" in features else "broadwell"

"""What the bundles of earlier releases differ in."""

EARLIER_VERSIONS = (1, 2, 3, 4, 5, 6, 7)
"""Each later one only adds families, weight types, or fields whose defaults are what the one before it meant."""

_EARLY_TYPES = frozenset({"float32", "bfloat16", "float16", "q8_0", "q4_0", "q4_k", "q6_k"})


def earlier_type_sets(types: set[str], encoding: str) -> list[set[str]]:
    """The weight types that the same GGUF file may have had in formats 1 and 2, which held all others as float32.

    Snapshots and journals name their model by its types.
    """
    kept = types & _EARLY_TYPES
    return [kept, kept - {"q8_0"}] if encoding == "auto" else []

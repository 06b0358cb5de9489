"""Brings the snapshots of earlier releases up to today's format. Each version has only added tensors."""

import numpy as np

from kvcache.prefix import SCOPE_BYTES

VERSIONS = dict.fromkeys(("1", "2", "3", "4"), ("ends", "scopes"))
"""Each with the tensors that it lacks."""


def upgraded(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """All prefixes were in one scope, and only a checkpoint of recurrent state shows where a prompt ended."""
    count = len(tensors["tokens"])
    ends = np.zeros(count, bool)
    ends[tensors.get("state_rows", [])] = True
    return tensors | {"ends": ends, "scopes": np.zeros((count, SCOPE_BYTES), np.uint8)}

"""Pictures and sounds in a prompt, and the ids under which the prefix cache files their rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class Media:
    """A picture or a sound. The prompt has a placeholder token for each of its rows."""

    kind: str
    """Names the tower that encodes it."""
    key: bytes
    """A hash of all that decides its rows, at least 16 bytes long."""
    start: int
    """Its first placeholder's index in the prompt."""
    rows: int
    data: Any = field(compare=False, repr=False)
    """What the tower takes."""
    positions: np.ndarray | None = field(default=None, compare=False)
    """[axes, rows], from zero, unless its rows count on as text does. Text goes on after the largest."""
    embeddings: np.ndarray | None = field(default=None, compare=False, repr=False)
    """[rows, hidden], once the tower has run."""


def media_within(media: Sequence[Media], start: int, end: int) -> Iterator[tuple[Media, slice, slice]]:
    """Each that has rows among these tokens: with the rows of its own, and their places counted from `start`."""
    for each in media:
        first, last = max(each.start, start), min(each.start + each.rows, end)
        if first < last:
            yield each, slice(first - each.start, last - each.start), slice(first - start, last - start)


def cache_ids(tokens: Sequence[int], media: Sequence[Media], start: int = 0) -> Sequence[int]:
    """Tokens from `start` on, with each placeholder replaced by a negative id that holds its media's key and row."""
    if not media:
        return tokens
    ids = list(tokens)
    for each, rows, places in media_within(media, start, start + len(ids)):
        first_id = -1 - (int.from_bytes(each.key) << 32)
        ids[places] = range(first_id - rows.start, first_id - rows.stop, -1)
    return ids

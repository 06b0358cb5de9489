"""Finds the pages that hold a prefix.

A page is filed under a key that hashes every token before it, so a page that is found is right whatever
became of its ancestors. Pages under one key are sorted by their tokens, which makes the best partial match a
neighbour of the place where the wanted tokens would go.
"""

import bisect
import hashlib
from array import array
from collections.abc import Iterator, Sequence
from typing import Protocol

from kvcache.params import PAGE_SIZE

Tokens = tuple[int, ...]


class AnyAdapter(Protocol):
    """A change to the model's weights, under which the same tokens leave another state."""

    key: bytes
    address: int
    """Where the kernels find it."""


def chain(key: bytes, tokens: Sequence[int]) -> bytes:
    """The key of what follows these tokens."""
    return hashlib.blake2b(key + array("i", tokens).tobytes(), digest_size=16).digest()


def root_key(salt: Sequence[int] = (), adapter: AnyAdapter | None = None) -> bytes:
    """The salt is whatever else the state depends on beside the tokens, such as the source of an encoder-decoder."""
    return chain(adapter.key if adapter else b"root", salt)


def page_tokens(tokens: Sequence[int], number: int) -> Tokens:
    return tuple(tokens[number * PAGE_SIZE : (number + 1) * PAGE_SIZE])


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class PrefixIndex:
    def __init__(self) -> None:
        self._children: dict[bytes, list[tuple[Tokens, int]]] = {}
        self._filed: dict[int, tuple[bytes, Tokens]] = {}

    def length(self, page: int) -> int:
        """How many of the page's positions others may rely on."""
        return len(self._filed[page][1]) if page in self._filed else 0

    def find(self, key: bytes, tokens: Tokens) -> tuple[int, int]:
        """The page that starts with the most of these tokens, and how many; 0 if none does."""
        siblings = self._children.get(key, [])
        at = bisect.bisect_left(siblings, (tokens, -1))
        matches = [(page, common_length(held, tokens)) for held, page in siblings[max(at - 1, 0) : at + 1]]
        return max(matches, key=lambda match: match[1], default=(-1, 0))

    def add(self, key: bytes, tokens: Tokens, page: int) -> None:
        self.remove(page)
        bisect.insort(self._children.setdefault(key, []), (tokens, page))
        self._filed[page] = key, tokens

    def remove(self, page: int) -> None:
        if page in self._filed:
            key, tokens = self._filed.pop(page)
            self._children[key].remove((tokens, page))
            if not self._children[key]:
                del self._children[key]

    def children(self, key: bytes) -> Iterator[tuple[Tokens, int]]:
        return iter(self._children.get(key, ()))

"""Finds the pages that hold a prefix.

A page is filed under a key that hashes every token before it, so a page that is found is right whatever
became of its ancestors.

A hit shows in a request's count of cached tokens, and in its time. If it could end at any token, one client could
guess another's text a token at a time. So a hit in another caller's page ends only where that page is full, or
where a prompt or a reply ended.
"""

import bisect
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from kvcache.params import PAGE_SIZE

Tokens = tuple[int, ...]
SCOPE_BYTES = 16
NO_SCOPE = bytes(SCOPE_BYTES)


class AnyAdapter(Protocol):
    """A change to the model's weights, under which the same tokens leave another state."""

    key: bytes
    address: int
    """Where the kernels find it."""


@dataclass(frozen=True, eq=False)
class Caller:
    """One call or one HTTP request. Its sequences share a prefix up to any token."""

    scope: bytes = NO_SCOPE
    """Callers in different scopes share nothing."""
    is_cached: bool = True
    """False for the windows of a long text, which would fill the cache with prefixes that nothing else has."""


INTERNAL = Caller()
"""For sequences that are never published, such as an encoder's."""


def scope_of(cache_salt: str | None) -> bytes:
    if not cache_salt:
        return NO_SCOPE
    return hashlib.blake2b(cache_salt.encode(errors="surrogatepass"), digest_size=SCOPE_BYTES).digest()


def chain(key: bytes, tokens: Sequence[int]) -> bytes:
    """The key of what follows these tokens."""
    return hashlib.blake2b(key + ",".join(map(str, tokens)).encode(), digest_size=16).digest()


def root_key(source: Sequence[int] = (), adapter: AnyAdapter | None = None, scope: bytes = NO_SCOPE) -> bytes:
    """An encoder-decoder's state depends on its source too."""
    return chain(scope + (adapter.key if adapter else b"root"), source)


def page_tokens(tokens: Sequence[int], number: int) -> Tokens:
    return tuple(tokens[number * PAGE_SIZE : (number + 1) * PAGE_SIZE])


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


@dataclass(frozen=True)
class Entry:
    key: bytes
    tokens: Tokens
    caller: Caller
    ends: set[int]
    """The lengths at which another caller's hit may end."""


class PrefixIndex:
    def __init__(self) -> None:
        self._filed: dict[int, Entry] = {}
        # All the pages under a key, and each caller's. They are sorted by their tokens, which makes the best partial
        # match a neighbour of the place where the wanted tokens would go.
        self._siblings: dict[tuple[bytes, Caller | None], list[tuple[Tokens, int]]] = {}
        self._by_end: dict[tuple[bytes, Tokens], set[int]] = {}

    def length(self, page: int) -> int:
        """How many of the page's positions others may rely on."""
        return len(self._filed[page].tokens) if page in self._filed else 0

    def ends(self, page: int) -> set[int]:
        return self._filed[page].ends

    def entry(self, page: int) -> Entry:
        return self._filed[page]

    def is_current(self, page: int, entry: Entry) -> bool:
        """Whether the page has been filed so without a break. Safe on any thread."""
        return self._filed.get(page) is entry

    def whole(self, key: bytes, tokens: Tokens) -> int | None:
        """A full page with these tokens."""
        return next(iter(self._by_end.get((key, tokens), ())), None)

    def scopes(self) -> set[bytes]:
        return {entry.caller.scope for entry in self._filed.values()}

    def children(self, key: bytes) -> Iterator[tuple[Tokens, int]]:
        return iter(self._siblings.get((key, None), ()))

    def find(self, key: bytes, tokens: Tokens, filed_by: Caller | None = None) -> tuple[int, int]:
        """The page that starts with the most of these tokens, and how many; 0 if none does."""
        siblings = self._siblings.get((key, filed_by), [])
        at = bisect.bisect_left(siblings, (tokens, -1))
        matches = [(page, common_length(held, tokens)) for held, page in siblings[max(at - 1, 0) : at + 1]]
        return max(matches, key=lambda match: match[1], default=(-1, 0))

    def find_for(self, caller: Caller, key: bytes, tokens: Tokens) -> tuple[int, int]:
        """As `find`, among the hits that this caller may have."""
        page, matched = self.find(key, tokens, filed_by=caller)
        for length in range(len(tokens), matched, -1):
            if pages := self._by_end.get((key, tokens[:length])):
                return next(iter(pages)), length
        return page, matched

    def add(self, key: bytes, tokens: Tokens, page: int, caller: Caller = INTERNAL) -> None:
        """A page that is filed already has grown, and keeps its ends."""
        ends = self.ends(page) if page in self._filed else set()
        self.remove(page)
        self._filed[page] = Entry(key, tokens, caller, set())
        for filed_by in (None, caller):
            bisect.insort(self._siblings.setdefault((key, filed_by), []), (tokens, page))
        self.mark_ends(page, ends | {PAGE_SIZE} if len(tokens) == PAGE_SIZE else ends)

    def mark_ends(self, page: int, lengths: Iterable[int]) -> None:
        entry = self._filed[page]
        for length in lengths:
            entry.ends.add(length)
            self._by_end.setdefault((entry.key, entry.tokens[:length]), set()).add(page)

    def remove(self, page: int) -> None:
        if (entry := self._filed.pop(page, None)) is None:
            return
        for family in ((entry.key, None), (entry.key, entry.caller)):
            self._siblings[family].remove((entry.tokens, page))
            if not self._siblings[family]:
                del self._siblings[family]
        for end in ((entry.key, entry.tokens[:length]) for length in entry.ends):
            self._by_end[end].remove(page)
            if not self._by_end[end]:
                del self._by_end[end]

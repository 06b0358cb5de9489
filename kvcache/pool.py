"""Counts the users of each page or slot, and decides which is given out next."""

from collections import OrderedDict

from kvcache.prefix import PrefixIndex


class PagePool:
    """A page is in use, idle (unused but still in the prefix index), or free."""

    def __init__(self, size: int, index: PrefixIndex) -> None:
        self.size = size
        self._index = index
        self._users = [0] * size
        self._free = list(reversed(range(size)))  # A stack, so that memory already touched is used first.
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def in_use(self) -> int:
        return self.size - self.available

    def users(self, page: int) -> int:
        return self._users[page]

    def allocate(self) -> int:
        """The caller has checked `available`."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            self._index.remove(page)
        self._users[page] = 1
        return page

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._users[page] += 1

    def release(self, page: int) -> None:
        assert self._users[page] > 0
        self._users[page] -= 1
        if self._users[page] == 0:
            if self._index.length(page):
                self._idle[page] = None
            else:
                self._free.append(page)

"""Tokenizes a call's later texts on another thread, while the kernels run its first ones."""

import itertools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Request = TypeVar("_Request")
_PORTION = 64


def made_beside(make: Callable[[_Item], _Request], items: Iterable[_Item]) -> Generator[_Request, None, None]:
    """Each item's request, in order. An error is raised soon after it is met, however far ahead its item lies."""
    upcoming = iter(items)
    first = [make(item) for item in itertools.islice(upcoming, _PORTION)]
    errors: list[Exception] = []

    def make_all(portion: list[_Item]) -> list[_Request]:
        try:
            return [] if errors else [make(item) for item in portion]
        except Exception as error:
            errors.append(error)
            return []

    thread = ThreadPoolExecutor(1, "tokenizer")
    try:
        portions = thread.map(make_all, iter(lambda: list(itertools.islice(upcoming, _PORTION)), []))
        for requests in itertools.chain([first], portions):
            if errors:
                raise errors[0]
            yield from requests
    finally:
        thread.shutdown(cancel_futures=True)

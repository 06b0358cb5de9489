"""Tells a waiting user how far a long prompt has been read."""

import logging
import time
import weakref
from collections.abc import Iterable

from pipelines.engine.events import Event, Progress
from pipelines.engine.request import AnyRequest

_SECONDS_APART = 5
_log = logging.getLogger("pipelines")


class PrefillLog:
    def __init__(self) -> None:
        self._first = weakref.WeakKeyDictionary[AnyRequest, tuple[float, int]]()  # A time, and the tokens read by then
        self._last_line = -float("inf")

    def note(self, events: Iterable[Event]) -> None:
        now = time.perf_counter()
        for event in events:
            if isinstance(event, Progress) and event.read_tokens < (total := event.request.prompt_tokens):
                began, read_then = self._first.setdefault(event.request, (now, event.read_tokens))
                if now - max(began, self._last_line) >= _SECONDS_APART:
                    self._last_line = now
                    counts = (
                        event.read_tokens,
                        total,
                        event.cached_tokens,
                        (event.read_tokens - read_then) / (now - began),
                    )
                    _log.info("Reading a prompt: %d of %d tokens (%d cached), %.0f tokens/s.", *counts)

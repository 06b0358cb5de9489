"""Runs a text that is longer than its model's limit as several requests, and merges their vectors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pipelines.engine.events import End, Error, Event, Vector
from pipelines.engine.request import AnyRequest, PoolingRequest


@dataclass
class _LongText:
    request: PoolingRequest
    parts: list[PoolingRequest]
    vectors: dict[AnyRequest, np.ndarray] = field(default_factory=dict)
    has_failed: bool = False


class LongTexts:
    """Any other request is its own only part."""

    def __init__(self) -> None:
        self._texts: dict[AnyRequest, _LongText] = {}
        self._text_of: dict[AnyRequest, _LongText] = {}  # By each of its parts

    def split(self, request: AnyRequest) -> Sequence[AnyRequest]:
        if not isinstance(request, PoolingRequest) or len(request.windows) == 1:
            return [request]
        caller = replace(request.caller, is_cached=False)
        parts = [replace(request, windows=[window], caller=caller) for window in request.windows]
        text = self._texts[request] = _LongText(request, parts)
        self._text_of |= dict.fromkeys(parts, text)
        return parts

    def forget(self, request: AnyRequest) -> Sequence[AnyRequest]:
        """Returns its parts."""
        if (text := self._texts.pop(request, None)) is None:
            return [request]
        for part in text.parts:
            del self._text_of[part]
        return text.parts

    def merge(self, events: list[Event]) -> Iterator[Event]:
        """From the parts' events to their requests'."""
        for event in events:
            if (text := self._text_of.get(event.request)) is None:
                yield event
            elif isinstance(event, Error) and not text.has_failed:
                text.has_failed = True
                yield Error(text.request, event.error)
            elif isinstance(event, Vector):
                text.vectors[event.request] = event.values
                if len(text.vectors) == len(text.parts):
                    vectors = np.stack([text.vectors[part] for part in text.parts])
                    yield Vector(text.request, text.request.merge(vectors))
                    yield End(text.request)

"""Runs a text that is longer than its model's limit as several requests, and merges their vectors."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from pipelines.engine.events import End, Error, Event, Vector
from pipelines.engine.request import AnyRequest, PoolingRequest


class AnyEngine(Protocol):
    def add(self, request: Any, owner: Hashable) -> None: ...

    def cancel(self, request: Any) -> None: ...

    def step(self) -> list[Event]: ...


@dataclass
class _LongText:
    request: PoolingRequest
    parts: list[PoolingRequest]
    vectors: dict[AnyRequest, np.ndarray] = field(default_factory=dict)


class WindowedEngine:
    """Every other request passes through to the engine."""

    def __init__(self, engine: AnyEngine) -> None:
        self._engine = engine
        self._texts: dict[AnyRequest, _LongText] = {}
        self._text_of: dict[AnyRequest, _LongText] = {}  # By each of its parts

    def add(self, request: AnyRequest, owner: Hashable) -> None:
        if not isinstance(request, PoolingRequest) or len(request.windows) == 1:
            self._engine.add(request, owner)
            return
        caller = replace(request.caller, is_cached=False)
        parts = [replace(request, windows=[window], caller=caller) for window in request.windows]
        text = self._texts[request] = _LongText(request, parts)
        for part in parts:
            self._text_of[part] = text
            self._engine.add(part, owner)

    def cancel(self, request: AnyRequest) -> None:
        text = self._texts.pop(request, None)
        for part in text.parts if text else [request]:
            self._text_of.pop(part, None)
            self._engine.cancel(part)

    def step(self) -> list[Event]:
        events = self._engine.step()
        return [merged for event in events for merged in self._merged(event)] if self._texts else events

    def _merged(self, event: Event) -> Iterator[Event]:
        if (text := self._text_of.get(event.request)) is None:
            yield event
        elif isinstance(event, Error):
            self.cancel(text.request)
            yield Error(text.request, event.error)
        elif isinstance(event, Vector):
            text.vectors[event.request] = event.values
            if len(text.vectors) == len(text.parts):
                self.cancel(text.request)
                yield Vector(text.request, text.request.merge(np.stack([text.vectors[part] for part in text.parts])))
                yield End(text.request)

"""Which model steps next, when several have work."""

import weakref
from collections.abc import Sequence
from typing import Generic, TypeVar

Model = TypeVar("Model")


class Turns(Generic[Model]):
    """Shares time, not steps: a small model takes many short steps after a large one's long one."""

    def __init__(self) -> None:
        self._used: weakref.WeakKeyDictionary[Model, float] = weakref.WeakKeyDictionary()
        self._floor = 0.0

    def next(self, busy: Sequence[Model]) -> Model:
        """The one that has had the least time. One that was idle has saved none up."""
        for model in busy:
            self._used[model] = max(self._used.get(model, 0.0), self._floor)
        chosen = min(busy, key=self._used.__getitem__)
        self._floor = self._used[chosen]
        return chosen

    def charge(self, model: Model, seconds: float) -> None:
        self._used[model] += seconds

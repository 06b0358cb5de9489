"""What guesses cost and how often they hold. Both start from what is usual, and learn from this machine and model."""

import bisect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

_MARGINS = (0.25, 0.5, 1, 2, 4)
"""The bounds between classes of guesses, by how far the draft's logits are from giving another token."""
SURE_MARGIN = 1
"""From here on, a guess is so likely to hold that the next is worth making."""
_USUAL_CHANCES = (0.5, 0.6, 0.78, 0.88, 0.95, 0.98)
_FIRST_WEIGHT, _MOST_WEIGHT = 4, 100
"""How many guesses a chance counts for, at first and at most."""


class _Curve:
    """A cost for each number of rows. Where none has been measured, it follows the usual from the nearest that has."""

    def __init__(self, usual: Callable[[int], float]) -> None:
        self._usual = usual
        self._factors: dict[int, float] = {}
        self._measured = Counter[int]()

    def __call__(self, rows: int) -> float:
        return self._usual(rows) * self._factor(rows)

    def note(self, rows: int, cost: float) -> float:
        """The first measurements count the most. Returns the factor of the surprise that is left."""
        surprise = _bounded(cost / self(rows))
        self._measured[rows] += 1
        weight = max(1 / (self._measured[rows] + 0.5), 0.1)
        self._factors[rows] = self._factor(rows) * surprise**weight
        return surprise ** (1 - weight)

    def _factor(self, rows: int) -> float:
        if rows not in self._factors:
            rows = min(self._factors, key=lambda known: abs(known - rows), default=rows)
        return self._factors.get(rows, 1.0)


class PassCosts:
    """The time of a pass by its rows, in a unit that follows the machine's speed: about one of the model's passes."""

    def __init__(self, draft_share: float) -> None:
        self._seconds: float | None = None
        # A few rows are bound by reading the weights, and more by arithmetic.
        self.model = _Curve(lambda rows: max(1 + 0.04 * (rows - 1), rows / 4.5))
        self.draft = _Curve(lambda rows: 1.2 * draft_share * max(1 + 0.15 * (rows - 1), rows / 3))

    def note_model(self, rows: int, seconds: float) -> None:
        self._seconds = self._seconds or seconds / self.model(rows)
        self._seconds *= self.model.note(rows, seconds / self._seconds) ** 0.2

    def note_draft(self, rows: int, seconds: float) -> None:
        if self._seconds:
            self.draft.note(rows, seconds / self._seconds)


def _bounded(ratio: float) -> float:
    """One pass that waits for the disk or another process must not decide."""
    return min(max(ratio, 0.5), 2)


@dataclass
class Chance:
    """That a guess of some class holds, if those before it do."""

    value: float
    weight: int = _FIRST_WEIGHT


class Odds:
    def __init__(self) -> None:
        self.mean = 0.85
        """The chance of a guess that is yet to be made."""
        self._classes = {sampled: [Chance(value) for value in _USUAL_CHANCES] for sampled in (False, True)}

    @property
    def when_sure(self) -> float:
        """About the chance of a greedy guess with at least the `SURE_MARGIN`."""
        return self._classes[False][_MARGINS.index(SURE_MARGIN) + 2].value

    def rate(self, margin: float, *, sampled: bool) -> Chance:
        """Takes note of a new guess."""
        chance = self._classes[sampled][bisect.bisect(_MARGINS, margin)]
        self.mean += 0.05 * (chance.value - self.mean)
        return chance

    def note(self, chance: Chance, *, held: bool) -> None:
        chance.weight = min(chance.weight + 1, _MOST_WEIGHT)
        change = (held - chance.value) / chance.weight
        chance.value += change
        self.mean = min(max(self.mean + change / 2, 0), 1)  # A poor draft is found out sooner than by `rate` alone.

    def rest(self) -> None:
        """Hope returns while nothing is guessed, so that a draft is tried again now and then."""
        self.mean += 0.003 * (1 - self.mean)

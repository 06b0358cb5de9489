"""Turns figures into a table and a chart."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.errors import shown
from benchmarks.race import Outcome
from benchmarks.rows import Row

OURS = "max-pipelines"
HEADER = "| Work | Ours | Error | Beside | Theirs | Error | Ratio | Target | |\n|---|--:|--:|---|--:|--:|--:|--:|---|"


def _half_range(figures: Sequence[float]) -> float:
    return (max(figures) - min(figures)) / 2 / median(figures)


def spread(figures: Sequence[float]) -> str:
    """The median, and half the range as a share of it."""
    middle = median(figures)
    shown = f"{middle:.0f}" if middle >= 100 else f"{middle:.3g}"
    return f"{shown} ±{_half_range(figures):.0%}" if len(figures) > 1 else shown


def _cells(outcome: Outcome) -> tuple[str, str]:
    return spread(outcome.figures), "" if outcome.error is None else shown(outcome.error)


@dataclass(frozen=True)
class Result:
    row: Row
    target: float
    peer: str
    ours: Outcome
    theirs: Outcome

    @property
    def ratio(self) -> float:
        return median(self.ours.figures) / median(self.theirs.figures)

    @property
    def met(self) -> bool:
        return self.ratio <= self.target if self.row.unit == "s" else self.ratio >= self.target

    @property
    def is_tie(self) -> bool:
        """Whether the difference is within either side's spread."""
        return abs(self.ratio - 1) <= max(_half_range(self.ours.figures), _half_range(self.theirs.figures))

    def __str__(self) -> str:
        work, target = f"{self.row.work} ({self.row.unit})", f"{'≤' if self.row.unit == 's' else '≥'} {self.target}"
        ratio = f"{self.ratio:.2f}{' (a tie)' if self.is_tie else ''}"
        cells = work, *_cells(self.ours), self.peer, *_cells(self.theirs), ratio, target
        return f"| {' | '.join(cells)} | {'met' if self.met else '**missed**'} |"


def results(row: Row, outcomes: Mapping[str, Outcome]) -> Iterator[Result]:
    for goal in row.goals:
        peer = max(goal.peers, key=lambda name: median(outcomes[name].figures))
        yield Result(row, goal.target, peer, outcomes[OURS], outcomes[peer])


def draw_chart(found: Sequence[Result], path: Path) -> None:
    """The rows that are rates."""
    from matplotlib.figure import Figure

    rates = [each for each in reversed(found) if each.row.unit != "s"]
    figure = Figure(figsize=(9, 1.2 + 0.3 * len(rates)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{each.row.work} / {each.peer}" for each in rates]
    bars = axes.barh(labels, [each.ratio for each in rates], color=["#4c8dc9" if r.met else "#e39b3b" for r in rates])
    axes.bar_label(bars, fmt="%.2f", label_type="center")
    axes.scatter([each.target for each in rates], labels, marker="|", s=220, color="black", zorder=3)
    axes.axvline(1, color="grey", linewidth=0.6)
    figure.supxlabel("Our speed over theirs. Black marks are targets; orange bars miss them.", fontsize="medium")
    axes.margins(y=0.01)
    figure.savefig(path, dpi=100)

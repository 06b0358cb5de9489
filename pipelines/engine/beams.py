"""Beam search, choosing as transformers does."""

import heapq
from collections.abc import Sequence

import numpy as np

from pipelines.engine.sampling import ALL_BANNED, Sampling, adjust, only_bans
from pipelines.errors import PipelinesError
from pipelines.models.context import TextContext
from pipelines.models.logprobs import HeadOutputs


class BeamSearch:
    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._totals = [0.0]  # Each running beam's summed log-probability
        self._finished: list[tuple[float, list[int]]] = []  # Best first
        # Enough candidates that `num_beams` go on even if every beam could end here.
        self._width = sampling.num_beams * max(2, 1 + len(sampling.eos_ids))

    @property
    def best(self) -> list[int]:
        if not self._finished:
            raise PipelinesError(ALL_BANNED)
        return self._finished[0][1]

    def advance(self, head: HeadOutputs, first_row: int, beams: Sequence[TextContext]) -> list[tuple[int, int]]:
        """The beams that go on, each as the index of its parent and its new token. None do once `best` is final."""
        s = self._sampling
        length = beams[0].generated + 1
        candidates = [
            (total, parent, token)
            for parent, beam in enumerate(beams)
            for total, token in self._continuations(head, first_row + parent, beam, self._totals[parent])
        ]
        running = []
        for rank, (total, parent, token) in enumerate(heapq.nlargest(self._width, candidates, key=lambda c: c[0])):
            if not s.ends(token) and length < s.max_new_tokens:
                running.append((total, parent, token))
            elif rank < s.num_beams:
                self._finished.append((total / length**s.length_penalty, [*beams[parent].tokens, token]))
        self._finished = heapq.nlargest(s.num_beams, self._finished, key=lambda entry: entry[0])
        del running[s.num_beams :]
        if not running or self._is_settled(running[0][0], length):
            return []
        self._totals = [total for total, _, _ in running]
        return [(parent, token) for _, parent, token in running]

    def _continuations(self, head: HeadOutputs, row: int, beam: TextContext, total: float) -> list[tuple[float, int]]:
        banned = only_bans(self._sampling, beam)
        if banned is not None and not self._sampling.renormalizes:
            totals = head.top_logits[row] - head.normalizers[row] + total
            best = [
                pair for pair in zip(totals.tolist(), head.top_ids[row].tolist(), strict=True) if pair[1] not in banned
            ]
            if len(best) >= self._width:
                return best[: self._width]
        scores = head.logits[row] - head.normalizers[row]
        adjust(scores, self._sampling, beam)
        if self._sampling.renormalizes and (best_score := scores.max()) > -np.inf:
            scores -= best_score + np.log(np.exp(scores - best_score).sum())
        width = min(self._width, len(scores))
        ids = np.flatnonzero((scores >= np.partition(scores, -width)[-width]) & (scores > -np.inf))
        return list(zip((scores[ids] + total).tolist(), ids.tolist(), strict=True))

    def _is_settled(self, best_running: float, length: int) -> bool:
        s = self._sampling
        if len(self._finished) < s.num_beams:
            return False
        hoped_length = s.max_new_tokens if s.early_stopping == "never" and s.length_penalty > 0 else length
        return s.early_stopping is True or best_running / hoped_length**s.length_penalty <= self._finished[-1][0]

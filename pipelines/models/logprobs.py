"""The output head's results, and log-probabilities made from them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvcache.manager import SCORE
from kvcache.params import TOP_SCORES


class TokenScore(NamedTuple):
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


@dataclass(frozen=True)
class HeadOutputs:
    logits: np.ndarray
    """[rows, vocabulary]"""
    normalizers: np.ndarray
    """[rows]: what is taken from a logit to give a log-probability."""
    top_ids: np.ndarray
    """[rows, TOP_SCORES], best first."""
    top_logits: np.ndarray

    @classmethod
    def from_logits(cls, logits: np.ndarray) -> "HeadOutputs":
        """For graphs that do not score them."""
        ids = np.sort(np.argpartition(-logits, TOP_SCORES - 1, axis=1)[:, :TOP_SCORES], axis=1)
        order = np.argsort(-np.take_along_axis(logits, ids, axis=1), axis=1, kind="stable")
        ids = np.take_along_axis(ids, order, axis=1)
        best = np.take_along_axis(logits, ids, axis=1)
        return cls(logits, best[:, 0] + np.log(np.exp(logits - best[:, :1]).sum(axis=1)), ids, best)

    def scores(self, rows: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Records for the cache. A token and its entry among the best go through the same subtraction."""
        records = np.empty(len(rows), SCORE)
        normalizers = self.normalizers[rows]
        records["token"], records["top_ids"] = tokens, self.top_ids[rows]
        records["logprob"] = self.logits[rows, tokens] - normalizers
        records["top_logprobs"] = self.top_logits[rows] - normalizers[:, None]
        return records


def token_scores(records: np.ndarray, top_n: int) -> list[TokenScore]:
    columns = records["logprob"], records["top_ids"][:, :top_n], records["top_logprobs"][:, :top_n]
    return list(map(TokenScore, *(column.tolist() for column in columns)))

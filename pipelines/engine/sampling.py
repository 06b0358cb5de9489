"""Chooses one sequence's next token."""

import copy
import functools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from pipelines.errors import PipelinesError
from pipelines.models.compiled import Greedy
from pipelines.models.context import TextContext
from pipelines.models.logprobs import HeadOutputs

if TYPE_CHECKING:
    from pipelines.grammar.matcher import Grammar

ALL_BANNED = "the options ban every token that could come next"
_BLOCK = 256


class LogitBias(NamedTuple):
    ids: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """A request's settled choices. A field with the name of a generation option gets that option's value."""

    max_new_tokens: int
    min_new_tokens: int = 0
    eos_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    stops: tuple[str, ...] = ()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: str | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: LogitBias | None = None
    no_repeat_ngram_size: int = 0
    suppress_tokens: frozenset[int] = frozenset()
    begin_suppress_tokens: frozenset[int] = frozenset()
    """Banned as the first token that the model chooses."""
    bad_words: tuple[list[int], ...] = ()
    """Runs of tokens. The last of each is banned after the others."""
    forced_bos: int | None = None
    forced_eos: int | None = None
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalizes: bool = False
    """A beam's scores are made probabilities again after the bans and penalties."""
    grammar: "Grammar | None" = None

    def ends(self, token: int) -> bool:
        return token in self.eos_ids and not self.ignore_eos

    @property
    def is_penalized(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty or self.logit_bias)

    @property
    def is_plain_greedy(self) -> bool:
        """Whether each token but the first and the last is the best one, unless that is watched."""
        return not (self.temperature or self.is_penalized or self.no_repeat_ngram_size or self.grammar)

    @functools.cached_property
    def watched_ids(self) -> frozenset[int]:
        """Those that may end the text, or be banned."""
        ends = () if self.ignore_eos and not self.min_new_tokens else self.eos_ids
        return self.suppress_tokens.union(ends, self.begin_suppress_tokens, (word[-1] for word in self.bad_words))


def greedy_passes(samplings: Sequence[Sampling], most: int, least_margin: float = 0.0) -> Greedy:
    """How far a graph can choose these sequences' tokens by itself."""
    if most == 1 or not all(sampling.is_plain_greedy for sampling in samplings):
        return Greedy()
    return Greedy(most, frozenset[int]().union(*(sampling.watched_ids for sampling in samplings)), least_margin)


def only_bans(sampling: Sampling, context: TextContext) -> list[int] | None:
    """The tokens that `adjust` would ban, if that is all it would do. The head's best tokens then keep their order."""
    if sampling.is_penalized or _forced(sampling, context.generated) is not None:
        return None
    return _banned(sampling, context)


def _banned(sampling: Sampling, context: TextContext) -> list[int]:
    tokens, banned = context.tokens, list(sampling.suppress_tokens)
    if context.generated < sampling.min_new_tokens:
        banned += sampling.eos_ids
    if context.generated == (sampling.forced_bos is not None):
        banned += sampling.begin_suppress_tokens
    if sampling.no_repeat_ngram_size:
        banned += _repeating(tokens, sampling.no_repeat_ngram_size)
    return banned + [word[-1] for word in sampling.bad_words if tokens[len(tokens) - len(word) + 1 :] == word[:-1]]


def _forced(sampling: Sampling, generated: int) -> int | None:
    if sampling.forced_eos is not None and generated == sampling.max_new_tokens - 1:
        return sampling.forced_eos
    return sampling.forced_bos if generated == 0 else None


def adjust(scores: np.ndarray, sampling: Sampling, context: TextContext) -> None:
    """Applies biases, penalties and bans in place, in the order that transformers does."""
    s = sampling
    if s.logit_bias:
        scores[s.logit_bias.ids] += s.logit_bias.values
    if s.repetition_penalty != 1:
        seen = np.unique(context.tokens)
        scores[seen] *= np.where(scores[seen] < 0, s.repetition_penalty, 1 / s.repetition_penalty)
    if (s.presence_penalty or s.frequency_penalty) and context.generated:
        seen, counts = np.unique(context.tokens[context.prompt_length :], return_counts=True)
        scores[seen] -= s.presence_penalty + s.frequency_penalty * counts
    scores[_banned(s, context)] = -np.inf
    if (forced := _forced(s, context.generated)) is not None:
        scores[:] = -np.inf
        scores[forced] = 0


def _repeating(tokens: list[int], size: int) -> list[int]:
    """The tokens that would complete an n-gram which the text has already."""
    if size == 1:
        return tokens
    ending, last = tokens[1 - size :], tokens[-1]
    places = (i for i in range(size - 1, len(tokens)) if tokens[i - 1] == last)
    return [tokens[i] for i in places if tokens[i + 1 - size : i] == ending]


def weigh(logits: np.ndarray, sampling: Sampling) -> tuple[np.ndarray | None, np.ndarray]:
    """The ids that pass top-k, top-p and min-p (None for all), and their unnormalized probabilities."""
    ids = None
    if 0 < sampling.top_k < len(logits):
        ids = np.flatnonzero(logits >= np.partition(logits, -sampling.top_k)[-sampling.top_k])
        logits = logits[ids]
    weights = logits - logits.max()
    if sampling.temperature != 1:
        weights *= np.float32(1 / max(sampling.temperature, 1e-12))
    np.exp(weights, out=weights)
    floor = sampling.min_p
    if sampling.top_p < 1:
        total = float(weights.sum())
        # All weights under this bound cannot add up to the share that is cut, so they need no sorting.
        ids, weights = _at_least(min((1 - sampling.top_p) * total / len(weights), 1), ids, weights)
        floor = max(floor, _nucleus_floor(weights, sampling.top_p * total))
    return _at_least(floor, ids, weights) if floor else (ids, weights)


def _at_least(floor: float, ids: np.ndarray | None, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    kept = np.flatnonzero(weights >= floor)
    return kept if ids is None else ids[kept], weights[kept]


def _nucleus_floor(weights: np.ndarray, mass: float) -> float:
    """The least weight among the best that together reach this mass."""
    best = np.sort(weights)[::-1]
    count = np.searchsorted(np.cumsum(best, dtype=np.float64), mass)
    return float(best[min(int(count), len(best) - 1)])


def draw(weights: np.ndarray, chance: float) -> int:
    """The index in whose share `chance`, from [0, 1), falls. A long row is searched by blocks first."""
    start = 0
    if len(weights) > 4 * _BLOCK:
        block, chance = _locate(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), chance)
        start = block * _BLOCK
        weights = weights[start : start + _BLOCK]
    return start + _locate(weights, chance)[0]


def _locate(weights: np.ndarray, chance: float) -> tuple[int, float]:
    """Also gives how far into that share it falls."""
    ends = np.cumsum(weights, dtype=np.float64)
    point = min(chance, 1 - 1e-12) * ends[-1]
    index = int(np.searchsorted(ends, point, side="right"))
    return index, max(1 - float((ends[index] - point) / weights[index]), 0)


class Sampler:
    """Has a random generator of its own, and draws from it once for each token."""

    def __init__(self, sampling: Sampling, generator: random.Random | None = None) -> None:
        self._sampling = sampling
        self._random = generator or random.Random(sampling.seed)

    @functools.cached_property
    def grammar(self) -> "Grammar | None":
        """Copied at the first token, so that sequences which wait take no memory for it."""
        return self._sampling.grammar.copy() if self._sampling.grammar else None

    def draft_sampler(self) -> "DraftSampler":
        sampler = DraftSampler(self._sampling, copy.copy(self._random) if self._sampling.temperature else self._random)
        sampler.grammar = self.grammar.for_guesses() if self.grammar else None
        return sampler

    def choose(self, head: HeadOutputs, row: int, context: TextContext, banned: Sequence[int] = ()) -> int:
        """`banned` holds for this token alone."""
        sampling = self._sampling
        if banned:
            sampling = replace(sampling, suppress_tokens=sampling.suppress_tokens.union(banned))
        token = self._pick(sampling, head, row, context)
        while self.grammar and not self.grammar.advance(token):
            token = self._pick(sampling, head, row, context)
        return token

    def accept(self, token: int) -> int:
        """In place of `choose`, for a token that is forced."""
        if self.grammar:
            self.grammar.advance(token)
        return token

    def _pick(self, sampling: Sampling, head: HeadOutputs, row: int, context: TextContext) -> int:
        logits = head.logits[row]
        banned = only_bans(sampling, context)
        if banned is not None and not sampling.temperature:
            best = int(head.top_ids[row, 0])
            if best not in banned and (self.grammar is None or self.grammar.expects(best)):
                return best
        allowed = self.grammar.allowed() if self.grammar else None
        if banned != [] or allowed is not None:
            logits = logits.copy()
            adjust(logits, sampling, context)
            if allowed is not None:
                np.copyto(logits, -np.inf, where=allowed == 0)
            if logits.max() == -np.inf:
                raise PipelinesError(ALL_BANNED)
        if not sampling.temperature:
            return self._best(logits)
        ids, weights = weigh(logits, sampling)
        index = self._draw(weights)
        return index if ids is None else int(ids[index])

    def _best(self, logits: np.ndarray) -> int:
        return int(logits.argmax())

    def _draw(self, weights: np.ndarray) -> int:
        return draw(weights, self._random.random())


class DraftSampler(Sampler):
    """Chooses from a draft's logits with the random numbers that a sampler will draw next, so the two mostly agree."""

    _margin: float

    def guess(self, head: HeadOutputs, row: int, context: TextContext) -> tuple[int, float]:
        """Also gives about how far the logits would have to move for another token to be chosen."""
        best, second = head.top_logits[row, :2].tolist()
        self._margin = best - second
        return self.choose(head, row, context), self._margin * (self._sampling.temperature or 1)

    def _best(self, logits: np.ndarray) -> int:
        token = super()._best(logits)
        self._margin = float(
            logits[token] - max(logits[:token].max(initial=-np.inf), logits[token + 1 :].max(initial=-np.inf))
        )
        return token

    def _draw(self, weights: np.ndarray) -> int:
        chance = self._random.random()
        index = draw(weights, chance)
        before, own, after = float(weights[:index].sum()), float(weights[index]), float(weights[index + 1 :].sum())
        point = _log_odds(chance, 1 - chance)
        self._margin = min(point - _log_odds(before, own + after), _log_odds(before + own, after) - point)
        return index


def _log_odds(share: float, rest: float) -> float:
    return math.log((share + 1e-30) / (rest + 1e-30))

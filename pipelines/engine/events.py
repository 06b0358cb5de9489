"""What an engine answers. Each request's last event is an `End` or an `Error`."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from pipelines.engine.request import AnyRequest

FinishReason = Literal["stop", "length"]


class Candidate(NamedTuple):
    id: int
    piece: bytes
    logprob: float


class ScoredToken(NamedTuple):
    id: int
    piece: bytes
    """Its part of the returned text: nothing for a special token, and nothing of a stop string."""
    offset: int
    logprob: float | None
    top: list[Candidate]


@dataclass(slots=True)
class Event:
    request: AnyRequest


@dataclass(slots=True)
class Text(Event):
    """Text lags behind its tokens while a character or a possible stop string is unfinished."""

    text: str
    token_ids: list[int]


@dataclass(slots=True)
class Scores(Event):
    """Of the tokens whose text has been given."""

    tokens: list[ScoredToken]


@dataclass(slots=True)
class Vector(Event):
    values: np.ndarray


@dataclass(slots=True)
class End(Event):
    reason: FinishReason = "stop"
    generated_tokens: int = 0
    cached_tokens: int = 0


@dataclass(slots=True)
class Error(Event):
    error: Exception


def is_last(event: Event) -> bool:
    return isinstance(event, End | Error)

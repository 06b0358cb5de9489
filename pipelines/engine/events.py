"""What an engine answers. Each request's last event is an `End` or an `Error`."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from pipelines.engine.request import AnyRequest

FinishReason = Literal["stop", "length", "tool_calls"]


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
class Progress(Event):
    """Of the prompt. One comes before any text, and one more with each further step that the prompt takes."""

    cached_tokens: int
    read_tokens: int
    """Cached or computed."""


@dataclass(slots=True)
class Text(Event):
    """Of the answer. It lags behind its tokens while a character, a stop string or markup may be unfinished."""

    text: str
    token_ids: list[int]
    """Of the reasoning and the calls too."""


@dataclass(slots=True)
class Reasoning(Event):
    text: str


@dataclass(slots=True)
class CallPart(Event):
    """More of a tool call. Its parts' arguments join to a JSON object, unless the reply is cut before one `ends` it."""

    index: int
    id: str
    name: str
    arguments: str = ""
    begins: bool = False
    ends: bool = False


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
    reasoning_tokens: int = 0
    stop_string: str | None = None


@dataclass(slots=True)
class Error(Event):
    error: Exception


def is_last(event: Event) -> bool:
    return isinstance(event, End | Error)

"""What the engine is asked for, with every choice made and checked, and what it answers."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from pipelines.engine.grammar import Grammar

FinishReason = Literal["stop", "length"]


class LogitBias(NamedTuple):
    ids: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Sampling:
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
    forced_bos: int | None = None
    forced_eos: int | None = None
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    grammar: "Grammar | None" = None

    def ends(self, token: int) -> bool:
        return token in self.eos_ids and not self.ignore_eos


@dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    tokens: list[int]
    """The prompt; for an encoder-decoder, what its decoder starts with."""
    source: list[int] = field(default_factory=list)
    sampling: Sampling
    logprobs: int | None = None
    echo: list[bytes] | None = None
    """With echo, what each prompt token adds to the text."""
    starts_text: bool = False
    """The reply is a text of its own, as in a chat, and does not continue the prompt."""

    @property
    def prompt_tokens(self) -> int:
        return len(self.source or self.tokens)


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


@dataclass
class Update:
    """What is new for a request. The last one has a finish reason or an error."""

    request: Request
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    scored: list[ScoredToken] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    cached_tokens: int = 0

    @property
    def final(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def absorb(self, later: "Update") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        self.scored += later.scored
        self.cached_tokens, self.error, self.finish_reason = later.cached_tokens, later.error, later.finish_reason

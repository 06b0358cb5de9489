"""What clients make of replies, and the library returns. `generate --json` prints a completion's fields."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pipelines.engine.events import FinishReason, ScoredToken

DeltaKind = Literal["reasoning", "text", "tool_call", "arguments"]


@dataclass(frozen=True)
class Logprobs:
    """Four parallel lists. Values are the log-softmax of the logits, before temperature, penalties and filters."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Timing:
    """Seconds from when the request was made."""

    first_token_s: float
    total_s: float


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Delta:
    """A piece of a streamed reply. A `tool_call` has the tool's name as its text, and `arguments` in JSON follow it."""

    kind: DeltaKind
    text: str


@dataclass(frozen=True)
class Completion:
    index: int
    text: str
    """The answer, without the reasoning and the calls."""
    token_ids: list[int]
    """Every generated token, a final end-of-sequence token included."""
    finish_reason: FinishReason
    logprobs: Logprobs | None
    usage: Usage
    timing: Timing
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    """Only those that were finished."""

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a turn to add to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning_content:
            message["reasoning_content"] = self.reasoning_content
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return message


@dataclass(frozen=True)
class Score:
    tokens: int
    """How many were scored."""
    logprob: float
    perplexity: float | None
    """None if no token was scored."""
    logprobs: Logprobs


@dataclass(frozen=True)
class Ranked:
    index: int
    relevance_score: float
    truncated: bool = False


@dataclass(frozen=True)
class Classification:
    label: str
    """The one with the highest score."""
    scores: dict[str, float]
    """Each label's probability, in the model's order."""
    truncated: bool = False


def token_label(piece: bytes) -> str:
    """A token's text; for part of a character, its bytes as the OpenAI API spells them."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def as_logprobs(scored: Sequence[ScoredToken]) -> Logprobs:
    labels = [token_label(entry.piece) for entry in scored]
    tops = [_alternatives(entry, label) for entry, label in zip(scored, labels, strict=True)]
    return Logprobs(labels, [entry.logprob for entry in scored], tops, [entry.offset for entry in scored])


def _alternatives(entry: ScoredToken, label: str) -> dict[str, float] | None:
    """The actual token has its own label; another that would print like an earlier one is named by its id."""
    if entry.logprob is None:
        return None
    top: dict[str, float] = {}
    for candidate in entry.top:
        key = label if candidate.id == entry.id else token_label(candidate.piece)
        clashes = candidate.id != entry.id and (key == label or key in top)
        top[f"token_id:{candidate.id}" if clashes else key] = candidate.logprob
    top[label] = entry.logprob
    return top


def as_score(values: Sequence[float], scored: Sequence[ScoredToken]) -> Score:
    total = math.fsum(values)
    perplexity = math.exp(min(-total / len(values), 700)) if values else None
    return Score(len(values), total, perplexity, as_logprobs(scored))


def classification(labels: Sequence[str], values: Sequence[float], truncated: bool = False) -> Classification:
    scores = dict(zip(labels, values, strict=True))
    return Classification(max(scores, key=scores.__getitem__), scores, truncated)


def ranking(scores: Sequence[float], truncated: Sequence[bool], top_n: int | None) -> list[Ranked]:
    return sorted(map(Ranked, range(len(scores)), scores, truncated), key=lambda each: -each.relevance_score)[:top_n]


def cut_mark(truncated: bool) -> dict[str, bool]:
    """For a result as JSON."""
    return {"truncated": True} if truncated else {}

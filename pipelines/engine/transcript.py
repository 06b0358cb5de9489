"""A request's output: its text, where it ends, and its log-probabilities in step with the text."""

import math
import uuid
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dataprocessing.detokenizer import Detokenizer
from dataprocessing.replies.cursor import Part
from dataprocessing.tokenizer import Tokenizer
from pipelines.engine.events import CallPart, Candidate, End, Event, FinishReason, Reasoning, ScoredToken, Scores, Text
from pipelines.engine.request import Request
from pipelines.errors import InvalidReplyError, PipelinesError
from pipelines.models.logprobs import TokenScore

if TYPE_CHECKING:
    from pipelines.grammar.validation import ReplyCheck


def check_finite(value: float) -> None:
    if not math.isfinite(value):
        raise PipelinesError("the model's output is not finite; its weights may be damaged")


class Transcript:
    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._text = Detokenizer(request.sampling.stops)
        self._parser = request.new_parser() if request.new_parser else None
        self._events: list[Event] = []
        self._new_ids: list[int] = []
        self._call: CallPart | None = None  # The latest part
        self._written: list[str] = []  # For the final check: the answer so far, or the latest call's arguments
        self._reasoning_tokens = 0
        self._scores: deque[TokenScore] = deque()
        self._held: deque[tuple[ScoredToken, int]] = deque()  # With the end of its text, until that is released
        self._next = 0 if request.echo is not None else len(request.tokens)
        # A reply that starts a text loses SentencePiece's first space; one that continues a prompt keeps it.
        self._at_start = request.starts_text or all(map(tokenizer.is_special, request.tokens))
        self.finish_reason: FinishReason | None = None

    @property
    def length(self) -> int:
        """The prompt's tokens, and those of the reply that count."""
        return self._next

    def extend(self, tokens: Sequence[int], scores: Sequence[TokenScore]) -> None:
        """Takes the whole sequence so far and the scores that are new. Tokens past the end are dropped."""
        request, sampling = self._request, self._request.sampling
        self._scores.extend(scores)
        while self._next < len(tokens) and not self.finish_reason:
            scored = request.logprobs is not None and self._next > 0
            if scored and not self._scores:
                break
            token, generated = tokens[self._next], self._next >= len(request.tokens)
            hidden = generated and self._tokenizer.is_special(token) and token not in request.visible_ids
            if generated:
                silent = hidden or sampling.ends(token)
                piece = b"" if silent else self._tokenizer.piece(token, self._at_start)
                self._at_start &= silent
                self._new_ids.append(token)
            else:
                assert request.echo is not None
                piece = request.echo[self._next]
            if self._next == len(request.tokens):
                self._written.clear()  # An echo is no part of the answer.
            if hidden:
                self._write(self._text.push_special(self._tokenizer.piece(token).decode()))
            else:
                is_calling = self._parser is not None and self._parser.is_calling
                self._write(self._text.push(piece, may_stop=generated and not is_calling))
            if self._parser and self._parser.is_reasoning:
                self._reasoning_tokens += 1
            if request.logprobs is not None:
                self._hold(token, piece, self._scores.popleft() if scored else None)
            self._next += 1
            if self._text.stopped or (generated and sampling.ends(token)):
                self._finish("stop")
        if not self.finish_reason and self._next == len(request.tokens) + sampling.max_new_tokens:
            self._finish("length")

    def take(self, cached_tokens: int) -> list[Event]:
        """What has become final since the last call."""
        events, self._events = self._events, []
        if self._new_ids:
            if not events or not isinstance(last := events[-1], Text):
                events.append(last := Text(self._request, "", []))
            last.token_ids, self._new_ids = self._new_ids, []
        if scored := self._released_scores():
            events.append(Scores(self._request, scored))
        if self.finish_reason:
            generated = self._next - len(self._request.tokens)
            counts = generated, cached_tokens, self._reasoning_tokens
            events.append(End(self._request, self.finish_reason, *counts, self._text.stop))
        return events

    def _write(self, text: str) -> None:
        if text:
            parts = self._parser.push(text) if self._parser else [Part("text", text)]
            for part in parts:
                self._add(part)

    def _add(self, part: Part) -> None:
        request, call = self._request, self._call
        last = self._events[-1] if self._events else None
        if request.check:
            self._check(request.check, part)
        if part.kind == "call":
            index = call.index + 1 if call else 0
            self._call = CallPart(request, index, f"call_{uuid.uuid4().hex[:24]}", part.text, begins=True)
            self._events.append(self._call)
        elif part.kind in ("arguments", "call_end"):
            assert call
            if call is not last:
                call = self._call = CallPart(request, call.index, call.id, call.name)
                self._events.append(call)
            call.arguments += part.text
            call.ends = part.kind == "call_end"
        elif isinstance(last, Text | Reasoning) and isinstance(last, Text) == (part.kind == "text"):
            last.text += part.text
        else:
            self._events.append(Text(request, part.text, []) if part.kind == "text" else Reasoning(request, part.text))

    def _check(self, check: "ReplyCheck", part: Part) -> None:
        if part.kind == "call":
            self._written.clear()
        elif part.kind == "call_end":
            assert self._call
            check.call(self._call.name, "".join(self._written))
        elif part.kind != "reasoning":
            self._written.append(part.text)

    def _released_scores(self) -> list[ScoredToken]:
        scored, released = [], self._text.released
        while self._held and (self._held[0][1] <= released or self.finish_reason):
            entry, end = self._held.popleft()
            if self._text.stopped and end > released:
                kept = entry.piece.decode(errors="ignore")[: max(released - entry.offset, 0)]
                entry = entry._replace(piece=kept.encode(), offset=min(entry.offset, released))
            scored.append(entry)
        return scored

    def _hold(self, token: int, piece: bytes, score: TokenScore | None) -> None:
        top = []
        if score:
            check_finite(score.logprob)
            top = list(map(Candidate, score.top_ids, map(self._tokenizer.piece, score.top_ids), score.top_logprobs))
        entry = ScoredToken(token, piece, self._text.piece_start, score.logprob if score else None, top)
        self._held.append((entry, self._text.decoded + self._text.is_mid_character))

    def _finish(self, reason: FinishReason) -> None:
        self._write(self._text.flush())
        if self._parser:
            for part in self._parser.flush(is_cut=reason == "length"):
                self._add(part)
        reason = "stop" if self._text.stopped else reason
        if reason == "stop" and self._call:
            if not self._call.ends:
                raise InvalidReplyError(f"the model ended its reply within a call of {self._call.name}")
            reason = "tool_calls"
        if reason == "stop" and self._request.check:
            self._request.check.answer("".join(self._written))
        self.finish_reason = reason

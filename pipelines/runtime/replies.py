"""For clients that block: submits requests, steps the model, and gathers each request's events into a reply."""

import contextlib
import itertools
import json
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from pipelines.engine.events import (
    CallPart,
    End,
    Error,
    Event,
    FinishReason,
    Reasoning,
    ScoredToken,
    Scores,
    Text,
    Vector,
)
from pipelines.engine.request import AnyRequest, Request
from pipelines.errors import PipelinesError
from pipelines.runtime.hosted import HostedModel, Ticket
from pipelines.runtime.results import Completion, Delta, Timing, ToolCall, Usage, as_logprobs

_BATCHES_AHEAD = 4


@dataclass(eq=False)
class Reply:
    """One request's events so far, joined."""

    request: AnyRequest
    text: str = ""
    reasoning: str = ""
    calls: list[CallPart] = field(default_factory=list)
    """Each call's parts as one."""
    token_ids: list[int] = field(default_factory=list)
    scored: list[ScoredToken] = field(default_factory=list)
    vector: np.ndarray | None = None
    end: End | None = None
    error: Exception | None = None
    began: float = field(default_factory=time.perf_counter)
    first_token: float | None = None
    ended: float | None = None

    @property
    def has_scores(self) -> bool:
        return isinstance(self.request, Request) and self.request.logprobs is not None

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.end.reason if self.end else None

    def absorb(self, event: Event) -> None:
        match event:
            case Text():
                self.text += event.text
                self.token_ids += event.token_ids
                if event.token_ids and self.first_token is None:
                    self.first_token = time.perf_counter()
            case Reasoning():
                self.reasoning += event.text
            case CallPart() if event.begins or not self.calls:
                self.calls.append(event)
            case CallPart():
                earlier = self.calls[-1]
                self.calls[-1] = replace(earlier, arguments=earlier.arguments + event.arguments, ends=event.ends)
            case Scores():
                self.scored += event.tokens
            case Vector():
                self.vector = event.values
            case End():
                self.end, self.ended = event, time.perf_counter()
                if isinstance(self.request, Request) and self.request.choices and self.text not in self.request.choices:
                    self.error = PipelinesError("the reply ended before a choice was whole; allow it more tokens")
            case Error():
                self.error, self.ended = event.error, time.perf_counter()

    def completion(self, index: int) -> Completion:
        if self.error:
            raise self.error
        assert self.end is not None and self.ended is not None
        return Completion(
            index=index,
            text=self.text,
            token_ids=self.token_ids,
            finish_reason=self.end.reason,
            logprobs=as_logprobs(self.scored) if self.has_scores else None,
            usage=Usage(self.request.prompt_tokens, self.end.generated_tokens, self.end.cached_tokens),
            timing=Timing((self.first_token or self.ended) - self.began, self.ended - self.began),
            reasoning_content=self.reasoning or None,
            tool_calls=[ToolCall(call.id, call.name, json.loads(call.arguments)) for call in self.calls if call.ends],
        )


class Update(NamedTuple):
    reply: Reply | Exception
    news: Iterator[Delta]
    """What it has gained since its last update."""
    ended: bool


def progress(hosted: HostedModel, requests: Iterable[AnyRequest | Exception]) -> Generator[Update, None, None]:
    """Keeps a few batches of requests going, and tells of the oldest after each step.

    An exception among the requests is passed on in its place. Closing the generator cancels what is left.
    """
    in_order: deque[AnyRequest | Exception] = deque()
    replies: dict[AnyRequest, Reply] = {}
    unread: dict[AnyRequest, deque[Event]] = {}
    upcoming = iter(requests)

    def absorb(events: list[Event]) -> None:
        for event in events:
            unread[event.request].append(event)
            replies[event.request].absorb(event)

    def oldest_has_ended() -> bool:
        return isinstance(in_order[0], Exception) or replies[in_order[0]].ended is not None

    ticket = Ticket(absorb)
    try:
        while True:
            batch = hosted.model.max_batch_size
            room = min(_BATCHES_AHEAD * batch - len(in_order), batch)
            taken = list(itertools.islice(upcoming, room))
            in_order += taken
            if new := [item for item in taken if not isinstance(item, Exception)]:
                for request in new:
                    replies[request], unread[request] = Reply(request), deque()
                hosted.submit(ticket, new)
            if not in_order:
                return
            if not oldest_has_ended():
                hosted.step(unless=oldest_has_ended)
            oldest = in_order[0]
            if isinstance(oldest, Exception):
                in_order.popleft()
                yield Update(oldest, iter(()), ended=True)
            elif oldest_has_ended():
                in_order.popleft()
                yield Update(replies.pop(oldest), _deltas(unread.pop(oldest)), ended=True)
            else:
                yield Update(replies[oldest], _deltas(unread[oldest]), ended=False)
    finally:
        if replies:
            hosted.cancel(list(replies))


def _deltas(unread: deque[Event]) -> Iterator[Delta]:
    while unread:
        event = unread.popleft()
        if isinstance(event, Text | Reasoning) and event.text:
            yield Delta("text" if isinstance(event, Text) else "reasoning", event.text)
        if isinstance(event, CallPart) and event.begins:
            yield Delta("tool_call", event.name)
        if isinstance(event, CallPart) and event.arguments:
            yield Delta("arguments", event.arguments)


def finished(
    hosted: HostedModel, requests: Iterable[AnyRequest | Exception]
) -> Generator[Reply | Exception, None, None]:
    """Each request's reply once it has ended, in order; for one that failed, its error."""
    for reply, _, ended in progress(hosted, requests):
        if ended:
            yield reply.error if isinstance(reply, Reply) and reply.error else reply


def all_finished(hosted: HostedModel, requests: Iterable[AnyRequest]) -> list[Reply]:
    """Raises the first error, and cancels the rest."""
    replies = []
    with contextlib.closing(finished(hosted, requests)) as results:
        for result in results:
            if isinstance(result, Exception):
                raise result
            replies.append(result)
    return replies

"""For the protocols that have a conversation as typed blocks, and a reply as blocks that open, grow and close."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from pipelines.engine.events import CallPart, End, Event, Progress, Reasoning, Text
from pipelines.engine.request import Request
from pipelines.runtime.streams import StepEvents
from pipelines.serve.exchange import Writer
from pipelines.serve.fields import WITHOUT_EFFECT, ForModel, Strict
from pipelines.serve.http.errors import ApiError
from pipelines.serve.http.responses import Json, sse_event

Kind = Literal["reasoning", "text", "call"]

TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


class Conversation(ForModel):
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    thinking_token_budget: int | None = Field(None, ge=0, description="The reasoning is closed after so many tokens.")
    tools: list[dict[str, Any]] = Field([], description="Any that would run on the server is skipped and reported.")
    metadata: dict[str, Any] | None = WITHOUT_EFFECT
    service_tier: str | None = WITHOUT_EFFECT


class Format(Strict):
    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    name: str | None = WITHOUT_EFFECT
    description: str | None = WITHOUT_EFFECT
    strict: bool | None = Field(None, description="The schema is always followed.")


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    text: str = ""
    """Of a call, its arguments."""
    is_cut: bool = False
    """A call that has not reached its end."""


class BlockWriter(Writer):
    """Writes one reply. Each method from `began` to `ended` gives a stream's events."""

    def __init__(self, request: Request, *, streams: bool) -> None:
        self.streams = streams
        self.request = request
        self.blocks: list[Block] = []
        self.ending: End | None = None
        self.cached_tokens = self.generated_tokens = 0
        self.has_begun = False

    @abstractmethod
    def began(self) -> Iterator[Json]: ...

    @abstractmethod
    def waiting(self) -> Iterator[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def ended(self) -> Iterator[Json]: ...

    def keep_alive(self) -> bytes:
        return self.encode(self.waiting())

    def once_began(self) -> Iterator[Json]:
        if not self.has_begun:
            self.has_begun = True
            yield from self.began()

    async def add(self, step: StepEvents) -> bytes:
        events = [each for _, happened in step for each in self.absorb(happened)]
        return self.encode(events) if self.streams else b""

    def encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(sse_event(each, each["type"]) for each in events)

    def absorb(self, happened: Event) -> Iterator[Json]:
        if isinstance(happened, Text):
            self.generated_tokens += len(happened.token_ids)
        match happened:
            case Progress():
                self.cached_tokens = happened.cached_tokens
                yield from self.once_began()
            case Text() | Reasoning() if happened.text:
                kind: Kind = "text" if isinstance(happened, Text) else "reasoning"
                if not self.blocks or self.blocks[-1].kind != kind:
                    yield from self._open(Block(kind, len(self.blocks)))
                yield from self._grow(happened.text)
            case CallPart():
                if happened.begins:
                    yield from self._open(Block("call", len(self.blocks), happened.id, happened.name))
                self.blocks[-1].is_cut = not happened.ends
                yield from self._grow(happened.arguments)
            case End():
                self.ending = happened
                yield from self._close()
                yield from self.ended()

    def _open(self, block: Block) -> Iterator[Json]:
        yield from self._close()
        self.blocks.append(block)
        yield from self.opened(block)

    def _grow(self, text: str) -> Iterator[Json]:
        if text:
            self.blocks[-1].text += text
            yield from self.grew(self.blocks[-1], text)

    def _close(self) -> Iterator[Json]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])


def unreadable(kind: str) -> ApiError:
    return ApiError(400, f"content of the type {kind!r} cannot be read: only text is supported")


def joined_turns(pieces: Iterable[tuple[str, Json]]) -> list[Json]:
    """Makes one message of neighbours with one role: many templates take one system message, and alternating turns."""
    messages: list[Json] = []
    for role, neighbours in itertools.groupby(pieces, key=lambda piece: piece[0]):
        run = [fields for _, fields in neighbours]
        if role == "tool":
            messages += ({"role": role, **fields} for fields in run)
            continue
        message: Json = {"role": role, "content": ""}
        for name in {name for fields in run for name in fields}:
            values = [fields[name] for fields in run if fields.get(name)]
            message[name] = list(itertools.chain(*values)) if name == "tool_calls" else "\n\n".join(values)
        messages.append(message)
    return messages


def call_message(call_id: str, name: str | None, arguments: object) -> Json:
    return {"tool_calls": [{"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}]}


def schema_of(wanted: Format | None) -> Json | None:
    if wanted is None:
        return None
    if (wanted.type == "json_schema") != (wanted.schema_ is not None):
        raise ApiError(400, "format needs both the type json_schema and a schema, or neither", param="format")
    return {"type": "object"} if wanted.type == "json_object" else wanted.schema_

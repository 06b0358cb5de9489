"""What the protocols share: a reply as a row of blocks that open, grow and close."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import fastapi
from starlette.responses import Response

from pipelines.engine.events import CallPart, End, Event, Reasoning, Text
from pipelines.engine.request import Request
from pipelines.serve.admission import Step
from pipelines.serve.protocol_schemas import ContentBlock, DocumentSource, Format, ItemPart
from pipelines.serve.refusals import as_api_error
from pipelines.serve.responses import ApiError, event, event_stream, json_response
from pipelines.serve.served import Served

Json = dict[str, Any]
Kind = Literal["reasoning", "text", "call"]
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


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


class BlockWriter(ABC):
    """Spells one reply. Each abstract method but `whole` gives a stream's events."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.blocks: list[Block] = []
        self.end: End | None = None

    @abstractmethod
    def began(self) -> Iterator[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def ended(self) -> Iterator[Json]: ...

    @abstractmethod
    def whole(self) -> Json: ...

    def encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(event(each, each["type"]) for each in events)

    def absorb(self, happened: Event) -> Iterator[Json]:
        match happened:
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
                self.end = happened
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


async def answer(served: Served, http: fastapi.Request, writer: BlockWriter, *, streams: bool) -> Response:
    steps = served.submit([writer.request], http)
    if streams:
        return event_stream(_stream(steps, writer, http))
    async for step in steps:
        _absorb(writer, step)
    return json_response(writer.whole())


def _absorb(writer: BlockWriter, step: Step) -> list[Json]:
    return [each for _, happened in step for each in writer.absorb(happened)]


async def _stream(steps: AsyncIterator[Step], writer: BlockWriter, http: fastapi.Request) -> AsyncIterator[bytes]:
    unsent = list(writer.began())
    try:
        async for step in steps:
            if events := _absorb(writer, step):
                yield writer.encode(unsent + events)
                unsent = []
    except Exception as error:  # The status line has gone, so the error travels as an event.
        yield as_api_error(error).event(http.scope)


def joined_text(content: str | Sequence[ItemPart] | Sequence[ContentBlock]) -> str:
    return content if isinstance(content, str) else "\n".join(map(_text_of, content))


def _text_of(part: ItemPart | ContentBlock) -> str:
    kind = part.type
    if kind in _TEXT_PARTS:
        return part.text
    match part:
        case ContentBlock(type="search_result", source=str(address)):
            return "\n".join(filter(None, (part.title, address, joined_text(part.content))))
        case ContentBlock(type="document", source=DocumentSource() as source):
            if source.type in ("text", "content"):
                return "\n".join(filter(None, (part.title, part.context, source.data or joined_text(source.content))))
            kind = f"document ({source.media_type or source.type})"
    raise ApiError(400, f"content of the type {kind!r} cannot be read: only text is supported")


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

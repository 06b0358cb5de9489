"""The completions and chat routes."""

import functools
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import fastapi
import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from pipelines.engine.events import CallPart, Candidate, End, ScoredToken
from pipelines.options import CHAT_ROUTE, COMPLETIONS_ROUTE
from pipelines.runtime.replies import Reply
from pipelines.runtime.results import as_logprobs, token_label
from pipelines.serve import responses, schemas
from pipelines.serve.admission import Step
from pipelines.serve.refusals import as_api_error
from pipelines.serve.responses import ApiError, documented, event, event_stream, json_response
from pipelines.serve.sequences import Body, choices
from pipelines.serve.service import Service
from pipelines.serve.settings import MAX_ITEMS

_QUICK_SCORES = 256


@dataclass(frozen=True)
class _Form:
    """How a route spells its answers."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    whole: Callable[[int, Reply], Any]
    chunk: Callable[[int, Reply], Any]
    openings: Callable[[int], list[Any]] = lambda count: []
    """What a stream of this many choices starts with."""


def add_generation_routes(router: fastapi.APIRouter, service: Service) -> None:
    @router.post(COMPLETIONS_ROUTE, **documented(responses.CompletionResponse, streams=True))
    async def completions(body: schemas.CompletionRequest, http: fastapi.Request) -> Response:
        """Completes prompts as they are, with no chat template."""
        return await _answer(service, body, http, len(schemas.as_list(body.prompt)), _COMPLETION)

    @router.post(CHAT_ROUTE, **documented(responses.ChatResponse, streams=True))
    async def chat_completions(body: schemas.ChatRequest, http: fastapi.Request) -> Response:
        """Answers a conversation through the model's chat template."""
        return await _answer(service, body, http, 1, _CHAT)


async def _answer(
    service: Service,
    body: Body,
    http: fastapi.Request,
    prompts: int,
    form: _Form,
) -> Response:
    served = service.admit(body, http, "generate")
    count = prompts * body.n
    if count > MAX_ITEMS:
        raise ApiError(400, f"{prompts} prompts times n = {body.n} is above the limit of {MAX_ITEMS}", param="n")
    if body.stream_options and not body.stream:
        raise ApiError(400, "stream_options needs stream to be true", param="stream_options")
    has_schema = body.response_format is not None and body.response_format.type != "text"
    has_schema |= any(each is not None for each in (body.guided_json, body.guided_regex, body.guided_choice))
    if isinstance(body, schemas.ChatRequest):
        body.tools = service.functions(http, body.tools, "function")
        has_schema |= bool(body.tools)
    requests = await served.prepare(http, count, choices(served, body, count), has_schema=has_schema)
    steps = served.submit(requests, http)
    envelope = {"id": f"{form.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": served.name}
    if body.stream:
        return event_stream(_stream(steps, count, {**envelope, "object": form.chunk_object}, form, body, http))
    finished, ends = await _gather(steps, form)
    return json_response({**envelope, "object": form.whole_object, "choices": finished, "usage": _usage(ends, body.n)})


async def _encoded(encode: Callable[[], bytes], scored: int) -> bytes:
    """Many scores would hold the event loop."""
    return await run_in_threadpool(encode) if scored > _QUICK_SCORES else encode()


def _absorb(replies: dict[int, Reply], step: Step) -> dict[int, End]:
    """Adds a step's events to the choices' replies. Returns the ends among them."""
    for index, happened in step:
        if index not in replies:
            replies[index] = Reply(happened.request)
        replies[index].absorb(happened)
    return {index: happened for index, happened in step if isinstance(happened, End)}


async def _gather(steps: AsyncIterator[Step], form: _Form) -> tuple[list[msgspec.Raw], dict[int, End]]:
    """A choice becomes JSON as soon as it ends: its scores take ten times the memory as objects."""

    def encode(index: int, reply: Reply) -> bytes:
        return msgspec.json.encode(form.whole(index, reply))

    replies: dict[int, Reply] = {}
    finished, ends = {}, {}
    async for step in steps:
        for index, end in _absorb(replies, step).items():
            reply = replies.pop(index)
            finished[index] = msgspec.Raw(await _encoded(functools.partial(encode, index, reply), len(reply.scored)))
            ends[index] = end
    return [finished[index] for index in sorted(finished)], ends


async def _stream(
    steps: AsyncIterator[Step], count: int, envelope: dict[str, Any], form: _Form, body: Body, http: fastapi.Request
) -> AsyncIterator[bytes]:
    with_usage = body.stream_options is not None and body.stream_options.include_usage
    envelope |= {"usage": None} if with_usage else {}

    def encode(parts: dict[int, Reply]) -> bytes:
        news = [form.chunk(index, part) for index, part in parts.items() if _has_news(part)]
        return b"".join(event({**envelope, "choices": [choice]}) for choice in news)

    unsent = b"".join(event({**envelope, "choices": [choice]}) for choice in form.openings(count))
    ends: dict[int, End] = {}
    try:
        async for step in steps:
            parts: dict[int, Reply] = {}
            ends |= _absorb(parts, step)
            scored = sum(len(part.scored) for part in parts.values())
            if events := await _encoded(functools.partial(encode, parts), scored):
                yield unsent + events
                unsent = b""
    except Exception as error:  # The status line has gone, so the error travels as an event.
        yield as_api_error(error).event(http.scope)
        return
    if with_usage:
        yield event({**envelope, "choices": [], "usage": _usage(ends, body.n)})
    yield b"data: [DONE]\n\n"


def _has_news(part: Reply) -> bool:
    return bool(part.text or part.reasoning or part.calls or part.scored or part.end)


def _usage(ends: Mapping[int, End], samples: int) -> responses.Usage:
    """A prompt counts once, however many samples it has."""
    first_samples = [end for index, end in ends.items() if index % samples == 0]
    prompt = sum(end.request.prompt_tokens for end in first_samples)
    completion = sum(end.generated_tokens for end in ends.values())
    usage: responses.Usage = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(end.cached_tokens for end in first_samples)},
    }
    if reasoning := sum(end.reasoning_tokens for end in ends.values()):
        usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
    return usage


def _completion_choice(index: int, reply: Reply) -> responses.CompletionChoice:
    logprobs = as_logprobs(reply.scored) if reply.has_scores else None
    return {"index": index, "text": reply.text, "logprobs": logprobs, "finish_reason": reply.finish_reason}


def _chat_token(token: ScoredToken | Candidate) -> responses.TopLogprob:
    return {"token": token_label(token.piece), "logprob": token.logprob, "bytes": list(token.piece)}


def _chat_choice(index: int, reply: Reply) -> responses.ChatChoice:
    content: list[responses.TokenLogprob] = [
        {**_chat_token(entry), "top_logprobs": [_chat_token(each) for each in entry.top]} for entry in reply.scored
    ]
    message: responses.ReplyMessage = {"role": "assistant", "content": reply.text}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if calls := [_tool_call(call) for call in reply.calls if call.ends]:
        message["tool_calls"] = calls
    return {
        "index": index,
        "message": message,
        "logprobs": {"content": content} if reply.has_scores else None,
        "finish_reason": reply.finish_reason,
    }


def _chat_chunk(index: int, reply: Reply) -> dict[str, Any]:
    choice: dict[str, Any] = {**_chat_choice(index, reply)}
    delta = choice["delta"] = choice.pop("message")
    del delta["role"]
    if reply.calls:
        delta["tool_calls"] = [_call_delta(call) for call in reply.calls]
    return choice


def _tool_call(call: CallPart) -> responses.ToolCall:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _call_delta(call: CallPart) -> dict[str, Any]:
    """Clients join every field of a call's deltas, so only the first has its id and name."""
    fields = _tool_call(call) if call.begins else {"function": {"arguments": call.arguments}}
    return {"index": call.index, **fields}


def _chat_openings(count: int) -> list[dict[str, Any]]:
    """OpenAI's client takes choices to begin in order, and counts the scores of a choice's first chunk twice."""
    delta = {"role": "assistant", "content": ""}
    return [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None} for index in range(count)]


_COMPLETION = _Form("cmpl", "text_completion", "text_completion", _completion_choice, _completion_choice)
_CHAT = _Form("chatcmpl", "chat.completion", "chat.completion.chunk", _chat_choice, _chat_chunk, _chat_openings)

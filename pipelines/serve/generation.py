"""The completions and chat routes."""

import functools
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import fastapi
import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response, StreamingResponse

from pipelines.engine.request import Candidate, ScoredToken, Update
from pipelines.library.results import as_logprobs, token_label
from pipelines.serve import responses, schemas
from pipelines.serve.guard import hold
from pipelines.serve.preparation import within_token_limit
from pipelines.serve.refusals import as_api_error
from pipelines.serve.responses import UNENFORCED_SCHEMA, ApiError, add_notice, documented, event, json_response
from pipelines.serve.sequences import choices
from pipelines.serve.service import Service
from pipelines.serve.settings import MAX_ITEMS

_QUICK_SCORES = 256
_MEMORY_PER_BODY_BYTE = 6
"""What a body takes once it is read, parsed and tokenized."""
Steps = AsyncIterator[list[tuple[int, Update]]]


@dataclass(frozen=True)
class _Form:
    """How a route spells its answers."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    whole: Callable[[int, Update], Any]
    chunk: Callable[[int, Update], Any]
    openings: Callable[[int], list[Any]] = lambda count: []
    """What a stream of this many choices starts with."""


def add_generation_routes(router: fastapi.APIRouter, service: Service) -> None:
    @router.post("/v1/completions", **documented(responses.CompletionResponse, streams=True))
    async def completions(body: schemas.CompletionRequest, http: fastapi.Request) -> Response:
        """Completes prompts as they are, with no chat template."""
        return await _answer(service, body, http, len(schemas.as_list(body.prompt)), _COMPLETION)

    @router.post("/v1/chat/completions", **documented(responses.ChatResponse, streams=True))
    async def chat_completions(body: schemas.ChatRequest, http: fastapi.Request) -> Response:
        """Answers a conversation through the model's chat template."""
        return await _answer(service, body, http, 1, _CHAT)


async def _answer(
    service: Service,
    body: schemas.CompletionRequest | schemas.ChatRequest,
    http: fastapi.Request,
    prompts: int,
    form: _Form,
) -> Response:
    service.check_request(body, http)
    count = prompts * body.n
    if count > MAX_ITEMS:
        raise ApiError(400, f"{prompts} prompts times n = {body.n} is above the limit of {MAX_ITEMS}", param="n")
    if body.stream_options and not body.stream:
        raise ApiError(400, "stream_options needs stream to be true", param="stream_options")
    making = within_token_limit(choices(service.builder, body, count), lambda request: request.prompt_tokens)
    has_schema = body.response_format is not None and body.response_format.type != "text"
    requests = await service.preparer.prepare(http, count, making, has_schema=has_schema)
    if grammar := requests[0].sampling.grammar:
        add_notice(http.scope, UNENFORCED_SCHEMA, grammar.verdict.unenforced)
        hold(http.scope, grammar.verdict.size // _MEMORY_PER_BODY_BYTE)
    steps = service.worker.submit(requests, http.receive)
    totals = [Update(request) for request in requests]
    envelope = {"id": f"{form.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": service.name}
    if body.stream:
        chunks = _stream(steps, totals, {**envelope, "object": form.chunk_object}, form, body)
        return StreamingResponse(chunks, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
    finished = await _gather(steps, totals, form)
    return json_response(
        {**envelope, "object": form.whole_object, "choices": finished, "usage": _usage(totals, body.n)}
    )


async def _encoded(encode: Callable[[], bytes], scored: int) -> bytes:
    """Many scores would hold the event loop."""
    return await run_in_threadpool(encode) if scored > _QUICK_SCORES else encode()


async def _gather(steps: Steps, totals: list[Update], form: _Form) -> list[msgspec.Raw]:
    """A choice becomes JSON as soon as it ends: its scores take ten times the memory as objects."""

    def encode(index: int) -> bytes:
        return msgspec.json.encode(form.whole(index, totals[index]))

    finished = {}
    async for step in steps:
        for index, update in step:
            total = totals[index]
            total.absorb(update)
            if total.final:
                finished[index] = msgspec.Raw(await _encoded(functools.partial(encode, index), len(total.scored)))
                total.scored = []
    return [finished[index] for index in range(len(totals))]


async def _stream(
    steps: Steps, totals: list[Update], envelope: dict[str, Any], form: _Form, body: schemas.Generation
) -> AsyncIterator[bytes]:
    with_usage = body.stream_options is not None and body.stream_options.include_usage
    envelope |= {"usage": None} if with_usage else {}

    def encode(step: list[tuple[int, Update]]) -> bytes:
        news = [form.chunk(index, update) for index, update in step if update.text or update.scored or update.final]
        return b"".join(event({**envelope, "choices": [choice]}) for choice in news)

    unsent = b"".join(event({**envelope, "choices": [choice]}) for choice in form.openings(len(totals)))
    try:
        async for step in steps:
            for index, update in step:
                totals[index].absorb(replace(update, text="", scored=[]))
            scored = sum(len(update.scored) for _, update in step)
            if events := await _encoded(functools.partial(encode, step), scored):
                yield unsent + events
                unsent = b""
    except Exception as error:  # The status line has gone, so the error travels as an event.
        yield event(as_api_error(error).body())
        return
    if with_usage:
        yield event({**envelope, "choices": [], "usage": _usage(totals, body.n)})
    yield b"data: [DONE]\n\n"


def _usage(totals: Sequence[Update], samples: int) -> responses.Usage:
    """A prompt counts once, however many samples it has."""
    prompt = sum(total.request.prompt_tokens for total in totals[::samples])
    completion = sum(len(total.token_ids) for total in totals)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(total.cached_tokens for total in totals[::samples])},
    }


def _completion_choice(index: int, update: Update) -> responses.CompletionChoice:
    logprobs = None if update.request.logprobs is None else as_logprobs(update.scored)
    return {"index": index, "text": update.text, "logprobs": logprobs, "finish_reason": update.finish_reason}


def _chat_token(token: ScoredToken | Candidate) -> responses.TopLogprob:
    return {"token": token_label(token.piece), "logprob": token.logprob, "bytes": list(token.piece)}


def _chat_choice(index: int, update: Update) -> responses.ChatChoice:
    content: list[responses.TokenLogprob] = [
        {**_chat_token(entry), "top_logprobs": [_chat_token(each) for each in entry.top]} for entry in update.scored
    ]
    return {
        "index": index,
        "message": {"role": "assistant", "content": update.text},
        "logprobs": None if update.request.logprobs is None else {"content": content},
        "finish_reason": update.finish_reason,
    }


def _chat_chunk(index: int, update: Update) -> dict[str, Any]:
    choice: dict[str, Any] = {**_chat_choice(index, update)}
    del choice["message"]
    return {**choice, "delta": {"content": update.text}}


def _chat_openings(count: int) -> list[dict[str, Any]]:
    """OpenAI's client takes choices to begin in order, and counts the scores of a choice's first chunk twice."""
    delta = {"role": "assistant", "content": ""}
    return [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None} for index in range(count)]


_COMPLETION = _Form("cmpl", "text_completion", "text_completion", _completion_choice, _completion_choice)
_CHAT = _Form("chatcmpl", "chat.completion", "chat.completion.chunk", _chat_choice, _chat_chunk, _chat_openings)

"""The completions and chat routes."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import fastapi
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response, StreamingResponse

from pipelines.engine.prompts import RequestBuilder
from pipelines.engine.request import Candidate, Request, ScoredToken, Update
from pipelines.library.results import as_logprobs, token_label
from pipelines.options import GenerationOptions, from_keywords
from pipelines.serve import responses, schemas
from pipelines.serve.responses import ApiError, documented, event, json_response
from pipelines.serve.service import Service, as_api_error
from pipelines.serve.settings import MAX_ITEMS

_USUAL_COMPLETION_LENGTH = 16
_SAME_NAME = {field.name for field in fields(GenerationOptions)} - {"logprobs", "logit_bias", "top_k"}


@dataclass(frozen=True)
class _Form:
    """How a route spells its answers."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    whole: Callable[[int, Update], Any]
    chunk: Callable[[int, Update, bool], Any]


def add_generation_routes(router: fastapi.APIRouter, service: Service) -> None:
    @router.post("/v1/completions", **documented(responses.CompletionResponse, streams=True))
    async def completions(body: schemas.CompletionRequest, http: fastapi.Request) -> Response:
        """Completes prompts as they are, with no chat template."""
        return await _answer(service, body, http, len(schemas.as_list(body.prompt)), _completion_requests, _COMPLETION)

    @router.post("/v1/chat/completions", **documented(responses.ChatResponse, streams=True))
    async def chat_completions(body: schemas.ChatRequest, http: fastapi.Request) -> Response:
        """Answers a conversation through the model's chat template."""
        return await _answer(service, body, http, 1, _chat_requests, _CHAT)


def _options(builder: RequestBuilder, body: schemas.Generation, **more: Any) -> GenerationOptions:
    options = {name: value for name, value in body if name in _SAME_NAME}
    own = builder.defaults
    # OpenAI's default, where neither the model's config nor beam search has a say.
    if body.temperature is None and not (
        own.samples or builder.has_encoder or (body.num_beams or own.options.num_beams or 1) > 1
    ):
        options["temperature"] = 1.0
    options |= {
        "max_new_tokens": body.max_tokens,
        "min_new_tokens": body.min_tokens,
        "top_k": 0 if body.top_k == -1 else body.top_k,
        "logit_bias": {int(token): bias for token, bias in (body.logit_bias or {}).items()},
        "json_schema": _schema(body.response_format),
    }
    return from_keywords(GenerationOptions, options | more)


def _schema(wanted: schemas.ResponseFormat | None) -> dict[str, Any] | None:
    if wanted is None:
        return None
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise ApiError(
            400, "response_format has a json_schema if, and only if, that is its type", param="response_format"
        )
    return wanted.json_schema.schema_ if wanted.json_schema else {"type": "object"} if wanted.type != "text" else None


def _completion_requests(builder: RequestBuilder, body: schemas.CompletionRequest) -> list[Request]:
    if body.best_of not in (None, body.n):
        raise ApiError(400, "best_of is not supported; ask for n choices with logprobs", param="best_of")
    prompts = schemas.as_list(body.prompt)
    if body.target is not None:
        others = body.model_fields_set - {"model", "user", "prompt", "target", "logprobs", "stream", "stream_options"}
        if others or not builder.has_encoder or not isinstance(prompts[0], str):
            problem = (
                f"does not go with {min(others)}" if others else "needs an encoder-decoder, and a prompt that is text"
            )
            raise ApiError(400, f"target {problem}", param="target")
        return [builder.target_request(prompt, body.target, body.logprobs or 0) for prompt in prompts]
    options = _options(builder, body, raw=True, logprobs=body.logprobs)
    requests = [builder.build(prompt, options) for prompt in prompts]
    if body.max_tokens is not None or builder.has_encoder or options.json_schema is not None:
        return requests
    usual = max(_USUAL_COMPLETION_LENGTH, body.min_tokens or 0)
    return [_with_sampling(each, max_new_tokens=min(each.sampling.max_new_tokens, usual)) for each in requests]


def _chat_requests(builder: RequestBuilder, body: schemas.ChatRequest) -> list[Request]:
    if not builder.has_template:
        raise ApiError(400, "this model has no chat template; send a prompt to /v1/completions instead")
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
    lengths = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(lengths) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens disagree; send one", param="max_tokens")
    messages = [
        {
            "role": "system" if message.role == "developer" else message.role,
            "content": message.content
            if isinstance(message.content, str)
            else "\n".join(p.text for p in message.content),
            **({"name": message.name} if message.name else {}),
        }
        for message in body.messages
    ]
    logprobs = body.top_logprobs or 0 if body.logprobs else None
    return [
        builder.build(messages, _options(builder, body, max_new_tokens=next(iter(lengths), None), logprobs=logprobs))
    ]


def _with_sampling(request: Request, **changes: Any) -> Request:
    return replace(request, sampling=replace(request.sampling, **changes))


def _samples(request: Request, count: int) -> list[Request]:
    """The first keeps the seed, so that it does not depend on `n`."""
    if count > 1 and request.sampling.num_beams > 1:
        raise ApiError(400, "n above 1 does not go with beam search, which has one answer", param="n")
    seed = request.sampling.seed
    return [request, *(_with_sampling(request, seed=seed and f"{seed}/{i}") for i in range(1, count))]


async def _answer(
    service: Service,
    body: schemas.Generation,
    http: fastapi.Request,
    prompts: int,
    prepare: Callable[[RequestBuilder, Any], list[Request]],
    form: _Form,
) -> Response:
    service.check_name(body.model)
    if prompts * body.n > MAX_ITEMS:
        raise ApiError(400, f"{prompts} prompts times n = {body.n} is above the limit of {MAX_ITEMS}", param="n")
    if body.stream_options and not body.stream:
        raise ApiError(400, "stream_options needs stream to be true", param="stream_options")
    service.worker.check_room(prompts * body.n)
    prepared = await run_in_threadpool(prepare, service.builder, body)
    requests = [sample for request in prepared for sample in _samples(request, body.n)]
    steps = service.worker.submit(requests, http.receive)
    totals = [Update(request) for request in requests]
    envelope = {"id": f"{form.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": service.name}
    if body.stream:
        chunks = _stream(steps, totals, {**envelope, "object": form.chunk_object}, form, body)
        return StreamingResponse(chunks, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
    async for step in steps:
        for index, update in step:
            totals[index].absorb(update)

    def respond() -> Response:
        choices = [form.whole(index, total) for index, total in enumerate(totals)]
        return json_response(
            {**envelope, "object": form.whole_object, "choices": choices, "usage": _usage(totals, body.n)}
        )

    return await run_in_threadpool(respond) if sum(len(total.scored) for total in totals) > 1024 else respond()


async def _stream(
    steps: AsyncIterator[list[tuple[int, Update]]],
    totals: list[Update],
    envelope: dict[str, Any],
    form: _Form,
    body: schemas.Generation,
) -> AsyncIterator[bytes]:
    with_usage = body.stream_options is not None and body.stream_options.include_usage
    envelope |= {"usage": None} if with_usage else {}
    begun: set[int] = set()
    try:
        async for step in steps:
            events = []
            for index, update in step:
                totals[index].absorb(replace(update, text="", scored=[]))
                if update.text or update.scored or update.final:
                    events.append(event({**envelope, "choices": [form.chunk(index, update, index not in begun)]}))
                    begun.add(index)
            if events:
                yield b"".join(events)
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


def _completion_choice(index: int, update: Update, first: bool = False) -> responses.CompletionChoice:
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


def _chat_chunk(index: int, update: Update, first: bool) -> dict[str, Any]:
    choice: dict[str, Any] = {**_chat_choice(index, update)}
    message = choice.pop("message")
    return {**choice, "delta": message if first else {"content": update.text}}


_COMPLETION = _Form("cmpl", "text_completion", "text_completion", _completion_choice, _completion_choice)
_CHAT = _Form("chatcmpl", "chat.completion", "chat.completion.chunk", _chat_choice, _chat_chunk)

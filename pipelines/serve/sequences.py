"""From the body of a completions or chat request to the engine's requests, one for each choice."""

import re
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from pipelines.engine.prompts import RequestBuilder
from pipelines.engine.request import Request
from pipelines.options import GenerationOptions, from_keywords
from pipelines.serve import schemas
from pipelines.serve.responses import ApiError
from pipelines.serve.settings import MAX_SCORES

_USUAL_COMPLETION_LENGTH = 16
_SAME_NAME = {field.name for field in fields(GenerationOptions)} - {"logprobs", "logit_bias", "top_k"}
_WITH_TARGET = {"model", "user", "prompt", "target", "logprobs", "stream", "stream_options"}
_TOKEN_ID = re.compile("[0-9]{1,9}")


def choices(
    builder: RequestBuilder, body: schemas.CompletionRequest | schemas.ChatRequest, count: int
) -> Iterator[Request]:
    """Lazily, so that the caller can stop between two. `count` is how many there are."""
    if isinstance(body, schemas.ChatRequest):
        requests = _chat_requests(builder, body)
        has_length = body.max_tokens is not None or body.max_completion_tokens is not None
    else:
        requests = _completion_requests(builder, body)
        has_length = body.max_tokens is not None
    left = MAX_SCORES
    for request in requests:
        if request.logprobs is not None:
            echoed, each = len(request.echo or ()), request.logprobs + 1
            if not has_length:  # Then the reply may fill the context, but seldom does.
                share = max(
                    MAX_SCORES // count // each - echoed, request.sampling.min_new_tokens, _USUAL_COMPLETION_LENGTH
                )
                request = _with_sampling(request, max_new_tokens=min(request.sampling.max_new_tokens, share))
            left -= body.n * each * (echoed + request.sampling.max_new_tokens)
        if left < 0:
            raise ApiError(
                400,
                f"the reply could hold more than the limit of {MAX_SCORES} log-probabilities; "
                "ask for fewer alternatives, prompts, choices or tokens",
                param="logprobs",
            )
        yield from _samples(request, body.n)


def _options(builder: RequestBuilder, body: schemas.Generation, **more: Any) -> GenerationOptions:
    options = {name: getattr(body, name) for name in type(body).model_fields if name in _SAME_NAME}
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
        "logit_bias": _logit_bias(body.logit_bias or {}),
        "json_schema": _schema(body.response_format),
    }
    return from_keywords(GenerationOptions, options | more)


def _logit_bias(given: dict[str, Any]) -> dict[int, Any]:
    if not all(map(_TOKEN_ID.fullmatch, given)):
        raise ApiError(400, "logit_bias must have token ids as its keys", param="logit_bias")
    return {int(token): bias for token, bias in given.items()}


def _schema(wanted: schemas.ResponseFormat | None) -> dict[str, Any] | None:
    if wanted is None:
        return None
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise ApiError(
            400,
            "response_format needs both the type json_schema and a json_schema, or neither",
            param="response_format",
        )
    return wanted.json_schema.schema_ if wanted.json_schema else {"type": "object"} if wanted.type != "text" else None


def _completion_requests(builder: RequestBuilder, body: schemas.CompletionRequest) -> Iterator[Request]:
    if body.best_of not in (None, body.n):
        raise ApiError(400, "best_of is not supported; ask for n choices with logprobs", param="best_of")
    prompts = schemas.as_list(body.prompt)
    if body.target is not None:
        others = (body.model_fields_set & type(body).model_fields.keys()) - _WITH_TARGET
        if others or not builder.has_encoder or not isinstance(prompts[0], str):
            problem = (
                f"does not go with {min(others)}" if others else "needs an encoder-decoder, and a prompt that is text"
            )
            raise ApiError(400, f"target {problem}", param="target")
        yield from map(builder.with_target(body.target, body.logprobs or 0), prompts)
        return
    options = _options(builder, body, raw=True, logprobs=body.logprobs)
    usual = max(_USUAL_COMPLETION_LENGTH, body.min_tokens or 0)
    for request in map(builder.with_options(options), prompts):
        if body.max_tokens is None and not builder.has_encoder and options.json_schema is None:
            request = _with_sampling(request, max_new_tokens=min(request.sampling.max_new_tokens, usual))
        yield request


def _chat_requests(builder: RequestBuilder, body: schemas.ChatRequest) -> Iterator[Request]:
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
    options = _options(builder, body, max_new_tokens=next(iter(lengths), None), logprobs=logprobs)
    yield builder.with_options(options)(messages)


def _with_sampling(request: Request, **changes: Any) -> Request:
    return replace(request, sampling=replace(request.sampling, **changes))


def _samples(request: Request, count: int) -> list[Request]:
    """The first keeps the seed, so that it does not depend on `n`."""
    if count > 1 and request.sampling.num_beams > 1:
        raise ApiError(400, "n above 1 does not go with beam search, which has one answer", param="n")
    seed = request.sampling.seed
    return [request, *(_with_sampling(request, seed=seed and f"{seed}/{i}") for i in range(1, count))]

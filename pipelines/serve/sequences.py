"""From the body of a completions or chat request to the engine's requests, one for each choice."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pipelines.engine.request import Request
from pipelines.engine.settings import IN_CHECKPOINT
from pipelines.errors import OptionError
from pipelines.options import CHAT_ROUTE, COMPLETIONS_ROUTE, GenerationOptions
from pipelines.serve import schemas
from pipelines.serve.option_fields import given_options
from pipelines.serve.responses import ApiError
from pipelines.serve.served import Served
from pipelines.serve.settings import MAX_SCORES

Body = schemas.CompletionRequest | schemas.ChatRequest
_USUAL_COMPLETION_LENGTH = 16
_WITH_TARGET = {*schemas.ForModel.model_fields, "prompt", "target", "logprobs", "stream", "stream_options"}
_TOKEN_ID = re.compile("[0-9]{1,9}")


def choices(served: Served, body: Body, count: int) -> Iterator[Request]:
    """Lazily, so that the caller can stop between two. `count` is how many there are."""
    if isinstance(body, schemas.ChatRequest):
        requests = _chat_requests(served, body)
        has_length = not {body.max_tokens, body.max_completion_tokens} <= {None, -1}
    else:
        requests = _completion_requests(served, body)
        has_length = body.max_tokens not in (None, -1)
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


def conversation_request(served: Served, messages: list[dict[str, Any]], options: dict[str, Any]) -> Request:
    if not served.builder.has_template:
        raise ApiError(400, "this model has no chat template; send a prompt to /v1/completions instead")
    return served.builder.with_options(settled(served, options))(messages)


def _given(body: Body, route: str) -> dict[str, Any]:
    given = given_options(GenerationOptions, route, body) | {
        "max_new_tokens": schemas.token_limit(body.max_tokens),
        "logit_bias": _logit_bias(body.logit_bias or {}),
        "json_schema": _schema(body.response_format),
    }
    for field, name in (("repeat_penalty", "repetition_penalty"), ("guided_json", "json_schema")):
        if (value := getattr(body, field)) is not None:
            if given[name] not in (None, value):
                raise OptionError(name, f"and {field} disagree; send one")
            given[name] = value
    return given


def settled(served: Served, given: dict[str, Any]) -> GenerationOptions:
    """With the server's defaults. Those that a generation config can have are in the builder's already."""
    builder = served.builder
    defaults = {name: value for name, value in served.defaults.items() if name not in IN_CHECKPOINT}
    if given.get("raw") or "enable_thinking" in (given.get("chat_template_kwargs") or {}):
        defaults.pop("reasoning_effort", None)
    if "ignore_eos" in defaults and GenerationOptions.from_keywords(given).constraint:
        del defaults["ignore_eos"]
    own = builder.defaults
    searches = (given.get("num_beams") or own.options.num_beams or 1) > 1
    if not (own.samples or builder.has_encoder or searches):
        defaults["temperature"] = 1.0  # OpenAI's default, where neither the model nor beam search has a say
    unset = {name: value for name, value in defaults.items() if given.get(name) is None}
    return GenerationOptions.from_keywords(given | unset)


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
    if wanted.json_schema:
        return wanted.json_schema.schema_
    return {"type": "object"} if wanted.type == "json_object" else None


def _completion_requests(served: Served, body: schemas.CompletionRequest) -> Iterator[Request]:
    if body.best_of not in (None, body.n):
        raise ApiError(400, "best_of is not supported; ask for n choices with logprobs", param="best_of")
    builder, prompts = served.builder, schemas.as_list(body.prompt)
    if body.target is not None:
        others = (body.model_fields_set & type(body).model_fields.keys()) - _WITH_TARGET
        if others:
            raise ApiError(400, f"target does not go with {min(others)}", param="target")
        if not builder.has_encoder or not isinstance(prompts[0], str):
            raise ApiError(400, "target needs an encoder-decoder, and a prompt that is text", param="target")
        yield from map(builder.with_target(body.target, body.logprobs or 0), prompts)
        return
    options = settled(served, _given(body, COMPLETIONS_ROUTE) | {"raw": True})
    usual = max(_USUAL_COMPLETION_LENGTH, builder.defaults.pick(options, "min_new_tokens", 0))
    has_length = body.max_tokens is not None or "max_new_tokens" in served.defaults
    for request in map(builder.with_options(options), prompts):
        if not has_length and not builder.has_encoder and options.answer_form is None:
            request = _with_sampling(request, max_new_tokens=min(request.sampling.max_new_tokens, usual))
        yield request


def _chat_requests(served: Served, body: schemas.ChatRequest) -> Iterator[Request]:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
    lengths = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(lengths) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens disagree; send one", param="max_tokens")
    messages = [_plain_message(message) for message in body.messages]
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    length = schemas.token_limit(next(iter(lengths), None))
    options = _given(body, CHAT_ROUTE) | {"max_new_tokens": length, "logprobs": logprobs}
    yield conversation_request(served, messages, options)


def _plain_message(message: schemas.Message) -> dict[str, Any]:
    content = message.content
    return {
        "role": message.role,
        "content": content if isinstance(content, str) else "\n".join(part.text for part in content),
        "name": message.name or None,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": message.tool_calls,
        "tool_call_id": message.tool_call_id,
    }


def _with_sampling(request: Request, **changes: Any) -> Request:
    return replace(request, sampling=replace(request.sampling, **changes))


def _samples(request: Request, count: int) -> list[Request]:
    """The first keeps the seed, so that it does not depend on `n`."""
    if count > 1 and request.sampling.num_beams > 1:
        raise ApiError(400, "n above 1 does not go with beam search, which has one answer", param="n")
    seed = request.sampling.seed
    return [request, *(_with_sampling(request, seed=seed and f"{seed}/{i}") for i in range(1, count))]

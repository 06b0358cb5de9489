"""OpenAI's Completions protocol."""

from collections.abc import Iterator
from typing import Any, ClassVar

import fastapi
from pydantic import Field
from starlette.responses import Response
from typing_extensions import TypedDict

from pipelines.engine.events import FinishReason
from pipelines.engine.request import Request
from pipelines.options import COMPLETIONS_ROUTE, GenerationOptions
from pipelines.runtime.replies import Reply
from pipelines.runtime.results import Logprobs, as_logprobs
from pipelines.serve import choices
from pipelines.serve.choices import (
    UNSUPPORTED_IN_GENERATION,
    USUAL_COMPLETION_LENGTH,
    ChoiceWriter,
    Envelope,
    Generation,
)
from pipelines.serve.exchange import Exchange
from pipelines.serve.fields import ONLY_IN_CHAT, ForModel, Inputs, as_list, refuse, with_options
from pipelines.serve.http.errors import ApiError
from pipelines.serve.http.responses import documented
from pipelines.serve.settings import MAX_ITEMS

router = fastapi.APIRouter()

_CompletionOptions: Any = with_options(Generation, GenerationOptions, COMPLETIONS_ROUTE)

_WITH_TARGET = {*ForModel.model_fields, "prompt", "target", "logprobs", "stream", "stream_options"}


class CompletionRequest(_CompletionOptions):
    prompt: Inputs
    best_of: int | None = Field(None, description="Not supported; may only equal n.")
    target: str | None = Field(None, description="For an encoder-decoder: score this text instead of generating one.")

    unsupported: ClassVar = {
        **UNSUPPORTED_IN_GENERATION,
        **refuse("max_completion_tokens", "use max_tokens", idle=()),
        **refuse("top_logprobs", "use logprobs"),
        **refuse("add_special_tokens", "send token ids", idle=(True,)),
        **refuse("messages tools reasoning_effort chat_template_kwargs continue_final_message", ONLY_IN_CHAT),
        **refuse("tool_choice", ONLY_IN_CHAT, idle=("none", "auto")),
        **refuse("add_generation_prompt", ONLY_IN_CHAT, idle=(True,)),
    }


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: Logprobs | None
    finish_reason: FinishReason | None


class CompletionResponse(Envelope):
    choices: list[CompletionChoice]


@router.post(COMPLETIONS_ROUTE, **documented(CompletionResponse, streams=True))
async def completions(body: CompletionRequest, http: fastapi.Request) -> Response:
    """Completes prompts as they are, with no chat template."""
    exchange = Exchange(http, body, "generate")
    prompts = len(as_list(body.prompt))
    count = prompts * body.n
    if count > MAX_ITEMS:
        raise ApiError(400, f"{prompts} prompts times n = {body.n} is above the limit of {MAX_ITEMS}", param="n")
    writer = _Writer(body, exchange.served.name)
    requests = choices.samples(_requests(exchange, body), body.n, count, has_length=body.max_tokens not in (None, -1))
    prepared = await exchange.prepare(count, requests, has_schema=body.has_schema)
    return await exchange.generate(prepared, writer)


def _requests(exchange: Exchange, body: CompletionRequest) -> Iterator[Request]:
    if body.best_of not in (None, body.n):
        raise ApiError(400, "best_of is not supported; ask for n choices with logprobs", param="best_of")
    builder, prompts = exchange.served.builder, as_list(body.prompt)
    if body.target is not None:
        others = (body.model_fields_set & type(body).model_fields.keys()) - _WITH_TARGET
        if others:
            raise ApiError(400, f"target does not go with {min(others)}", param="target")
        if not builder.has_encoder or not isinstance(prompts[0], str):
            raise ApiError(400, "target needs an encoder-decoder, and a prompt that is text", param="target")
        yield from map(builder.with_target(body.target, body.logprobs or 0), prompts)
        return
    options = builder.defaults.settle(choices.generation_options(body, COMPLETIONS_ROUTE) | {"raw": True})
    usual = max(USUAL_COMPLETION_LENGTH, builder.defaults.pick(options, "min_new_tokens", 0))
    has_length = body.max_tokens is not None or "max_new_tokens" in builder.defaults.of_server
    for request in map(builder.with_options(options), prompts):
        if not has_length and not builder.has_encoder and options.answer_form is None:
            request = choices.with_sampling(request, max_new_tokens=min(request.sampling.max_new_tokens, usual))
        yield request


class _Writer(ChoiceWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def empty_delta(self) -> dict[str, str]:
        return {"text": ""}

    def choice(self, index: int, reply: Reply) -> CompletionChoice:
        logprobs = as_logprobs(reply.scored) if reply.has_scores else None
        return {"index": index, "text": reply.text, "logprobs": logprobs, "finish_reason": reply.finish_reason}

"""What OpenAI's chat and completions protocols share: their options, and a reply as a list of choices."""

import itertools
import re
import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NotRequired

import msgspec
import pydantic
from fastapi.sse import format_sse_event
from pydantic import Field
from starlette.concurrency import run_in_threadpool
from typing_extensions import TypedDict

from pipelines.engine.events import End
from pipelines.engine.request import Request
from pipelines.errors import OptionError
from pipelines.options import CHAT_ROUTE, COMPLETIONS_ROUTE, GenerationOptions
from pipelines.runtime.replies import Reply
from pipelines.runtime.streams import StepEvents
from pipelines.serve.exchange import Writer
from pipelines.serve.fields import (
    TEXT_ONLY,
    WITHOUT_EFFECT,
    ForModel,
    Length,
    Stop,
    Strict,
    given_options,
    refuse,
    token_limit,
)
from pipelines.serve.http.errors import ApiError
from pipelines.serve.http.responses import Json, sse_event
from pipelines.serve.settings import MAX_N, MAX_SCORES, MAX_STOPS

USUAL_COMPLETION_LENGTH = 16
_QUICK_SCORES = 256
_TOKEN_ID = re.compile("[0-9]{1,9}")

_ONLY_IN_PYTHON = [
    name
    for name, option in GenerationOptions.declared()
    if option.default is None and not (option.accepted_by(COMPLETIONS_ROUTE) or option.accepted_by(CHAT_ROUTE))
]

# These are the fields of OpenAI, vLLM, llama.cpp, Ollama and OpenRouter, and our Python options.
UNSUPPORTED_IN_GENERATION = {
    **refuse(" ".join(_ONLY_IN_PYTHON), idle=()),
    **refuse("functions", "use tools"),
    **refuse("function_call", "use tool_choice", idle=("none", "auto")),
    **refuse("web_search_options", "this server runs no tools itself", idle=()),
    **refuse("audio images", TEXT_ONLY),
    **refuse("modalities", TEXT_ONLY, idle=([], ["text"])),
    **refuse("reasoning thinking think enable_thinking", "use reasoning_effort", idle=({},)),
    **refuse("verbosity", idle=("medium",)),
    **refuse("chat_template", "start the server with --chat-template"),
    **refuse("documents", "put them in chat_template_kwargs"),
    **refuse("spaces_between_special_tokens", idle=(True,)),
    **refuse("guided_grammar structured_outputs grammar ebnf", "use response_format, guided_regex or guided_choice"),
    **refuse("json_schema format", "use response_format"),
    **refuse("choice", "use guided_choice"),
    **refuse("regex", "use guided_regex"),
    **refuse("stop_token_ids stop_sequences include_stop_str_in_output", "use stop"),
    **refuse("bad_words allowed_token_ids", "use logit_bias"),
    **refuse("max_new_tokens n_predict num_predict max_output_tokens", "use max_tokens", idle=(-1,)),
    **refuse("min_new_tokens", "use min_tokens"),
    **refuse("random_seed", "use seed", idle=()),
    **refuse("do_sample", "use temperature, where 0 is greedy", idle=()),
    **refuse("use_beam_search", "use num_beams"),
    **refuse("n_probs", "use logprobs"),
    **refuse("prompt_logprobs", "use echo and logprobs on /v1/completions", idle=()),
    **refuse("repeat_last_n", "the penalty always covers the whole text", idle=(-1,)),
    **refuse("typical_p tfs_z", idle=(1,)),
    **refuse("top_n_sigma", idle=(0, -1)),
    **refuse("top_a mirostat dynatemp_range xtc_probability dry_multiplier samplers logits_processors"),
    **refuse("options lora prompt_embeds truncate_prompt_tokens return_token_ids system"),
}


class StreamOptions(Strict):
    include_usage: bool = False


class SchemaSpec(Strict):
    schema_: dict[str, Any] = Field(alias="schema")
    name: str | None = WITHOUT_EFFECT
    description: str | None = WITHOUT_EFFECT
    strict: bool | None = Field(None, description="The schema is always followed.")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaSpec | None = None

    unsupported: ClassVar = refuse("schema", "use the type json_schema, with the schema in json_schema.schema")


class Generation(ForModel):
    """What both routes take beside the generation options, and those options that have other bounds here."""

    n: int = Field(1, ge=1, le=MAX_N)
    stream: bool = False
    stream_options: StreamOptions | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)] | None = None
    max_tokens: Length | None = None
    response_format: ResponseFormat | None = None
    guided_json: dict[str, Any] | pydantic.Json[dict[str, Any]] | None = Field(
        None, description="A schema for the answer."
    )
    repeat_penalty: float | None = Field(None, description="Another name for repetition_penalty.")

    @property
    def has_schema(self) -> bool:
        guides = [getattr(self, name) for name in ("guided_json", "guided_regex", "guided_choice")]
        return guides != [None] * 3 or (self.response_format is not None and self.response_format.type != "text")


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: NotRequired[int]
    total_tokens: int
    prompt_tokens_details: NotRequired[PromptTokensDetails]
    completion_tokens_details: NotRequired[CompletionTokensDetails]


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: Usage


def generation_options(body: Any, route: str) -> dict[str, Any]:
    """Takes a `Generation` with that route's options."""
    given = given_options(GenerationOptions, route, body) | {
        "max_new_tokens": token_limit(body.max_tokens),
        "logit_bias": _logit_bias(body.logit_bias or {}),
        "json_schema": _schema(body.response_format),
    }
    for field, name in (("repeat_penalty", "repetition_penalty"), ("guided_json", "json_schema")):
        if (value := getattr(body, field)) is not None:
            if given[name] not in (None, value):
                raise OptionError(name, f"and {field} disagree; send one")
            given[name] = value
    return given


def _logit_bias(given: dict[str, Any]) -> dict[int, Any]:
    if not all(map(_TOKEN_ID.fullmatch, given)):
        raise ApiError(400, "logit_bias must have token ids as its keys", param="logit_bias")
    return {int(token): bias for token, bias in given.items()}


def _schema(wanted: ResponseFormat | None) -> dict[str, Any] | None:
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


def with_sampling(request: Request, **changes: Any) -> Request:
    return replace(request, sampling=replace(request.sampling, **changes))


def samples(requests: Iterable[Request], n: int, count: int, *, has_length: bool) -> Iterator[Request]:
    """`n` for each prompt's request, `count` in all, within the limit on scores."""
    scores_left = MAX_SCORES
    for request in requests:
        if request.logprobs is not None:
            echoed, each = len(request.echo or ()), request.logprobs + 1
            if not has_length:  # Then the reply may fill the context, but seldom does.
                least = max(request.sampling.min_new_tokens, USUAL_COMPLETION_LENGTH)
                share = max(MAX_SCORES // count // each - echoed, least)
                request = with_sampling(request, max_new_tokens=min(request.sampling.max_new_tokens, share))
            scores_left -= n * each * (echoed + request.sampling.max_new_tokens)
        if scores_left < 0:
            raise ApiError(
                400,
                f"the reply could hold more than the limit of {MAX_SCORES} log-probabilities; "
                "ask for fewer alternatives, prompts, choices or tokens",
                param="logprobs",
            )
        if n > 1 and request.sampling.num_beams > 1:
            raise ApiError(400, "n above 1 does not go with beam search, which has one answer", param="n")
        yield request  # The first sample keeps the seed, so that it does not depend on `n`.
        seed = request.sampling.seed
        yield from (with_sampling(request, seed=seed and f"{seed}/{i}") for i in range(1, n))


class ChoiceWriter(Writer):
    """A subclass writes a choice: all of it, or in a stream what one step has added."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Generation, model: str) -> None:
        if body.stream_options and not body.stream:
            raise ApiError(400, "stream_options needs stream to be true", param="stream_options")
        self.streams = body.stream
        self._body = body
        self._replies: dict[int, Reply] = {}
        self._finished: dict[int, msgspec.Raw] = {}
        self._ends: dict[int, End] = {}
        self._streams_usage = body.stream_options is not None and body.stream_options.include_usage
        self._envelope: Json = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
            "object": self.chunk_object if body.stream else self.whole_object,
            **({"usage": None} if self._streams_usage else {}),
        }

    @abstractmethod
    def choice(self, index: int, reply: Reply) -> Mapping[str, Any]: ...

    @abstractmethod
    def empty_delta(self) -> Mapping[str, Any]: ...

    def delta(self, index: int, reply: Reply) -> Mapping[str, Any]:
        return self.choice(index, reply)

    def chunks(self, choices: Iterable[Mapping[str, Any]]) -> bytes:
        return b"".join(sse_event({**self._envelope, "choices": [choice]}) for choice in choices)

    async def add(self, step: StepEvents) -> bytes:
        for index, event in step:
            if index not in self._replies:
                self._replies[index] = Reply(event.request)
            self._replies[index].absorb(event)
            if isinstance(event, End):
                self._ends[index] = event
        ready = [index for index, reply in self._replies.items() if self.streams or reply.end]
        replies = {index: self._replies.pop(index) for index in ready}
        if sum(len(reply.scored) for reply in replies.values()) > _QUICK_SCORES:  # Too slow for the event loop
            return await run_in_threadpool(self._encode, replies)
        return self._encode(replies)

    def keep_alive(self) -> bytes:
        index = next(index for index in itertools.count() if index not in self._ends)
        return self.chunks([{"index": index, **self.empty_delta(), "logprobs": None, "finish_reason": None}])

    def end(self) -> bytes:
        usage = sse_event({**self._envelope, "choices": [], "usage": self._usage()}) if self._streams_usage else b""
        return usage + format_sse_event(data_str="[DONE]")

    def whole(self) -> Json:
        choices = [self._finished[index] for index in sorted(self._finished)]
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    def _encode(self, replies: Mapping[int, Reply]) -> bytes:
        if self.streams:
            return self.chunks(self.delta(index, part) for index, part in replies.items() if _has_news(part))
        for index, reply in replies.items():  # As objects, its scores take ten times the memory.
            self._finished[index] = msgspec.Raw(msgspec.json.encode(self.choice(index, reply)))
        return b""

    def _usage(self) -> Usage:
        """A prompt counts once, however many samples it has."""
        first_samples = [end for index, end in self._ends.items() if index % self._body.n == 0]
        prompt = sum(end.request.prompt_tokens for end in first_samples)
        completion = sum(end.generated_tokens for end in self._ends.values())
        usage: Usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(end.cached_tokens for end in first_samples)},
        }
        if reasoning := sum(end.reasoning_tokens for end in self._ends.values()):
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage


def _has_news(part: Reply) -> bool:
    return bool(part.text or part.reasoning or part.calls or part.scored or part.end)

"""What the routes take. `fields.py` decides about any field that is not listed here."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, Json, field_validator, model_validator

from pipelines.options import (
    CACHE_SALT_HELP,
    CHAT_ROUTE,
    CLASSIFY_ROUTE,
    COMPLETIONS_ROUTE,
    EMBEDDINGS_ROUTE,
    MAX_LOGPROBS,
    RERANK_ROUTE,
    ClassifyOptions,
    EmbeddingOptions,
    GenerationOptions,
    RerankOptions,
)
from pipelines.serve.option_fields import with_options
from pipelines.serve.settings import MAX_DETOKENIZE_TOKENS, MAX_ITEMS, MAX_MESSAGES, MAX_N, MAX_STOP_LENGTH, MAX_STOPS

Ids = Annotated[list[int], Field(min_length=1, fail_fast=True)]
Texts = Annotated[list[str], Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)]
Pair = Annotated[list[str], Field(min_length=2, max_length=2)]
Inputs = str | Texts | Ids | Annotated[list[Ids], Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Length = Annotated[int, Field(ge=-1, description="The most tokens to generate; -1 for as many as fit.")]
_HOLDING_PARTS = ("content", "output", "summary", "tool_calls")
PURPOSE = "What the texts are for, such as query or document. It chooses the model's prompt for that, if it has one."
WITHOUT_EFFECT: Any = Field(None, description="Accepted; it has no bearing on the result.")


def as_list(inputs: Any) -> list[Any]:
    return [inputs] if isinstance(inputs, str) or isinstance(inputs[0], int) else list(inputs)


def token_limit(length: int | None) -> int | None:
    return None if length == -1 else length


def within_message_limit(messages: Any) -> Any:
    """Runs before each is made an object."""
    if isinstance(messages, list) and (count := _count_parts(messages)) > MAX_MESSAGES:
        raise ValueError(f"has {count} messages or parts of them, but the limit is {MAX_MESSAGES}")
    return messages


def _count_parts(value: Any) -> int:
    if isinstance(value, list):
        return sum(_count_parts(item) or 1 for item in value)
    return sum(_count_parts(value.get(key)) for key in _HOLDING_PARTS) if isinstance(value, dict) else 0


class Strict(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class ForModel(Strict):
    model: str | None = Field(None, description="A served name. By default, the last model that fits the route.")
    user: str | None = Field(None, description="Different users share no cached prefix.")
    safety_identifier: str | None = Field(None, description="Has the same effect as user.")
    cache_salt: str | None = Field(None, description=CACHE_SALT_HELP)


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


class Generation(ForModel):
    """What both routes take beside the generation options, and those options that have other bounds here."""

    n: int = Field(1, ge=1, le=MAX_N)
    stream: bool = False
    stream_options: StreamOptions | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)] | None = None
    max_tokens: Length | None = None
    response_format: ResponseFormat | None = None
    guided_json: dict[str, Any] | Json[dict[str, Any]] | None = Field(None, description="A schema for the answer.")
    repeat_penalty: float | None = Field(None, description="Another name for repetition_penalty.")


_CompletionOptions: Any = with_options(Generation, GenerationOptions, COMPLETIONS_ROUTE)
_ChatOptions: Any = with_options(Generation, GenerationOptions, CHAT_ROUTE)
_EmbeddingOptions: Any = with_options(ForModel, EmbeddingOptions, EMBEDDINGS_ROUTE)
_RerankOptions: Any = with_options(ForModel, RerankOptions, RERANK_ROUTE)
_ClassifyOptions: Any = with_options(ForModel, ClassifyOptions, CLASSIFY_ROUTE)


class CompletionRequest(_CompletionOptions):
    prompt: Inputs
    best_of: int | None = Field(None, description="Not supported; may only equal n.")
    target: str | None = Field(None, description="For an encoder-decoder: score this text instead of generating one.")


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] = ""
    name: str | None = None
    tool_calls: list[Any] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = Field(None, description="Another name for reasoning_content.")
    annotations: list[Any] | None = WITHOUT_EFFECT
    parsed: Any = WITHOUT_EFFECT  # The official client adds this copy of the content to a reply.


class ChatRequest(_ChatOptions):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    modalities: list[Any] | None = Field(None, description="May only be text.")
    store: bool = Field(False, description="Nothing is stored; true is reported as ignored.")
    metadata: dict[str, Any] | None = WITHOUT_EFFECT
    service_tier: str | None = WITHOUT_EFFECT
    prompt_cache_key: str | None = WITHOUT_EFFECT

    _few_enough = field_validator("messages", mode="before")(within_message_limit)


class Document(Strict):
    text: str


class EmbeddingRequest(_EmbeddingOptions):
    input: Inputs | Annotated[list[Document], Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)]
    encoding_format: Literal["float", "base64"] = "float"
    task: str | None = Field(None, description=PURPOSE)
    input_type: str | None = Field(None, description=PURPOSE)
    normalized: bool | None = Field(None, description="Scale each vector to length 1; by default, as the model does.")
    embedding_type: Any = Field(None, description="May only be float.")
    encoding_type: str | None = Field(None, description="May only be float.")


class RerankRequest(_RerankOptions):
    query: str
    documents: list[str | Document] = Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)
    return_documents: bool = False
    max_tokens_per_doc: int | None = Field(None, ge=1, description="Cut each document to this many tokens first.")


class ClassifyRequest(_ClassifyOptions):
    input: str | Annotated[list[str | Pair], Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)]


class TokenizeRequest(ForModel):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(ForModel):
    tokens: list[int] = Field(max_length=MAX_DETOKENIZE_TOKENS, fail_fast=True)

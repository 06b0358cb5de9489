"""What OpenAI's Responses route and Anthropic's Messages route take. An item's `type` says which fields it uses."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from pipelines.serve.schemas import PURPOSE, WITHOUT_EFFECT, ForModel, Length, Stop, Strict, Texts, within_message_limit
from pipelines.serve.settings import MAX_STOPS


class _Conversing(ForModel):
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[dict[str, Any]] = Field([], description="Functions. Tools of other types are skipped and reported.")
    metadata: dict[str, Any] | None = WITHOUT_EFFECT
    service_tier: str | None = WITHOUT_EFFECT


class ItemPart(Strict):
    type: str
    text: str = ""
    annotations: list[Any] | None = WITHOUT_EFFECT
    logprobs: list[Any] | None = WITHOUT_EFFECT
    parsed: Any = WITHOUT_EFFECT


ItemContent = str | Annotated[list[ItemPart], Field(fail_fast=True)]


class Item(Strict):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: ItemContent = ""
    summary: list[ItemPart] = Field([], fail_fast=True)
    call_id: str = ""
    name: str | None = None
    arguments: str = ""
    output: ItemContent = ""
    id: str | None = WITHOUT_EFFECT
    status: str | None = WITHOUT_EFFECT
    phase: str | None = WITHOUT_EFFECT
    parsed_arguments: Any = WITHOUT_EFFECT


class Format(Strict):
    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    name: str | None = WITHOUT_EFFECT
    description: str | None = WITHOUT_EFFECT
    strict: bool | None = Field(None, description="The schema is always followed.")


class TextSettings(Strict):
    format: Format | None = None


class ReasoningSettings(Strict):
    effort: str | None = None


class ResponsesRequest(_Conversing):
    input: str | Annotated[list[Item], Field(min_length=1, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: Length | None = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    store: bool = Field(False, description="Nothing is stored; true is reported as ignored.")
    include: list[str] = Field([], description="There is nothing more to include; each is reported as ignored.")
    prompt_cache_key: str | None = WITHOUT_EFFECT

    _few_enough = field_validator("input", mode="before")(within_message_limit)


class ContentBlock(Strict):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str | None = None
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: "Blocks" = ""
    is_error: bool = False
    source: "DocumentSource | str" = ""
    title: str = ""
    context: str = ""
    signature: str | None = WITHOUT_EFFECT
    citations: list[Any] | dict[str, Any] | None = Field(default=None, description="None are made.")
    cache_control: dict[str, Any] | None = WITHOUT_EFFECT


Blocks = str | Annotated[list[ContentBlock], Field(fail_fast=True)]


class DocumentSource(Strict):
    type: str
    data: str = ""
    content: Blocks = ""
    media_type: str | None = WITHOUT_EFFECT


class Turn(Strict):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class ThinkingSettings(Strict):
    type: Literal["disabled", "enabled", "adaptive"]


class OutputSettings(Strict):
    effort: str | None = None
    format: Format | None = None


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class MessagesRequest(_Conversing):
    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    system: Blocks = ""
    max_tokens: Length | None = None
    stop_sequences: list[Stop] = Field([], max_length=MAX_STOPS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingSettings = ThinkingSettings(type="disabled")
    output_config: OutputSettings = OutputSettings()
    cache_control: dict[str, Any] | None = WITHOUT_EFFECT

    _few_enough = field_validator("messages", "system", mode="before")(within_message_limit)


class CohereEmbedRequest(ForModel):
    texts: Texts
    input_type: str | None = Field(None, description=PURPOSE)
    embedding_types: list[Literal["float", "base64"]] | None = None
    output_dimension: int | None = Field(None, ge=1)
    truncate: Literal["END", "NONE"] | None = None
    priority: int | None = WITHOUT_EFFECT

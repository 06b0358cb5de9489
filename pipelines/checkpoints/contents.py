"""What a checkpoint has beside its weights and config. A bundle's manifest stores these records by their fields."""

from typing import Any, Literal

import msgspec


class Step(msgspec.Struct, frozen=True, kw_only=True):
    """What sentence-transformers does to a vector after pooling."""

    kind: Literal["normalize", "dense"]
    inputs: int = 0
    outputs: int = 0
    bias: bool = False
    activation: str = "identity"


class Embedding(msgspec.Struct, frozen=True, kw_only=True):
    pooling: list[str] = msgspec.field(default_factory=lambda: ["cls"])
    steps: list[Step] = msgspec.field(default_factory=lambda: [Step(kind="normalize")])
    pool_prompt: bool = True
    prompts: dict[str, str] = msgspec.field(default_factory=dict)
    default_prompt: str | None = None
    dimensions: int | None = None
    """Vectors are cut to this many values after the last step."""
    scores: bool = False
    """The steps end in a cross-encoder's one logit."""
    score_activation: str = "sigmoid"
    score_tokens: list[int] = msgspec.field(default_factory=list)
    """If any, the logit is the output head's for the first of these tokens, less its logit for a second."""
    messages: Literal["flat", "structured"] | None = None
    """If set, texts go through the chat template: as a message's content, or as the one part of its content."""
    opens_reply: bool = False
    """The template's `add_generation_prompt`."""
    generates: bool = False
    """The checkpoint is a whole language model as well."""


class Tokenizing(msgspec.Struct, frozen=True, kw_only=True):
    """A tokenizer's settings that `tokenizer.json` has no place for."""

    truncation_side: Literal["left", "right"] = "right"
    split_special_tokens: bool = False
    segment_ids: bool = True
    """Whether the model is told which text of a pair a token belongs to."""


class Contents(msgspec.Struct, frozen=True, kw_only=True):
    """What belongs to one checkpoint, beside its weights."""

    fingerprint: str
    """Of the weights before packing, and the config."""
    special_tokens: dict[str, str]
    chat_template: str | None
    token_limit: int | None
    generation: dict[str, Any]
    embedding: Embedding | None
    tokenizing: Tokenizing = Tokenizing()
    tool_template: str | None = None
    """Takes the chat template's place when there are tools."""
    response_template: dict[str, Any] | None = None
    """How transformers would take a reply apart."""
    has_draft_layers: bool = False
    """Whether the checkpoint holds a built-in draft."""
    draft_file: str | None = None
    """Or which GGUF file of its repository does."""
    notices: list[str] = msgspec.field(default_factory=list)
    """What the checkpoint has and the bundle does not follow. Each continues a sentence after the model's name."""

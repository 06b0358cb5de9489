"""`manifest.json`: what a bundle holds. docs/formats.md describes it field by field."""

import hashlib
from pathlib import Path
from typing import Any, Literal

import msgspec

from architectures.plan import Device
from architectures.strategies.base import StrategyName
from architectures.weights.specs import TensorInfo
from pipelines.errors import PipelinesError

FORMAT_VERSION = 6
_READABLE_VERSIONS = (1, 2, 3, 4, 5, 6)
"""Each only adds families, weight types, or fields whose defaults are what the one before it meant."""
MANIFEST = "manifest.json"
WEIGHTS = "weights.bin"
TOKENIZER = "tokenizer.json"
MEF = "model.mef"
DRAFT = "draft"
"""A folder with another bundle, which guesses ahead for this one."""


class FileRecord(msgspec.Struct, frozen=True, kw_only=True):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "FileRecord":
        with path.open("rb") as file:
            return cls(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())


class Graphs(msgspec.Struct, frozen=True, kw_only=True):
    """What a MEF was compiled from, and for."""

    signature: str
    strategy: StrategyName
    device: Device
    max_version: str
    kernel_fingerprint: str
    platform: str
    cpu_features: list[str]
    gpu_target: str | None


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
    notices: list[str] = msgspec.field(default_factory=list)
    """What the checkpoint has and the bundle does not follow. Each continues a sentence after the model's name."""


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    source: str
    family: str
    encoding: str
    config: dict[str, Any]
    tensors: dict[str, TensorInfo]
    offsets: dict[str, int]
    """Where each tensor starts in the weights file."""
    files: dict[str, FileRecord]
    contents: Contents | None = None
    graphs: Graphs | None = None
    has_draft: bool = False

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        if not path.is_file():
            raise PipelinesError(f"{folder} is not a bundle: it has no {MANIFEST}")
        try:
            fields = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
            if fields.get("format_version") not in _READABLE_VERSIONS:
                raise PipelinesError(
                    f"{path} has format version {fields.get('format_version')}, but this release reads up to version "
                    f"{FORMAT_VERSION}; upgrade max-pipelines or export the model again"
                )
            return msgspec.convert(fields, cls)
        except msgspec.DecodeError as error:
            raise PipelinesError(f"{path} is damaged ({error}); export the model again") from error

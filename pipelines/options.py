"""The options of loading, generating, embedding and so on, each declared once. Light enough for `--help`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from architectures.weights.types import WEIGHT_TYPES
from kvcache.types import CACHE_TYPES
from pipelines.checks import PathLike, as_tuple
from pipelines.declarations import (
    BIASES,
    FILE_PATH,
    FILE_PATHS,
    FOLDER_PATH,
    JSON_OBJECT,
    NAME_OR_PATH,
    SIZE,
    SWITCH,
    TEXT,
    TEXTS,
    VARIABLES,
    Options,
    number,
    one_of,
    option,
    structure,
    whole,
)
from pipelines.errors import OptionError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ENCODINGS = ("auto", *(name for name, weight_type in WEIGHT_TYPES.items() if weight_type.writable))
DRAFT_TYPES = ("q4_0", "q8_0")
MAX_LOGPROBS = 20
DISK_CACHE_SIZE = "20GB"
CACHE_SALT_HELP = "Share cached prefixes only with requests that have the same salt."
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

COMPLETIONS_ROUTE = "/v1/completions"
CHAT_ROUTE = "/v1/chat/completions"
RESPONSES_ROUTE = "/v1/responses"
MESSAGES_ROUTE = "/v1/messages"
EMBEDDINGS_ROUTE = "/v1/embeddings"
RERANK_ROUTE = "/v1/rerank"
CLASSIFY_ROUTE = "/classify"
_ROUTES = (COMPLETIONS_ROUTE, CHAT_ROUTE)
_NOT_IN_CHAT_COMMAND = ("generate", *_ROUTES)
_PLAIN_PROMPTS = ("generate", COMPLETIONS_ROUTE)
_TRUNCATE = "Cut a text that is past the model's limit, or refuse it. [default: all of it counts, window by window]"


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Options):
    """None leaves the choice to the model or the machine."""

    revision: str | None = option(TEXT, "Branch, tag or commit on the hub.", in_bundle=True)
    weight_path: PathLike | Sequence[PathLike] = option(
        FILE_PATHS, "Weight file to use in place of the model's own.", default=(), in_bundle=True
    )
    quantization_encoding: str | None = option(
        one_of(*ENCODINGS),
        "How weights are kept; auto keeps most as stored. int16 reads prompts faster.",
        in_bundle=True,
    )
    serialized_model_path: PathLike | None = option(
        FOLDER_PATH, "Use this bundle's compiled graphs; without --model, its weights too.", in_bundle=True
    )
    save_to_serialized_model_path: PathLike | None = option(FOLDER_PATH, "Also export the bundle here.")
    force_download: bool = option(
        SWITCH, "Ask the hub again, and rebuild the cached weights.", default=False, in_bundle=True
    )
    verify: bool = option(SWITCH, "Check the weights against their checksum.", default=False, in_bundle=True)
    adapter: PathLike | None = option(
        NAME_OR_PATH, "A LoRA adapter as peft saves it: a folder or a hub id.", metavar="PATH"
    )
    chat_template: PathLike | None = option(FILE_PATH, "A Jinja file to use in place of the model's chat template.")
    chat_template_kwargs: Mapping[str, Any] | None = option(
        VARIABLES, "A variable for the chat template, such as enable_thinking=false.", flags="--template-arg"
    )
    ignore_setting: str | Sequence[str] = option(
        TEXTS, "Run without this setting of the model's generation config or GGUF file.", default=()
    )
    max_length: int | None = option(whole(1), "Context limit, at most the model's.")
    max_source_length: int | None = option(whole(1), "An encoder-decoder's input limit.")
    max_batch_size: int = option(
        whole(1, 65536), "Sequences run together.", default=64, flags="--max-batch-size --max-cache-batch-size"
    )
    kv_cache_tokens: int | None = option(whole(1), "Size of the page pool. [default: bounded by free memory]")
    kv_cache_dtype: str = option(
        one_of("auto", *CACHE_TYPES),
        "How keys and values are kept; integers are faster. auto is float32, or int16 for most quantized models.",
        default="auto",
    )
    prefix_cache: bool = option(SWITCH, "Reuse the pages of earlier prompts.", default=True)
    disk_cache: PathLike | None = option(
        FOLDER_PATH, "Keep those pages in this folder too, so that they outlive memory and restarts."
    )
    disk_cache_size: int | str | None = option(SIZE, f"The most that it takes there. [default: {DISK_CACHE_SIZE}]")
    cache_strategy: Literal["continuous", "naive"] | None = option(
        one_of("continuous", "naive"),
        "The CPU's kernels (the default), or the portable ones that a GPU runs.",
        in_bundle=True,
    )
    pad_to_multiple_of: int | None = option(whole(1, 4096), "Padding for the naive strategy.")
    max_num_steps: int | None = option(whole(1), "Decode steps between scheduling decisions. [default: 8]")
    speculate: bool = option(
        SWITCH, "Guess ahead from the text so far. Same tokens; faster where the reply copies.", default=False
    )
    draft: PathLike = option(
        NAME_OR_PATH,
        "What guesses ahead, for the same tokens sooner: the model's own layers for that, a quantized copy, "
        "or a smaller model with this vocabulary.",
        default="auto",
        metavar="auto|none|built-in|q4_0|q8_0|MODEL",
        in_bundle=True,
    )
    devices: str = option(TEXT, "cpu, gpu or gpu:N.", metavar="DEVICE", default="cpu", in_bundle=True)
    threads: int | None = option(whole(1), "[default: the physical cores that the process may use]")

    def __post_init__(self) -> None:
        super().__post_init__()
        kind, colon, number = self.devices.partition(":")
        names_gpu = kind == "gpu" and (not colon or number.isdecimal())
        if self.devices != "cpu" and not names_gpu:
            raise OptionError("devices", f"must be cpu, gpu or gpu:N, not {self.devices!r}")
        if names_gpu and self.cache_strategy == "continuous":
            raise OptionError("cache_strategy", "continuous runs only on the CPU; a GPU takes naive")
        if self.disk_cache is None and self.disk_cache_size is not None:
            raise OptionError("disk_cache_size", "needs a folder for the disk cache")
        if self.disk_cache is not None and (names_gpu or not self.prefix_cache):
            raise OptionError("disk_cache", "needs the prefix cache, and the CPU")

    @property
    def gpu(self) -> int | None:
        return None if self.devices == "cpu" else int(self.devices.partition(":")[2] or 0)

    @property
    def weight_paths(self) -> list[str]:
        return [os.fspath(path) for path in as_tuple(self.weight_path)]


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(Options):
    """None leaves the choice to the model's generation config."""

    max_new_tokens: int | None = option(
        whole(0),
        "[default: the model's; else to the end of the text or of the context]",
        field="max_tokens",
        in_checkpoint=True,
    )
    min_new_tokens: int | None = option(
        whole(0),
        "Ban the end-of-sequence token until then.",
        only=_NOT_IN_CHAT_COMMAND,
        field="min_tokens",
        in_checkpoint=True,
    )
    ignore_eos: bool = option(
        SWITCH, "Carry on past an end-of-sequence token.", default=False, only=_NOT_IN_CHAT_COMMAND
    )
    stop: str | Sequence[str] = option(TEXTS, "End before this text.", default=())
    temperature: float | None = option(
        number(0, 1000), "0 is greedy. [default: the model's; else 0, or 1 over HTTP]", in_checkpoint=True
    )
    top_k: int | None = option(whole(-1), "Sample among this many best tokens; 0 or -1 for all.", in_checkpoint=True)
    top_p: float | None = option(
        number(0, 1), "Sample among the best tokens that reach this probability together.", in_checkpoint=True
    )
    min_p: float | None = option(
        number(0, 1), "Sample among tokens at least this likely, relative to the best.", in_checkpoint=True
    )
    seed: int | None = option(whole(), "Makes sampling repeat.")
    repetition_penalty: float | None = option(
        number(0.001, 1000), "Above 1, discourages tokens that the text already has.", in_checkpoint=True
    )
    presence_penalty: float = option(
        number(-2, 2), "Taken from the logit of each token that the reply has.", default=0.0, only=_ROUTES
    )
    frequency_penalty: float = option(
        number(-2, 2), "Taken from a token's logit each time that the reply has it.", default=0.0, only=_ROUTES
    )
    logit_bias: Mapping[int, float] | None = option(
        BIASES, "From token ids to what is added to their logits, -100 to 100.", only=_ROUTES
    )
    no_repeat_ngram_size: int | None = option(
        whole(0), "Never repeat a run of this many tokens.", only=_NOT_IN_CHAT_COMMAND, in_checkpoint=True
    )
    num_beams: int | None = option(whole(1), "Above 1, beam search.", only=_NOT_IN_CHAT_COMMAND, in_checkpoint=True)
    length_penalty: float | None = option(
        number(-10, 10),
        "A beam's score is divided by its length to this power.",
        only=_NOT_IN_CHAT_COMMAND,
        in_checkpoint=True,
    )
    early_stopping: bool | Literal["never"] | None = option(
        one_of(True, False, "never"),
        "When beam search ends, as in transformers.",
        only=_NOT_IN_CHAT_COMMAND,
        in_checkpoint=True,
    )
    decoder_start_token_id: int | None = option(
        whole(0), "An encoder-decoder's first token.", only=["generate"], in_checkpoint=True
    )
    forced_bos_token_id: int | None = option(
        whole(-1), "The first generated token; -1 for none.", only=["generate"], in_checkpoint=True
    )
    forced_eos_token_id: int | None = option(
        whole(-1), "The last token, if the length limit is reached; -1 for none.", only=["generate"], in_checkpoint=True
    )
    echo: bool = option(
        SWITCH, "Start the text, and its log-probabilities, with the prompt.", default=False, only=_PLAIN_PROMPTS
    )
    logprobs: int | None = option(
        whole(0, MAX_LOGPROBS), "Report log-probabilities, as JSON, with this many alternatives.", only=_PLAIN_PROMPTS
    )
    json_schema: Mapping[str, Any] | None = option(
        JSON_OBJECT, "Generate JSON that follows this schema.", only=["generate"], field="response_format"
    )
    choice: str | Sequence[str] = option(
        TEXTS, "Answer with exactly one of these.", default=(), only=_NOT_IN_CHAT_COMMAND, field="guided_choice"
    )
    regex: str | None = option(
        TEXT, "Answer with a match of this regular expression.", only=_NOT_IN_CHAT_COMMAND, field="guided_regex"
    )
    cache_salt: str | None = option(TEXT, CACHE_SALT_HELP, only=_ROUTES)
    raw: bool = option(SWITCH, "Skip the chat template.", default=False, only=["generate"])
    system: str | None = option(TEXT, "A system message for the chat template.", only=["generate", "chat"])
    tools: Sequence[Mapping[str, Any]] | None = option(
        structure(list | tuple, "a list"), "The functions that the model may call.", only=[CHAT_ROUTE]
    )
    tool_choice: str | Mapping[str, Any] | None = option(
        structure(str | Mapping, "text or a dict"),
        "none, auto, required, one function, or allowed_tools.",
        only=[CHAT_ROUTE],
    )
    parallel_tool_calls: bool = option(SWITCH, "Allow several calls in a reply.", default=True, only=[CHAT_ROUTE])
    reasoning_effort: str | None = option(
        one_of(*EFFORTS), "none turns a model's thinking off, and any other on.", only=["generate", "chat", CHAT_ROUTE]
    )
    reasoning_budget: int | None = option(
        whole(0),
        "Close the reasoning after this many tokens, and begin the answer. [default: from the effort, or none]",
        only=["generate", "chat", CHAT_ROUTE],
        field="thinking_token_budget",
    )
    chat_template_kwargs: Mapping[str, Any] | None = option(
        VARIABLES, "Variables for the chat template.", only=[CHAT_ROUTE]
    )
    continue_final_message: bool = option(
        SWITCH, "Go on with the last message, rather than answer it.", default=False, only=[CHAT_ROUTE]
    )
    add_generation_prompt: bool | None = option(
        SWITCH, "Open the assistant's turn. [default: unless a message is continued]", only=[CHAT_ROUTE]
    )
    skip_special_tokens: bool = option(
        SWITCH, "Leave special tokens out of the text.", default=True, only=_NOT_IN_CHAT_COMMAND
    )
    suffix: str | None = option(TEXT, "Fill in the middle, between the prompt and this text.", only=_PLAIN_PROMPTS)
    truncate: bool = option(
        SWITCH, "Cut an encoder-decoder's over-long input, rather than refuse it.", default=False, only=_PLAIN_PROMPTS
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_new_tokens is not None and (self.min_new_tokens or 0) > self.max_new_tokens:
            raise OptionError("min_new_tokens", f"is above the maximum of {self.max_new_tokens}")
        for other in ("json_schema", "regex", "tools", "stop", "echo"):
            if self.choices and getattr(self, other) not in (None, False, (), []):
                raise OptionError("choice", f"does not go with {other}")
        if self.regex is not None and (self.json_schema is not None or self.tools):
            raise OptionError("regex", "does not go with a JSON schema or tools")
        if self.continue_final_message and self.add_generation_prompt:
            raise OptionError("continue_final_message", "does not go with add_generation_prompt")

    @property
    def constraint(self) -> str | None:
        """What may hold the text to a grammar."""
        return self.answer_form or ("tools" if self.tools and self.tool_choice != "none" else None)

    @property
    def answer_form(self) -> str | None:
        """What holds the whole answer to one."""
        if self.json_schema is not None:
            return "a JSON schema"
        if self.regex is not None:
            return "a regular expression"
        return "choices" if self.choices else None

    @property
    def choices(self) -> tuple[str, ...]:
        return as_tuple(self.choice)

    @property
    def stops(self) -> tuple[str, ...]:
        return as_tuple(self.stop)


@dataclass(frozen=True, kw_only=True)
class EmbeddingOptions(Options):
    """None leaves the choice to the model."""

    pooling: str | None = option(
        one_of("cls", "mean", "max", "last"), "[default: the model's; else cls]", only=["embed"]
    )
    normalize: bool | None = option(
        SWITCH, "Scale each vector to length 1. [default: as the model does]", only=["embed"]
    )
    prompt_name: str | None = option(TEXT, "Put one of the model's named prompts, such as query, before each text.")
    dimensions: int | None = option(whole(1), "Keep only the first values of each vector.")
    truncate: bool | None = option(SWITCH, _TRUNCATE)


@dataclass(frozen=True, kw_only=True)
class RerankOptions(Options):
    top_n: int | None = option(whole(1), "Give only this many of the best documents.")
    truncate: bool | None = option(SWITCH, _TRUNCATE)
    instruction: str | None = option(TEXT, "What makes a document relevant; replaces the model's default prompt.")


@dataclass(frozen=True, kw_only=True)
class ClassifyOptions(Options):
    truncate: bool | None = option(SWITCH, _TRUNCATE)

"""The options of loading and of generating, with their ranges. Light enough for `--help` to import."""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pipelines.errors import OptionError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ENCODINGS = ("auto", "float32", "bfloat16", "float16", "q8_0", "q4_0")
STRATEGIES = ("continuous", "naive")
POOLINGS = ("cls", "mean", "max", "last")
MAX_LOGPROBS = 20
MAX_BATCH_SIZE = 65536
BUILD_OPTIONS = (
    *("revision", "weight_path", "quantization_encoding", "serialized_model_path"),
    *("force_download", "verify", "cache_strategy", "devices"),
)
"""Those that decide what a bundle holds; the others are chosen each time it is run."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_IN_A_PATH = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # The other surrogates stand for undecodable bytes.

PathLike = str | os.PathLike[str]
Options = TypeVar("Options", "LoadOptions", "GenerationOptions")


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, whole: bool = False) -> None:
    """None passes."""
    typed = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if value is not None and not (typed and low <= value <= high and abs(value) != math.inf):
        bounds = f" from {low} to {high}" if high < math.inf else f", at least {low}" if low > -math.inf else ""
        raise OptionError(name, f"must be a {'whole ' * whole}number{bounds}, not {value!r}")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value is not None and not (isinstance(value, Hashable) and value in choices):
        raise OptionError(name, f"must be one of {', '.join(map(str, choices))}, not {value!r}")


def check_kind(name: str, value: object, kind: Any, described: str, *, optional: bool = True) -> None:
    if not isinstance(value, kind) and not (optional and value is None):
        raise OptionError(name, f"must be {described}, not {type(value).__name__}")


def check_switch(name: str, value: Any) -> None:
    """A text such as "false" would count as true."""
    if value is not None and not (isinstance(value, Hashable) and value in (True, False)):
        raise OptionError(name, f"must be True or False, not {value!r}")


def checked_path(name: str, value: Any) -> Path:
    check_kind(name, value, str | os.PathLike, "a path", optional=False)
    if _NOT_IN_A_PATH.search(str(value)):
        raise OptionError(name, "holds a character that no path can have")
    return Path(value)


def is_list(value: Any) -> bool:
    """Whether it has items in an order, as a list, a tuple or an array has."""
    indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__") and getattr(value, "ndim", 1) > 0
    return indexed and not isinstance(value, str | bytes | Mapping)


def _check_switches(options: "LoadOptions | GenerationOptions") -> None:
    for field in dataclasses.fields(options):
        if field.type is bool:
            check_switch(field.name, getattr(options, field.name))


def from_keywords(kind: type[Options], keywords: Mapping[str, Any]) -> Options:
    known = [field.name for field in dataclasses.fields(kind)]
    for name in keywords:
        if name not in known:
            raise OptionError(name, f"is not an option; these are: {', '.join(known)}")
    return kind(**{name: value for name, value in keywords.items() if value is not None})


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """None leaves the choice to the model or the machine."""

    revision: str | None = None
    weight_path: PathLike | Sequence[PathLike] = ()
    quantization_encoding: str | None = None
    serialized_model_path: PathLike | None = None
    save_to_serialized_model_path: PathLike | None = None
    force_download: bool = False
    verify: bool = False
    max_length: int | None = None
    max_source_length: int | None = None
    max_batch_size: int = 64
    kv_cache_tokens: int | None = None
    prefix_cache: bool = True
    cache_strategy: Literal["continuous", "naive"] | None = None
    pad_to_multiple_of: int | None = None
    max_num_steps: int | None = None
    speculate: bool = False
    devices: str = "cpu"
    threads: int | None = None

    def __post_init__(self) -> None:
        _check_switches(self)
        check_kind("revision", self.revision, str, "text")
        for path in self.weight_path if is_list(self.weight_path) else [self.weight_path]:  # type: ignore[union-attr]
            checked_path("weight_path", path)
        for name in ("serialized_model_path", "save_to_serialized_model_path"):
            if getattr(self, name) is not None:
                checked_path(name, getattr(self, name))
        check_kind("devices", self.devices, str, "cpu, gpu or gpu:N")
        for name in ("max_length", "max_source_length", "kv_cache_tokens", "max_num_steps", "threads"):
            check_number(name, getattr(self, name), 1, whole=True)
        check_number("max_batch_size", self.max_batch_size, 1, MAX_BATCH_SIZE, whole=True)
        check_number("pad_to_multiple_of", self.pad_to_multiple_of, 1, 4096, whole=True)
        check_choice("quantization_encoding", self.quantization_encoding, ENCODINGS)
        check_choice("cache_strategy", self.cache_strategy, STRATEGIES)
        kind, colon, number = self.devices.partition(":")
        if self.devices != "cpu" and (kind != "gpu" or (colon and not number.isdecimal())):
            raise OptionError("devices", f"must be cpu, gpu or gpu:N, not {self.devices!r}")
        if self.gpu is not None and self.cache_strategy == "continuous":
            raise OptionError("cache_strategy", "continuous runs only on the CPU; a GPU takes naive")

    @property
    def gpu(self) -> int | None:
        return None if self.devices == "cpu" else int(self.devices.partition(":")[2] or 0)

    @property
    def weight_paths(self) -> list[str]:
        paths = [self.weight_path] if isinstance(self.weight_path, str | os.PathLike) else self.weight_path
        return [os.fspath(path) for path in paths]


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """None leaves the choice to the model's generation config."""

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    ignore_eos: bool = False
    stop: str | Sequence[str] = ()
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    no_repeat_ngram_size: int | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    decoder_start_token_id: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None
    echo: bool = False
    logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None
    raw: bool = False
    system: str | None = None
    suffix: str | None = None
    truncate: bool = False

    def __post_init__(self) -> None:
        _check_switches(self)
        for name in ("system", "suffix"):
            check_kind(name, getattr(self, name), str, "text")
        check_kind("json_schema", self.json_schema, Mapping, "a JSON object")
        if not (isinstance(self.logit_bias, list | tuple) and not self.logit_bias):
            check_kind("logit_bias", self.logit_bias, Mapping, "a dict from token ids to numbers")
        for name in ("max_new_tokens", "min_new_tokens", "top_k", "no_repeat_ngram_size", "decoder_start_token_id"):
            check_number(name, getattr(self, name), 0, whole=True)
        for name in ("forced_bos_token_id", "forced_eos_token_id"):
            check_number(name, getattr(self, name), -1, whole=True)
        for name in ("presence_penalty", "frequency_penalty"):
            check_number(name, getattr(self, name), -2, 2)
        check_number("temperature", self.temperature, 0, 1000)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("seed", self.seed, whole=True)
        check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        check_number("num_beams", self.num_beams, 1, whole=True)
        check_number("length_penalty", self.length_penalty, -10, 10)
        check_number("logprobs", self.logprobs, 0, MAX_LOGPROBS, whole=True)
        check_choice("early_stopping", self.early_stopping, (True, False, "never"))
        for bias in (self.logit_bias or {}).values():
            check_kind("logit_bias", bias, numbers.Real, "made of numbers", optional=False)
            check_number("logit_bias", bias, -100, 100)
        if not isinstance(self.stop, Sequence) or not all(isinstance(stop, str) and stop for stop in self.stops):
            raise OptionError("stop", "must be text that is not empty")
        if any(_SURROGATE.search(stop) for stop in self.stops):
            raise OptionError("stop", "is not valid Unicode: it holds a lone surrogate")
        if self.max_new_tokens is not None and (self.min_new_tokens or 0) > self.max_new_tokens:
            raise OptionError("min_new_tokens", f"is above the maximum of {self.max_new_tokens}")

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

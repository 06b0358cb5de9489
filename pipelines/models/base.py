"""What every kind of model has: a bundle, its compiled graphs, a tokenizer and a length limit."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from max import driver

from architectures.backends.backend import CPU
from architectures.config import UNBOUNDED
from architectures.plan import GraphPlan
from architectures.weights.specs import matrix_shapes
from architectures.weights.types import WEIGHT_TYPES
from dataprocessing.tokenizer import Tokenizer
from kvcache.manager import KVCacheManager
from kvcache.params import Capacity
from pipelines.bundle.manifest import TOKENIZER
from pipelines.bundle.resolve import Bundle, chosen_adapter
from pipelines.checkpoints.adapter_files import AdapterFiles
from pipelines.checks import check_number
from pipelines.errors import OptionError, PipelinesError, UnloadedError, user_errors
from pipelines.models.adapters import LoadedAdapter
from pipelines.models.batcher import Batcher
from pipelines.models.compiled import NO_WEIGHTS, CompiledGraphs, Weights
from pipelines.models.cpu import CpuGraphs
from pipelines.models.portable import PortableGraphs
from pipelines.models.towers import Towers
from pipelines.options import LoadOptions
from pipelines.system.processor import has_int16_dots

_LIMIT_OF_LAST_RESORT = 512
_Part = TypeVar("_Part")


@dataclass(frozen=True)
class Allowance:
    """What the host lets a model use."""

    threads: int
    memory: int
    """Bytes that are available now, for its weights and its cache."""
    promised: int = 0
    """Bytes of those into which other models' caches may grow."""


class PipelineModel:
    """Options and memory are checked before `load_model`, which may have to compile."""

    max_length: int
    max_batch_size: int

    def __init__(
        self, bundle: Bundle, options: LoadOptions, allowance: Allowance, tokenizer: Tokenizer | None = None
    ) -> None:
        """A draft is given its model's tokenizer, since reading its own would only delay the start."""
        self.bundle = bundle
        self.options = options
        self.config = bundle.plan.config
        self.towers = Towers(self.config.hidden_size)
        self._graphs: CompiledGraphs | None = None
        self._batcher: Batcher | None = None
        self.kv_params = bundle.plan.body.cache.params.with_cache_type(_cache_type(bundle.plan, options.kv_cache_dtype))
        self.allowance = allowance
        self.long_context = 0 < self.config.short_positions < (options.max_length or 0)
        """Long RoPE is chosen once for all sequences, so that no score depends on the tokens after it."""
        self.spare_memory = allowance.memory - bundle.plan.weight_bytes
        """What is left beside the weights, before any cache takes it."""
        self.cache_bytes = 0
        """What its cache may grow to."""
        self.tokenizer = tokenizer or Tokenizer(
            bundle.weights.path / TOKENIZER,
            bundle.contents.special_tokens,
            truncation_side=bundle.contents.tokenizing.truncation_side,
            split_special_tokens=bundle.contents.tokenizing.split_special_tokens,
        )
        self.chat_template, self.tool_template = bundle.contents.chat_template, bundle.contents.tool_template
        if options.chat_template:
            self.chat_template, self.tool_template = _read_template(Path(options.chat_template).expanduser()), None
        self._adapters: weakref.WeakSet[LoadedAdapter] = weakref.WeakSet()
        files = chosen_adapter(bundle, options)
        self.adapter = self.load_adapter(files) if files else None
        """The one that it was loaded with."""
        if self.template_with(self.adapter) is None:
            self.refuse_options("which has no chat template", "chat_template_kwargs")

    @property
    def graphs(self) -> CompiledGraphs:
        return self._loaded(self._graphs)

    @property
    def batcher(self) -> Batcher:
        return self._loaded(self._batcher)

    @property
    def device(self) -> driver.Device:
        return driver.CPU() if self.options.gpu is None else driver.Accelerator(self.options.gpu)

    def load_model(self, model: Weights = NO_WEIGHTS) -> None:
        """A draft borrows some of the weights of its `model`."""
        self.change_bundle(self.bundle, model)

    def unload(self) -> None:
        """Frees its weights, its towers and its cache, whoever still has the model."""
        self._graphs = self._batcher = None
        self.towers.by_kind.clear()
        self.cache_bytes = 0

    def _loaded(self, part: _Part | None) -> _Part:
        if part is None:
            raise UnloadedError(self.bundle.name)
        return part

    def change_bundle(self, bundle: Bundle, model: Weights = NO_WEIGHTS) -> None:
        """To the same checkpoint in other types. Nothing changes if its graphs cannot be had."""
        if self._adapters and not self.shares_adapters(bundle):
            raise PipelinesError(f"{bundle.name} takes new weights beside an adapter only if it is loaded as float32")
        if bundle.plan.backend == CPU:
            self._graphs = CpuGraphs(bundle, self.allowance.threads, long_context=self.long_context, model=model)
        else:
            row_multiple = self.options.pad_to_multiple_of or 1
            self._graphs = PortableGraphs(bundle, self.device, row_multiple, long_context=self.long_context)
        self.bundle = bundle

    @user_errors()
    def load_adapter(self, files: AdapterFiles) -> LoadedAdapter:
        """It stays in memory for as long as the caller, or a request, has it."""
        adapter = LoadedAdapter(files, self.bundle)
        self._adapters.add(adapter)
        return adapter

    def shares_adapters(self, other: Bundle) -> bool:
        """Whether its adapters fit the same checkpoint in other types."""
        return matrix_shapes(other.plan.tensors) == matrix_shapes(self.bundle.plan.tensors)

    def template_with(self, adapter: LoadedAdapter | None, *, tools: bool = False) -> str | None:
        """The user's chat template comes first, then the adapter's, then the model's."""
        if adapter and not self.options.chat_template and adapter.chat_template not in (None, self.chat_template):
            return adapter.chat_template
        return (tools and self.tool_template) or self.chat_template

    def make_batcher(self, capacity: Capacity, *, prefix_cache: bool = False) -> Batcher:
        """With a cache of its own."""
        cache = KVCacheManager(self.kv_params, capacity, prefix_cache=prefix_cache)
        return Batcher(cache, self.config.position_axes, None if self.options.gpu is None else self.device)

    def length_limit(self, option: str, chosen: int | None, usual: int | None = None) -> int:
        """The chosen limit, or the config's; if that has none, the tokenizer's."""
        trained = self.config.max_positions
        check_number(option, chosen, 1, whole=True)
        if self.config.short_positions and not self.long_context:
            trained = min(trained, self.config.short_positions)
            if chosen and trained < chosen <= self.config.max_positions:
                raise OptionError(option, f"can exceed {trained} only if it does when the model is loaded")
        most = UNBOUNDED if self.config.relative_positions else trained
        if chosen and chosen > most:
            raise OptionError(option, f"is {chosen}, but {self.bundle.name} takes at most {most} tokens")
        if usual is None and not self.config.bounded:
            usual = self.bundle.contents.token_limit or _LIMIT_OF_LAST_RESORT
        return chosen or min(usual or trained, most)

    def checked_ids(self, ids: Iterable[int]) -> list[int]:
        """The kernels read whatever an id points at."""
        if not isinstance(ids, Iterable) or isinstance(ids, str | bytes) or getattr(ids, "ndim", 1) == 0:
            raise PipelinesError(f"expected a list of token ids, not {type(ids).__name__}")
        size, checked = self.config.vocab_size, []
        for token in ids:
            if not (type(token) is int or isinstance(token, np.integer)) or not 0 <= token < size:
                raise PipelinesError(f"token id {token!r} is not in the model's vocabulary (0 to {size - 1})")
            checked.append(int(token))
        return checked

    def refuse_options(self, reason: str, *names: str) -> None:
        for name in names:
            if getattr(self.options, name) != getattr(LoadOptions, name):
                raise OptionError(name, f"does not apply to {self.bundle.name}, {reason}")


def _cache_type(plan: GraphPlan, chosen: str) -> str:
    """Float weights keep float32 arithmetic throughout. So does attention in an int16 encoder, for its 1e-4."""
    if chosen != "auto":
        return chosen
    quantized = {info.dtype for info in plan.tensors.values() if WEIGHT_TYPES[info.dtype].quantized}
    if plan.architecture.kind == "encoder":
        quantized.discard("int16")
    return "int16" if quantized and plan.backend == CPU and has_int16_dots() else "float32"


@user_errors()
def _read_template(path: Path) -> str:
    from dataprocessing.chat import BrokenTemplateError, ChatTemplate
    from dataprocessing.files.decoding import read_text

    source = read_text(path, str(path))
    try:
        names = ChatTemplate(source, {}).names
    except BrokenTemplateError as error:
        raise OptionError("chat_template", f"{path} is broken ({error.fault})") from error
    if "messages" not in names:
        raise OptionError("chat_template", f"{path} is not a Jinja chat template: it never reads the messages")
    return source

"""What every kind of model has: a bundle, its compiled graphs, a tokenizer and a length limit."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from architectures.config import UNBOUNDED
from architectures.strategies.base import Batcher, ModelInputs, Padding
from architectures.weights.specs import matrix_shapes
from dataprocessing.tokenizer import Tokenizer
from kvcache.params import Capacity
from pipelines.bundle.adapter_files import AdapterFiles
from pipelines.bundle.manifest import TOKENIZER
from pipelines.bundle.resolve import Bundle, chosen_adapter
from pipelines.checks import check_number
from pipelines.errors import OptionError, PipelinesError, user_errors
from pipelines.models.compiled import CompiledGraphs
from pipelines.models.logprobs import HeadOutputs
from pipelines.options import LoadOptions

if TYPE_CHECKING:
    from pipelines.models.adapters import LoadedAdapter

_LIMIT_OF_LAST_RESORT = 512


@dataclass(frozen=True)
class Allowance:
    """What the host lets a model use."""

    threads: int
    memory: int
    """Bytes that are available now, for its weights and its cache."""
    promised: int = 0
    """Bytes of those into which other models' caches may grow."""


@dataclass(frozen=True)
class ModelOutputs:
    hidden: np.ndarray
    """The final hidden states, one row for each token of the inputs."""
    head: HeadOutputs | None = None
    """For the rows that the caller chose."""


class PipelineModel:
    """Options and memory are checked before `load_model`, which may have to compile."""

    max_length: int
    max_batch_size: int

    def __init__(self, bundle: Bundle, options: LoadOptions, allowance: Allowance) -> None:
        self.bundle = bundle
        self.options = options
        self.config = bundle.plan.config
        self.strategy = bundle.plan.strategy
        self.kv_params = bundle.plan.body.cache.params.with_cache_type(options.kv_cache_dtype)
        self.allowance = allowance
        self.long_context = 0 < self.config.short_positions < (options.max_length or 0)
        """Long RoPE is chosen once for all sequences, so that no score depends on the tokens after it."""
        self.spare_memory = allowance.memory - bundle.plan.weight_bytes
        """What is left beside the weights, before any cache takes it."""
        self.cache_bytes = 0
        """What its cache may grow to."""
        self.tokenizer = Tokenizer(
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

    def load_model(self) -> None:
        self.change_bundle(self.bundle)

    def change_bundle(self, bundle: Bundle) -> None:
        """To the same checkpoint in other types. Nothing changes if its graphs cannot be had."""
        if self._adapters and not self.shares_adapters(bundle):
            raise PipelinesError(f"{bundle.name} takes new weights beside an adapter only if it is loaded as float32")
        self.graphs = CompiledGraphs(bundle, self.options.gpu, self.allowance.threads, long_context=self.long_context)
        self.bundle = bundle

    @user_errors()
    def load_adapter(self, files: AdapterFiles) -> "LoadedAdapter":
        """It stays in memory for as long as the caller, or a request, has it."""
        from pipelines.models.adapters import LoadedAdapter

        adapter = LoadedAdapter(files, self.bundle)
        self._adapters.add(adapter)
        return adapter

    def shares_adapters(self, other: Bundle) -> bool:
        """Whether its adapters fit the same checkpoint in other types."""
        return matrix_shapes(other.plan.tensors) == matrix_shapes(self.bundle.plan.tensors)

    def template_with(self, adapter: "LoadedAdapter | None", *, tools: bool = False) -> str | None:
        """The user's chat template comes first, then the adapter's, then the model's."""
        if adapter and not self.options.chat_template and adapter.chat_template not in (None, self.chat_template):
            return adapter.chat_template
        return (tools and self.tool_template) or self.chat_template

    def execute(self, inputs: ModelInputs, batcher: Batcher, head_rows: Sequence[int] = ()) -> ModelOutputs:
        """A graph may end with the output head for these rows, which saves a second execution for each token."""
        if batcher.fixed_shape:
            results = self.graphs.replay(batcher, inputs.graph, inputs.arrays)
        else:
            results = self.graphs.run(inputs.graph, inputs.arrays | {"head_rows": np.array(head_rows, np.int32)})
        hidden, head = batcher.collect(inputs, results)
        if head_rows and head:
            return ModelOutputs(hidden, HeadOutputs(*(result.to_numpy() for result in head)))
        return ModelOutputs(hidden)

    @property
    def captures_graphs(self) -> bool:
        return self.options.gpu is not None

    def make_batcher(
        self, capacity: Capacity, *, prefix_cache: bool = False, shape: tuple[int, int] | None = None
    ) -> Batcher:
        """With a cache of its own. On a GPU, one whose batches all fit a `shape` replays a single captured graph."""
        padding = Padding(self.options.pad_to_multiple_of or 1, shape if self.captures_graphs else None)
        gpu = self.options.gpu
        return self.strategy.batcher(self.kv_params, capacity, prefix_cache=prefix_cache, padding=padding, gpu=gpu)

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

"""What every kind of model has: a bundle, its compiled graphs, a tokenizer and a length limit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from architectures.config import UNBOUNDED
from dataprocessing.tokenizer import Tokenizer
from kvcache.naive import NaiveKVCacheManager
from kvcache.paged import PagedKVCacheManager
from pipelines.bundle.manifest import TOKENIZER
from pipelines.bundle.resolve import Bundle
from pipelines.errors import OptionError, PipelinesError
from pipelines.machine import available_memory, human_size
from pipelines.models.batching import Batcher, ModelInputs, PaddedBatcher, RaggedBatcher
from pipelines.models.compiled import CompiledGraphs, check_not_forked
from pipelines.models.logprobs import HeadOutputs
from pipelines.options import LoadOptions, check_number

_LIMIT_OF_LAST_RESORT = 512


@dataclass(frozen=True)
class ModelOutputs:
    hidden: np.ndarray
    """The final hidden states, one row for each token of the inputs."""
    head: HeadOutputs | None = None
    """For the rows that the caller chose."""


class PipelineModel:
    """Subclasses check their options and their memory before `load_model`, which may have to compile."""

    def __init__(self, bundle: Bundle, options: LoadOptions) -> None:
        check_not_forked()
        self.bundle = bundle
        self.options = options
        self.config = bundle.plan.config
        self.kv_params = self.config.kv_params()
        self.spare_memory = self._spare_memory()
        self.tokenizer = Tokenizer(
            bundle.weights.path / TOKENIZER,
            bundle.contents.special_tokens,
            truncation_side=bundle.contents.tokenizing.truncation_side,
            split_special_tokens=bundle.contents.tokenizing.split_special_tokens,
        )

    def load_model(self) -> None:
        self.graphs = CompiledGraphs(self.bundle, self.options)

    def execute(self, inputs: ModelInputs, batcher: Batcher, head_rows: Sequence[int] = ()) -> ModelOutputs:
        """A ragged graph ends with the output head, which saves a second execution for each token."""
        results = self.graphs.run(inputs.graph, {**vars(inputs), "head_rows": np.array(head_rows, np.int32)})
        hidden = batcher.collect(inputs, results)
        if head_rows and isinstance(batcher, RaggedBatcher):
            return ModelOutputs(hidden, HeadOutputs(*(result.to_numpy() for result in results[1:])))
        return ModelOutputs(hidden)

    def make_batcher(self, pages: int, *, prefix_cache: bool = False) -> Batcher:
        """With a cache of its own."""
        if self.bundle.plan.strategy == "naive":
            return PaddedBatcher(NaiveKVCacheManager(self.kv_params, pages), self.options.pad_to_multiple_of or 1)
        return RaggedBatcher(PagedKVCacheManager(self.kv_params, pages, prefix_cache=prefix_cache))

    def length_limit(self, option: str, chosen: int | None, usual: int | None = None) -> int:
        """The chosen limit, or the config's; if that has none, the tokenizer's."""
        trained = self.config.max_positions
        most = UNBOUNDED if self.config.relative_positions else trained
        check_number(option, chosen, 1, whole=True)
        if chosen and chosen > most:
            raise OptionError(option, f"is {chosen}, but {self.bundle.name} takes at most {most} tokens")
        if usual is None and not self.config.bounded:
            usual = self.bundle.contents.token_limit or _LIMIT_OF_LAST_RESORT
        return chosen or min(usual or trained, most)

    def _spare_memory(self) -> int:
        """What is available beside the weights, before they or any cache take it. Refuses weights that do not fit."""
        tensors = self.bundle.plan.tensors.values()
        widened = self.bundle.plan.strategy == "naive"
        weights = sum(4 * info.shape[0] * info.shape[1] if widened else info.size for info in tensors)
        available = available_memory()
        if weights > available:
            raise PipelinesError(
                f"the weights of {self.bundle.name} need {human_size(weights)} of memory, but {human_size(available)} "
                "is available; try --quantization-encoding q8_0 or q4_0"
            )
        return available - weights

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

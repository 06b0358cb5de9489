"""Models that give a state for every token of a whole text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from architectures.bert import BertConfig
from kvcache.params import pages_for
from pipelines.bundle.resolve import Bundle
from pipelines.errors import PipelinesError
from pipelines.models.base import PipelineModel
from pipelines.models.batching import Batcher, Chunks
from pipelines.options import LoadOptions

TOKEN_BUDGET = 1024
"""Tokens in a batch. More would push its activations out of the processor's caches."""


@dataclass(frozen=True)
class Segment:
    tokens: list[int]
    types: list[int] | None = None
    """Which text of a pair each token belongs to."""


def encode(model: PipelineModel, batcher: Batcher, segments: Sequence[Segment]) -> list[np.ndarray]:
    """Each segment's hidden states. The batcher's cache is scratch memory, and has room for them all."""
    chunks = [segment.tokens for segment in segments]
    types: Chunks | None = None
    positions: Chunks | None = None
    config = model.config
    if isinstance(config, BertConfig):
        if config.segment_types > 1:
            types = [segment.types or [0] * len(segment.tokens) for segment in segments]
            if max(map(max, types)) >= config.segment_types:
                raise PipelinesError(f"the tokenizer gives segment ids beyond the model's {config.segment_types}")
        if config.padding_id is not None:
            positions = [_positions_after(config.padding_id, chunk) for chunk in chunks]
    sequences = [batcher.cache.claim() for _ in segments]
    try:
        reserved = [batcher.cache.reserve(each, len(chunk)) for each, chunk in zip(sequences, chunks, strict=True)]
        assert all(reserved)
        inputs = batcher.encoder_inputs(sequences, chunks, types, positions)
        return np.split(model.execute(inputs, batcher).hidden, inputs.row_offsets[1:-1])
    finally:
        for sequence in reversed(sequences):
            batcher.cache.release(sequence)


def _positions_after(padding_id: int, tokens: Sequence[int]) -> list[int]:
    """RoBERTa's numbering, in which a padding token typed in the text takes no position."""
    real = np.array(tokens) != padding_id
    return (np.cumsum(real) * real + padding_id).tolist()


class EncoderModel(PipelineModel):
    def __init__(self, bundle: Bundle, options: LoadOptions) -> None:
        super().__init__(bundle, options)
        generating = ("max_source_length", "kv_cache_tokens", "prefix_cache", "max_num_steps", "speculate")
        self.refuse_options("which does not generate", *generating)
        self.max_length = self.length_limit("max_length", options.max_length, bundle.contents.token_limit)
        self.max_batch_size = options.max_batch_size
        self.load_model()
        self._scratch = self.make_batcher(pages_for(max(TOKEN_BUDGET, self.max_length)) + self.max_batch_size)

    def batch_size(self, lengths: Sequence[int]) -> int:
        """How many of the next segments, of these lengths, go together."""
        totals = np.cumsum(lengths[: self.max_batch_size])
        return max(1, int(np.searchsorted(totals, TOKEN_BUDGET, side="right")))

    def encode(self, segments: Sequence[Segment]) -> list[np.ndarray]:
        """Takes what `batch_size` allows."""
        return encode(self, self._scratch, segments)

"""Models whose task needs a state for every token of a whole text: embedding, reranking and classifying."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvcache.params import Capacity, pages_for
from kvcache.prefix import AnyAdapter
from pipelines.bundle.drafts import find_draft
from pipelines.bundle.resolve import Bundle
from pipelines.models.base import Allowance, PipelineModel
from pipelines.models.compiled import Bucket
from pipelines.options import LoadOptions

TOKEN_BUDGET = 1024
"""Tokens in a batch. More would push its activations out of the processor's caches."""


@dataclass(frozen=True)
class Segment:
    tokens: list[int]
    types: list[int] | None = None
    """Which text of a pair each token belongs to."""
    adapter: AnyAdapter | None = None
    needed: int | None = None
    """If set, only so many of its first hidden states are read, and the others may be left out."""


def encode(model: PipelineModel, bucket: Bucket, segments: Sequence[Segment]) -> list[np.ndarray]:
    """Each segment's hidden states. The bucket has room for them all."""
    batcher = bucket.batcher
    cache = batcher.cache
    chunks = [segment.tokens for segment in segments]
    sequences = [cache.claim(adapter=segment.adapter) for segment in segments]
    try:
        reserved = [cache.reserve(each, len(chunk)) for each, chunk in zip(sequences, chunks, strict=True)]
        assert all(reserved)
        if "encode" in model.bundle.plan.graphs:
            types = [segment.types or [0] * len(segment.tokens) for segment in segments]
            positions = [ids for chunk in chunks if (ids := model.config.position_ids(chunk))]
            inputs = batcher.encoder_inputs(sequences, chunks, types, positions)
            if model.bundle.plan.skips_rows:
                spans = itertools.starmap(range, itertools.pairwise(inputs.row_offsets.tolist()))
                inputs = inputs.keeping([rows[: each.needed] for rows, each in zip(spans, segments, strict=True)])
        else:
            inputs = batcher.decoder_inputs(sequences, chunks)
        return np.split(model.graphs.encode(inputs, bucket), inputs.output_offsets[1:-1])
    finally:
        for sequence in reversed(sequences):
            cache.release(sequence)


class PoolingModel(PipelineModel):
    def __init__(self, bundle: Bundle, options: LoadOptions, allowance: Allowance) -> None:
        super().__init__(bundle, options, allowance)
        of_the_cache = ("kv_cache_tokens", "prefix_cache", "disk_cache")
        of_replies = ("max_source_length", "max_num_steps", "speculate", "chat_template", "chat_template_kwargs")
        self.refuse_options("which does not generate", *of_the_cache, *of_replies, "ignore_setting")
        find_draft(bundle, options)  # Refuses any that is named.
        self.max_length = self.length_limit("max_length", options.max_length, bundle.contents.token_limit)
        self.max_batch_size = options.max_batch_size
        self.load_model()
        pages = pages_for(max(TOKEN_BUDGET, self.max_length)) + self.max_batch_size
        self._batcher = self.make_batcher(Capacity(pages, slots=self.max_batch_size))

    def execute(self, segments: Sequence[Segment]) -> list[np.ndarray]:
        """One segment, or a batch within `TOKEN_BUDGET`."""
        return encode(self, Bucket(self.batcher), segments)

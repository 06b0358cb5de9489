"""Models that generate: decoders, and the decoding half of encoder-decoders."""

import itertools
from collections.abc import Sequence

import numpy as np

from kvcache.manager import CachedSequence, KVCacheManager
from kvcache.params import PAGE_SIZE, pages_for
from pipelines.bundle.resolve import Bundle
from pipelines.errors import PipelinesError
from pipelines.machine import human_size
from pipelines.models.base import ModelOutputs, PipelineModel
from pipelines.models.batching import Batcher, Chunks, ModelInputs
from pipelines.models.context import TextContext
from pipelines.models.logprobs import HeadOutputs, TokenScore, token_scores
from pipelines.options import LoadOptions

HEAD_ROWS = 128
"""Rows of logits held at once."""
SCORING_ROWS = 512
"""Prompt tokens that one call may put through the head, so that echo stalls others no more than a prefill chunk."""
REPORTED_ROWS = 4096
"""Tokens whose scores one call may give. Cached ones cost no arithmetic, but each becomes dozens of objects."""


class DecoderModel(PipelineModel):
    max_source_length = 0

    def __init__(self, bundle: Bundle, options: LoadOptions) -> None:
        super().__init__(bundle, options)
        if bundle.plan.architecture.kind == "decoder":
            self.refuse_options("which has no encoder", "max_source_length")
        self.configure(self.length_limit("max_length", options.max_length), options.max_batch_size)
        self.load_model()

    @property
    def cache(self) -> KVCacheManager:
        return self.batcher.cache

    def configure(self, max_length: int, max_batch_size: int) -> None:
        """Sets the capacity, which is not compiled in, and starts with an empty cache."""
        self.batcher = self.load_kv_manager(self._pool_tokens(max_length, max_batch_size))
        self.max_length, self.max_batch_size = max_length, max_batch_size
        self._single_token_offsets = np.arange(max_batch_size + 1, dtype=np.int32)

    def estimate_kv_cache_size(self, tokens: int) -> int:
        """In bytes. A contiguous cache is there twice while a step makes the next one."""
        return self.kv_params.size_in_bytes(tokens) * (2 if self.bundle.plan.strategy == "naive" else 1)

    def load_kv_manager(self, tokens: int) -> Batcher:
        return self.make_batcher(pages_for(tokens), prefix_cache=self.options.prefix_cache)

    def _pool_tokens(self, max_length: int, max_batch_size: int) -> int:
        """By default, a quarter of spare memory; up to three quarters if one whole sequence needs that."""
        spare = self.spare_memory
        affordable = spare // self.estimate_kv_cache_size(PAGE_SIZE) * PAGE_SIZE
        one = (pages_for(max_length) + pages_for(self.max_source_length)) * PAGE_SIZE
        usual = min(one * max_batch_size, max(affordable // 4, min(one, affordable * 3 // 4)))
        tokens = self.options.kv_cache_tokens or max(usual, PAGE_SIZE)
        if (size := self.estimate_kv_cache_size(tokens)) > spare:
            raise PipelinesError(
                f"a KV cache of {tokens} tokens needs {human_size(size)} of memory, but {human_size(spare)} is "
                f"available beside the weights; free some, or set --kv-cache-tokens to at most {affordable}"
            )
        return tokens

    def prepare_initial_token_inputs(self, sequences: Sequence[CachedSequence], chunks: Chunks) -> ModelInputs:
        return self.batcher.decoder_inputs(sequences, chunks)

    def prepare_next_token_inputs(self, tokens: Sequence[int], previous: ModelInputs) -> ModelInputs:
        """Continues a batch whose pages were reserved beforehand, without asking the scheduler."""
        return self.batcher.next_inputs(previous, tokens, self._single_token_offsets[: len(tokens) + 1])

    def extend(self, inputs: ModelInputs, head_rows: Sequence[int] = ()) -> ModelOutputs:
        """Executes, and extends each sequence's cache by its tokens."""
        outputs = self.execute(inputs, self.batcher, head_rows)
        spans = itertools.pairwise(inputs.row_offsets.tolist())
        for sequence, (start, end) in zip(inputs.sequences, spans, strict=True):
            self.cache.commit(sequence, outputs.hidden[start:end])
        if head_rows and outputs.head is None:
            return ModelOutputs(outputs.hidden, self.output_head(outputs.hidden[np.array(head_rows)]))
        return outputs

    def output_head(self, hidden: np.ndarray) -> HeadOutputs:
        arrays = [result.to_numpy() for result in self.graphs.run("head", {"hidden": hidden})]
        return HeadOutputs(*arrays) if len(arrays) > 1 else HeadOutputs.from_logits(arrays[0])

    def record_scores(self, context: TextContext, head: HeadOutputs, row: int, count: int) -> None:
        """Keeps the scores of the last `count` tokens, which were chosen from these rows on."""
        end = len(context.tokens)
        slots = self.cache.slots(context.held, end - count - 1, end - 1)
        self.cache.scores[slots] = head.scores(np.arange(row, row + count), np.array(context.tokens[-count:]))

    def compute_log_probabilities(
        self, contexts: Sequence[TextContext], top_n: Sequence[int], echo: Sequence[bool]
    ) -> list[list[TokenScore]]:
        """For each sequence, the scores of tokens not reported before; with echo, those of its prompt too.

        They are kept with the pages. Only positions that were never scored, or were scored for another token,
        go through the output head, from the hidden states that are kept there as well.
        """
        results = []
        allowance, reportable = SCORING_ROWS, REPORTED_ROWS
        for context, count, echoes in zip(contexts, top_n, echo, strict=True):
            span = context.scorable(echoes)[: max(reportable, 1)]
            where = self.cache.slots(context.held, span.start - 1, span.stop - 1)
            slots = np.arange(where.start, where.stop) if isinstance(where, slice) else where
            tokens = np.array(context.tokens[span.start : span.stop], np.int32)
            missing = np.flatnonzero(self.cache.scores["token"][slots] != tokens)
            if len(missing) > allowance:
                slots, missing = slots[: missing[allowance]], missing[:allowance]
            allowance -= len(missing)
            reportable -= len(slots)
            for first in range(0, len(missing), HEAD_ROWS):
                rows = missing[first : first + HEAD_ROWS]
                head = self.output_head(self.cache.hidden[slots[rows]])
                self.cache.scores[slots[rows]] = head.scores(np.arange(len(rows)), tokens[rows])
            context.scored = span.start + len(slots)
            results.append(token_scores(self.cache.scores[slots], count))
        return results


class Seq2SeqModel(DecoderModel):
    """The encoder runs once for a source, and leaves each layer's cross-attention keys and values in pages."""

    def configure(self, max_length: int, max_batch_size: int) -> None:
        self.max_source_length = self.length_limit("max_source_length", self.options.max_source_length)
        super().configure(max_length, max_batch_size)

    def encode(self, sources: Sequence[CachedSequence], tokens: Chunks) -> None:
        self.extend(self.batcher.encoder_inputs(sources, tokens, None, None))

"""Models that generate: decoders, and the decoding half of encoder-decoders."""

import itertools
from collections.abc import Sequence

import numpy as np

from dataprocessing.tokenizer import Tokenizer
from kvcache.groups import CachedSequence
from kvcache.manager import KVCacheManager
from kvcache.params import PAGE_SIZE, Capacity, pages_for
from pipelines.bundle.resolve import Bundle
from pipelines.errors import PipelinesError
from pipelines.models.base import Allowance, PipelineModel
from pipelines.models.batcher import Batcher, Chunks, ModelInputs
from pipelines.models.capacity import most_pages, usual_capacity, usual_slots
from pipelines.models.compiled import Greedy, GreedyRun, ModelOutputs
from pipelines.models.context import TextContext
from pipelines.models.logprobs import HeadOutputs, TokenScore, token_scores
from pipelines.options import LoadOptions
from pipelines.system.memory import human_size

HEAD_ROWS = 128
"""Rows of logits held at once."""
SCORING_ROWS = 512
"""Prompt tokens that one call may put through the head, so that echo stalls others no more than a prefill chunk."""
REPORTED_ROWS = 4096
"""Tokens whose scores one call may give. Cached ones cost no arithmetic, but each becomes dozens of objects."""


class DecoderModel(PipelineModel):
    max_source_length = 0

    def __init__(
        self, bundle: Bundle, options: LoadOptions, allowance: Allowance, tokenizer: Tokenizer | None = None
    ) -> None:
        super().__init__(bundle, options, allowance, tokenizer)
        if bundle.plan.architecture.kind == "decoder":
            self.refuse_options("which has no encoder", "max_source_length")
        self.configure(self.length_limit("max_length", options.max_length), options.max_batch_size)

    @property
    def cache(self) -> KVCacheManager:
        return self.batcher.cache

    def configure(self, max_length: int, max_batch_size: int) -> None:
        """Sets the capacity, which is not compiled in, and starts with an empty cache."""
        capacity = self._capacity(max_length, max_batch_size)
        self._batcher = self.load_kv_manager(capacity)
        self.cache_bytes = self.estimate_kv_cache_size(capacity)
        self.max_length, self.max_batch_size = max_length, max_batch_size
        self._single_token_offsets = np.arange(max_batch_size + 1, dtype=np.int32)

    def estimate_kv_cache_size(self, capacity: Capacity) -> int:
        """In bytes."""
        return self.kv_params.size_in_bytes(capacity)

    def load_kv_manager(self, capacity: Capacity) -> Batcher:
        return self.make_batcher(capacity, prefix_cache=self.options.prefix_cache)

    def _capacity(self, max_length: int, max_batch_size: int) -> Capacity:
        room = {"max_batch_size": max_batch_size, "spare": self.spare_memory, "promised": self.allowance.promised}
        if self.options.kv_cache_tokens:
            pages = pages_for(self.options.kv_cache_tokens)
            capacity = Capacity(pages, slots=usual_slots(self.kv_params, sequence_pages=pages, **room))
        else:
            pages = pages_for(max_length) + pages_for(self.max_source_length)
            capacity = usual_capacity(self.kv_params, sequence_pages=pages, **room)
        size, spare = self.estimate_kv_cache_size(capacity), self.spare_memory
        if size <= spare:
            return capacity
        affordable = most_pages(
            lambda pages: self.estimate_kv_cache_size(Capacity(pages, slots=capacity.slots)), spare, spare
        )
        raise PipelinesError(
            f"a KV cache of {self.options.kv_cache_tokens or PAGE_SIZE} tokens needs {human_size(size)} of memory, "
            f"but {human_size(spare)} is available beside the weights; "
            f"free some, or set --kv-cache-tokens to at most {affordable * PAGE_SIZE}"
        )

    def prepare_initial_token_inputs(
        self, sequences: Sequence[CachedSequence], chunks: Chunks, sources: Sequence[CachedSequence] = ()
    ) -> ModelInputs:
        return self.batcher.decoder_inputs(sequences, chunks, sources)

    def prepare_next_token_inputs(self, tokens: Sequence[int], previous: ModelInputs, passes: int = 1) -> ModelInputs:
        """Continues a batch whose pages were reserved beforehand, without asking the scheduler."""
        return self.batcher.next_inputs(previous, tokens, self._single_token_offsets[: len(tokens) + 1], passes)

    def execute(self, inputs: ModelInputs, head_rows: Sequence[int] = (), needed: Sequence[int] = ()) -> ModelOutputs:
        """Runs one forward pass, and extends each sequence's cache by its tokens.

        Where the plan `skips_rows`, only so many of each sequence's last hidden states may be `needed`: at least
        one, and all that go through the head.
        """
        if needed:
            ends = inputs.row_offsets[1:].tolist()
            inputs = inputs.keeping([range(end - count, end) for end, count in zip(ends, needed, strict=True)])
            head_rows = inputs.arrays["needed_rows"].searchsorted(head_rows).tolist()
        outputs = self.graphs.forward(inputs, head_rows)
        cache, spans = self.cache, itertools.pairwise(inputs.output_offsets.tolist())
        for sequence, chunk, (start, end) in zip(inputs.sequences, inputs.chunks, spans, strict=True):
            cache.commit(sequence, chunk, outputs.hidden[start:end])
        return outputs

    def execute_greedily(self, inputs: ModelInputs, greedy: Greedy) -> GreedyRun:
        """As `execute`, for the passes of `CompiledGraphs.run_greedily`."""
        run = self.graphs.run_greedily(inputs, greedy)
        for row, (sequence, first) in enumerate(zip(inputs.sequences, inputs.chunks, strict=True)):
            self.cache.commit(sequence, [*first, *run.tokens[:, row].tolist()], run.hidden[:, row])
        return run

    def record_scores(self, context: TextContext, head: HeadOutputs, row: int, count: int) -> None:
        """Keeps the scores of the last `count` tokens, which were chosen from these rows on."""
        end = len(context.tokens)
        kept = self.cache.rows(context.held, end - count - 1, end - 1)
        self.cache.scores[kept] = head.scores(np.arange(row, row + count), np.array(context.tokens[-count:]))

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
            where = self.cache.rows(context.held, span.start - 1, span.stop - 1)
            kept = np.arange(where.start, where.stop) if isinstance(where, slice) else where
            tokens = np.array(context.tokens[span.start : span.stop], np.int32)
            missing = np.flatnonzero(self.cache.scores["token"][kept] != tokens)
            if len(missing) > allowance:
                kept, missing = kept[: missing[allowance]], missing[:allowance]
            allowance -= len(missing)
            reportable -= len(kept)
            for first in range(0, len(missing), HEAD_ROWS):
                rows = missing[first : first + HEAD_ROWS]
                head = self.graphs.head(self.cache.hidden[kept[rows]])
                self.cache.scores[kept[rows]] = head.scores(np.arange(len(rows)), tokens[rows])
            context.scored = span.start + len(kept)
            results.append(token_scores(self.cache.scores[kept], count))
        return results


class Seq2SeqModel(DecoderModel):
    """The encoder runs once for a source, and leaves each layer's cross-attention keys and values in pages."""

    def configure(self, max_length: int, max_batch_size: int) -> None:
        self.max_source_length = self.length_limit("max_source_length", self.options.max_source_length)
        super().configure(max_length, max_batch_size)

    def encode(self, sources: Sequence[CachedSequence], tokens: Chunks) -> None:
        self.execute(self.batcher.encoder_inputs(sources, tokens))

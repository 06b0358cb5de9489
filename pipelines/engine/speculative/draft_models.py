"""The forward passes of a draft model: a cheaper one, whose guesses the full one then checks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from kvcache.groups import UNLIMITED, CachedSequence
from kvcache.params import PREFILL_CHUNK
from pipelines.bundle.drafts import is_copy
from pipelines.bundle.resolve import Bundle
from pipelines.engine.speculative.rescoring import rescore
from pipelines.models.batcher import NO_ADAPTERS, ModelInputs
from pipelines.models.context import TextContext
from pipelines.models.cpu import CpuGraphs
from pipelines.models.decoder import DecoderModel
from pipelines.models.logprobs import HeadOutputs
from pipelines.options import LoadOptions

NextPass = Callable[[Sequence[int]], HeadOutputs]
"""Takes one more token for each sequence."""


class DraftModel(ABC):
    def __init__(self, model: DecoderModel, bundle: Bundle) -> None:
        self.model = model
        self.share = bundle.weight_bytes / model.bundle.weight_bytes
        """The size of its weights, over the model's."""

    def most_steps(self, sequences: int) -> int:
        """The passes that it has room for, for so many sequences at once."""
        return UNLIMITED

    @abstractmethod
    def reset(self) -> None:
        """Follows the model's `configure`."""

    @abstractmethod
    def prepare(self, contexts: Sequence[TextContext], steps: int) -> list[TextContext]:
        """Those for which it can now run this many passes. The model has room reserved for them."""

    @abstractmethod
    def begin(self, contexts: Sequence[TextContext]) -> tuple[HeadOutputs, NextPass]:
        """Runs the first pass. Each pass gives a row for each sequence."""

    def finish(self) -> None:  # noqa: B027
        """After the last pass."""


class QuantizedDraft(DraftModel):
    """Reads the model's keys and values, so it needs no prefill. The check overwrites those that it adds.

    The check could not undo what it does to recurrent state, so there it works on forks of the sequences.
    """

    def __init__(self, model: DecoderModel, bundle: Bundle) -> None:
        super().__init__(model, bundle)
        self._graphs = CpuGraphs(bundle, model.allowance.threads, long_context=model.long_context)
        self._bundle = bundle
        self.reset()

    def reset(self) -> None:
        self._forks: dict[TextContext, CachedSequence] = {}
        self._takes_adapters = self.model.shares_adapters(self._bundle)  # New weights may have other pieces.

    def prepare(self, contexts: Sequence[TextContext], steps: int) -> list[TextContext]:
        cache = self.model.cache
        if not cache.slot_groups:
            return list(contexts)
        for context in contexts:
            fork = cache.fork(context.held)
            if cache.reserve(fork, steps):
                self._forks[context] = fork
            else:
                cache.release(fork)
        return list(self._forks)

    def finish(self) -> None:
        while self._forks:
            self.model.cache.release(self._forks.popitem()[1])

    def begin(self, contexts: Sequence[TextContext]) -> tuple[HeadOutputs, NextPass]:
        last_tokens = [context.tokens[-1:] for context in contexts]
        sequences = [self._forks.get(context, context.held) for context in contexts]
        inputs = self.model.prepare_initial_token_inputs(sequences, last_tokens)
        rows = np.arange(len(contexts), dtype=np.int32)
        arrays = inputs.arrays | {"head_rows": rows}
        if not self._takes_adapters:
            arrays["adapters"] = NO_ADAPTERS  # It only guesses worse.
        execute = self._graphs.prepare(inputs.graph, arrays)

        def run() -> HeadOutputs:
            hidden, *head = (result.to_numpy() for result in execute())
            return rescore(HeadOutputs(*head), hidden, self.model)

        def next_pass(tokens: Sequence[int]) -> HeadOutputs:
            inputs.advance(tokens)
            return run()

        return run(), next_pass


class SeparateDraft(DraftModel):
    """Another model, with a cache of its own. It reads a prompt only once the reply has begun."""

    def __init__(self, model: DecoderModel, own: DecoderModel) -> None:
        super().__init__(model, own.bundle)
        self._own = own
        self._held: dict[TextContext, CachedSequence] = {}
        self._known: dict[TextContext, int] = {}  # How many of its tokens were no guesses

    def reset(self) -> None:
        config = self._own.config
        longest = (not self._own.long_context and config.short_positions) or config.max_positions
        self._own.configure(min(self.model.max_length, longest), self.model.max_batch_size)
        self._held, self._known = {}, {}

    def most_steps(self, sequences: int) -> int:
        """With recurrent state, each takes a slot."""
        groups = self._own.cache.slot_groups.values()
        return min((max(group.pool.size // sequences, 1) for group in groups), default=UNLIMITED)

    def prepare(self, contexts: Sequence[TextContext], steps: int) -> list[TextContext]:
        cache = self._own.cache
        contexts = [context for context in contexts if self._can_read(context, steps)]
        for context in [each for each in self._held if each.cache is None]:  # Ended, or preempted
            sequence = self._without_wrong_guesses(context)
            del self._known[context], self._held[context]
            cache.publish(sequence)
            cache.release(sequence)
        ready, budget = [], PREFILL_CHUNK
        for context in contexts:
            sequence = self._without_wrong_guesses(context)
            missing = len(context.tokens) - sequence.length
            if missing > 2:  # After guesses that all held, the first pass takes two tokens.
                chunk = context.tokens[sequence.length : -1][:budget]
                if not chunk or not cache.reserve(sequence, len(chunk)):
                    continue
                cache.plan_checkpoints(sequence, len(chunk))
                self._own.execute(self._own.prepare_initial_token_inputs([sequence], [chunk]))
                cache.slide_windows(sequence)
                self._known[context] = sequence.length
                budget -= len(chunk)
                missing -= len(chunk)
            guessed = range(len(context.tokens), len(context.tokens) + steps - 1)  # Where a wrong guess may follow
            has_room = missing <= 2 and cache.reserve(sequence, missing + steps)
            if has_room and cache.keep_states(sequence, guessed) == len(guessed):
                ready.append(context)
        return ready

    def begin(self, contexts: Sequence[TextContext]) -> tuple[HeadOutputs, NextPass]:
        own, sequences = self._own, [self._held[context] for context in contexts]
        chunks = [context.tokens[self._held[context].length :] for context in contexts]
        inputs = own.prepare_initial_token_inputs(sequences, chunks)
        self._known |= {context: len(context.tokens) for context in contexts}

        def next_pass(tokens: Sequence[int]) -> HeadOutputs:
            nonlocal inputs
            inputs = own.prepare_next_token_inputs(tokens, inputs)
            return self._run(inputs)

        return self._run(inputs), next_pass

    def _run(self, inputs: ModelInputs) -> HeadOutputs:
        head = self._own.execute(inputs, (inputs.row_offsets[1:] - 1).tolist()).head
        assert head is not None
        lacking = self.model.config.vocab_size - head.logits.shape[1]
        if lacking > 0:  # Options may name any of the model's tokens.
            return replace(head, logits=np.pad(head.logits, ((0, 0), (0, lacking)), constant_values=-np.inf))
        return head

    def _can_read(self, context: TextContext, steps: int) -> bool:
        unread = context.tokens[self._known.get(context, 0) :]
        fits = len(context.tokens) + steps <= self._own.max_length
        return fits and not context.held.media and max(unread, default=0) < self._own.config.vocab_size

    def _without_wrong_guesses(self, context: TextContext) -> CachedSequence:
        cache, tokens = self._own.cache, context.tokens
        if context not in self._held:
            self._held[context] = cache.claim(tokens[:-1], caller=context.held.caller)
            self._known[context] = self._held[context].length
        sequence = self._held[context]
        end = min(sequence.length, len(tokens) - 1)
        first_wrong = next((i for i in range(self._known[context], end) if sequence.tokens[i] != tokens[i]), end)
        self._known[context] = cache.rewind(sequence, first_wrong)
        cache.slide_windows(sequence)
        return sequence


def load_draft(model: DecoderModel, bundle: Bundle) -> DraftModel:
    if is_copy(bundle, model.bundle):
        return QuantizedDraft(model, bundle)
    options = LoadOptions(
        max_length=min(model.max_length, bundle.plan.config.max_positions),
        max_batch_size=model.max_batch_size,
        kv_cache_dtype=model.options.kv_cache_dtype,
        prefix_cache=model.options.prefix_cache,
    )
    own = DecoderModel(bundle, options, replace(model.allowance, memory=model.spare_memory - model.cache_bytes))
    own.load_model()
    return SeparateDraft(model, own)

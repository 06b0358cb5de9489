"""The drafts that have a cache of their own. They read a prompt only once the reply has begun."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kvcache.groups import UNLIMITED, CachedSequence
from kvcache.params import PREFILL_CHUNK
from pipelines.engine.speculative.draft import Draft
from pipelines.models.batcher import ModelInputs
from pipelines.models.compiled import Greedy, GreedyRun
from pipelines.models.context import TextContext
from pipelines.models.decoder import DecoderModel

_MOST_UNREAD = 16
"""Tokens that a round's first pass takes. More are read beforehand, as a prompt is."""


class SeparateDraft(Draft):
    """A smaller model."""

    def __init__(self, model: DecoderModel, own: DecoderModel) -> None:
        super().__init__(model, own.bundle)
        self._own = own
        self._held: dict[TextContext, CachedSequence] = {}
        self._known: dict[TextContext, int] = {}  # How many of its tokens were no guesses

    @property
    def cache_bytes(self) -> int:
        return self._own.cache_bytes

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
            sequence, tokens = self._without_wrong_guesses(context), self._tokens(context)
            if len(tokens) - sequence.length > _MOST_UNREAD:
                chunk = tokens[sequence.length : -1][:budget]
                if not chunk or not cache.reserve(sequence, len(chunk)):
                    continue
                cache.plan_checkpoints(sequence, len(chunk))
                self._own.execute(self._inputs_for([context], [chunk]))
                cache.slide_windows(sequence)
                self._known[context] = sequence.length
                budget -= len(chunk)
            unread = len(tokens) - sequence.length
            guessed = range(len(tokens), len(tokens) + steps - 1)  # Where a wrong guess may follow
            has_room = unread <= _MOST_UNREAD and cache.reserve(sequence, unread + steps)
            if has_room and cache.keep_states(sequence, guessed) == len(guessed):
                ready.append(context)
        return ready

    def begin(self, contexts: Sequence[TextContext], panels: np.ndarray, greedy: Greedy) -> GreedyRun:
        chunks = [self._tokens(context)[self._held[context].length :] for context in contexts]
        for context, chunk in zip(contexts, chunks, strict=True):
            self._known[context] = self._held[context].length + len(chunk)
        return self._run(self._inputs_for(contexts, chunks).having(head_panels=panels), greedy)

    def go_on(self, tokens: Sequence[int], greedy: Greedy) -> GreedyRun:
        inputs = self._own.prepare_next_token_inputs(tokens, self._inputs, self._last.passes)
        return self._run(inputs.having(states=self._last.hidden[-1]), greedy)

    def _run(self, inputs: ModelInputs, greedy: Greedy) -> GreedyRun:
        # Only here can each pass be told where to copy recurrent state.
        if inputs.row_offsets[-1] > len(inputs.sequences) or self._own.cache.slot_groups:
            last_rows = inputs.row_offsets[1:] - 1
            outputs = self._own.execute(inputs, last_rows.tolist())
            assert outputs.head is not None
            run = GreedyRun.of_one_pass(outputs.hidden[last_rows], outputs.head)
        else:
            run = self._own.execute_greedily(inputs, greedy)
        self._inputs, self._last = inputs, run
        lacking = self.model.config.vocab_size - run.head.logits.shape[1]
        if lacking <= 0:
            return run
        logits = np.pad(run.head.logits, ((0, 0), (0, lacking)), constant_values=-np.inf)  # Options may name any token.
        return replace(run, head=replace(run.head, logits=logits))

    def _tokens(self, context: TextContext) -> list[int]:
        """Those that it reads."""
        return context.tokens

    def _inputs_for(self, contexts: Sequence[TextContext], chunks: list[list[int]]) -> ModelInputs:
        return self._own.prepare_initial_token_inputs([self._held[context] for context in contexts], chunks)

    def _right_length(self, context: TextContext, end: int) -> int:
        """How much of its sequence is as it would be had it known the tokens, up to this end."""
        held, tokens = self._held[context].tokens, context.tokens
        return next((i for i in range(self._known[context], end) if held[i] != tokens[i]), end)

    def _can_read(self, context: TextContext, steps: int) -> bool:
        unread = context.tokens[self._known.get(context, 0) :]
        fits = len(context.tokens) + steps <= self._own.max_length
        return fits and not context.held.media and max(unread, default=0) < self._own.config.vocab_size

    def _without_wrong_guesses(self, context: TextContext) -> CachedSequence:
        cache, tokens = self._own.cache, self._tokens(context)
        if context not in self._held:
            self._held[context] = cache.claim(tokens[:-1], caller=context.held.caller)
            self._known[context] = self._held[context].length
        sequence = self._held[context]
        self._known[context] = cache.rewind(
            sequence, self._right_length(context, min(sequence.length, len(tokens) - 1))
        )
        cache.slide_windows(sequence)
        return sequence


class MtpDraft(SeparateDraft):
    """Qwen3.5's layer for multi-token prediction. Position i has the model's state there, and the token after it."""

    def _tokens(self, context: TextContext) -> list[int]:
        return context.tokens[1:]

    def _inputs_for(self, contexts: Sequence[TextContext], chunks: list[list[int]]) -> ModelInputs:
        states = []
        for context, chunk in zip(contexts, chunks, strict=True):
            start = self._held[context].length
            states.append(self._states(context, start, start + len(chunk)))
        return super()._inputs_for(contexts, chunks).having(states=np.concatenate(states))

    def _right_length(self, context: TextContext, end: int) -> int:
        """Even a guess that held was read with the draft's own state, and the model's is better."""
        return min(self._known[context], end)

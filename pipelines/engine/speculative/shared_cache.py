"""The drafts that read the model's keys and values, and so need no prefill and no cache."""

from collections.abc import Sequence

import numpy as np

from kvcache.groups import CachedSequence
from pipelines.bundle.resolve import Bundle
from pipelines.engine.speculative.draft import Draft
from pipelines.models.batcher import NO_ADAPTERS, ModelInputs
from pipelines.models.compiled import CompiledGraphs, Greedy, GreedyRun
from pipelines.models.context import TextContext
from pipelines.models.decoder import DecoderModel


class _SharingDraft(Draft):
    def __init__(self, model: DecoderModel, bundle: Bundle, graphs: CompiledGraphs) -> None:
        super().__init__(model, bundle)
        self._bundle, self._graphs = bundle, graphs
        self.reset()

    def _run(self, inputs: ModelInputs, greedy: Greedy) -> GreedyRun:
        self._inputs, self._last = inputs, self._graphs.run_greedily(inputs, greedy)
        return self._last


class QuantizedDraft(_SharingDraft):
    """A copy of the model. The check overwrites the keys and values that it adds.

    The check could not undo what it does to recurrent state, so there it works on forks of the sequences.
    """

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

    def begin(self, contexts: Sequence[TextContext], panels: np.ndarray, greedy: Greedy) -> GreedyRun:
        sequences = [self._forks.get(context, context.held) for context in contexts]
        inputs = self.model.prepare_initial_token_inputs(sequences, [context.tokens[-1:] for context in contexts])
        adapters = inputs.arrays["adapters"] if self._takes_adapters else NO_ADAPTERS  # It only guesses worse.
        return self._run(inputs.having(head_panels=panels, adapters=adapters), greedy)

    def go_on(self, tokens: Sequence[int], greedy: Greedy) -> GreedyRun:
        return self._run(self.model.prepare_next_token_inputs(tokens, self._inputs, self._last.passes), greedy)

    def finish(self) -> None:
        super().finish()
        while self._forks:
            self.model.cache.release(self._forks.popitem()[1])


class AssistantDraft(_SharingDraft):
    """Gemma 4's. It writes nothing, and only its states carry its earlier guesses."""

    def begin(self, contexts: Sequence[TextContext], panels: np.ndarray, greedy: Greedy) -> GreedyRun:
        sequences = [context.held for context in contexts]
        inputs = self.model.prepare_initial_token_inputs(sequences, [context.tokens[-1:] for context in contexts])
        states = np.concatenate([self._states(context, context.cached - 1, context.cached) for context in contexts])
        cached = inputs.arrays["lengths"] - 1
        return self._run(inputs.having(states=states, lengths=cached, head_panels=panels, adapters=NO_ADAPTERS), greedy)

    def go_on(self, tokens: Sequence[int], greedy: Greedy) -> GreedyRun:
        return self._run(self._inputs.having(tokens=np.array(tokens, np.int32), states=self._last.hidden[-1]), greedy)

"""A sequence that its caller feeds by hand, between the model's steps."""

import functools
import weakref

import numpy as np

from kvcache.groups import CachedSequence
from kvcache.manager import KVCacheManager
from kvcache.params import PREFILL_CHUNK
from kvcache.prefix import AnyAdapter, Caller
from pipelines.checks import check_number
from pipelines.errors import PipelinesError
from pipelines.models.decoder import HEAD_ROWS
from pipelines.runtime.generator import HostedGenerator


class OpenSequence:
    """Holds pages until it is emptied or dropped. A reset of the model's cache empties it."""

    def __init__(self, hosted: HostedGenerator, adapter: AnyAdapter | None) -> None:
        self._hosted, self._adapter = hosted, adapter
        self._cache: weakref.ref[KVCacheManager] | None = None
        self._tokens: list[int] = []  # After a rewind the cache may hold fewer, and the rest are computed again.

    def tokens(self) -> list[int]:
        with self._hosted.between_steps():
            self._held()
            return list(self._tokens)

    def forward(self, ids: list[int], start: int | None, *, all_logits: bool) -> tuple[np.ndarray, np.ndarray]:
        """The logits, and the hidden states of all these tokens. If it fails, the sequence keeps its tokens."""
        model = self._hosted.model
        with self._hosted.between_steps():
            held = self._held()
            check_number("start", start, 0, len(self._tokens), whole=True)
            first = len(self._tokens) if start is None else start
            tokens = self._tokens[:first] + ids
            if len(tokens) > model.max_length:
                raise PipelinesError(f"{len(tokens)} tokens do not fit the context of {model.max_length}")
            model.cache.rewind(held, min(first, held.length))
            try:
                self._compute(held, tokens)
            except BaseException:  # Ctrl-C too: the cache must hold nothing but a prefix of the old tokens.
                model.cache.recover(held, min(first, held.length))
                raise
            self._tokens = tokens
            hidden = model.cache.hidden[model.cache.rows(held, first, held.length)].copy()
            rows = hidden if all_logits else hidden[-1:]
            logits = [model.graphs.head(rows[at : at + HEAD_ROWS]).logits for at in range(0, len(rows), HEAD_ROWS)]
            return np.concatenate(logits), hidden

    def clear(self) -> None:
        with self._hosted.between_steps():
            self._hosted.model.cache.release(self._held())
            self._tokens = []

    def _compute(self, held: CachedSequence, tokens: list[int]) -> None:
        """Extends the cached sequence to these tokens. Windows slide before each chunk, so a short rewind is free."""
        model, count = self._hosted.model, len(tokens) - held.length
        if count > 1:  # A prompt, and not a token of the caller's loop
            model.cache.mark_end(held, len(tokens))
        while chunk := tokens[held.length : held.length + PREFILL_CHUNK]:
            model.cache.slide_windows(held)
            if not model.cache.reserve_ahead(held, len(tokens) - held.length):
                raise PipelinesError(f"the KV cache has no room for {count} more tokens; close other sequences")
            # A checkpoint for each token of a loop would push all others out.
            model.cache.plan_checkpoints(held, len(chunk), [len(tokens)] if count > 1 else [])
            model.execute(model.prepare_initial_token_inputs([held], [chunk]))
            model.cache.publish(held, goes_on=True)

    def _held(self) -> CachedSequence:
        cache = self._hosted.model.cache
        if self._cache is None or self._cache() is not cache:
            self._cache = weakref.ref(cache)
            self._tokens = []
            self._sequence = cache.claim(adapter=self._adapter, caller=Caller())
            weakref.finalize(
                self, self._hosted.clean_up_later, functools.partial(_release, self._cache, self._sequence)
            )
        return self._sequence


def _release(reference: "weakref.ref[KVCacheManager]", sequence: CachedSequence) -> None:
    if cache := reference():
        cache.release(sequence)

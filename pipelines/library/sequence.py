"""One sequence's cache, for people who write their own loops."""

import functools
import weakref
from collections import abc
from dataclasses import dataclass

import numpy as np

from kvcache.groups import CachedSequence
from kvcache.manager import KVCacheManager
from kvcache.params import PREFILL_CHUNK
from kvcache.prefix import AnyAdapter, Caller
from pipelines.checks import check_number, check_switch
from pipelines.errors import PipelinesError
from pipelines.models.decoder import HEAD_ROWS
from pipelines.runtime.generator import HostedGenerator


@dataclass(frozen=True)
class ForwardResult:
    logits: np.ndarray
    """[tokens, vocabulary], or one row for the last token."""
    hidden_states: np.ndarray | None
    """[tokens, hidden]: after the final norm, as the output head takes them."""


class Sequence:
    """Made by `LanguageModel.sequence`. Holds pages of the model's cache until it is closed or dropped."""

    def __init__(self, hosted: HostedGenerator, adapter: AnyAdapter | None) -> None:
        self._hosted, self._adapter = hosted, adapter
        self._cache: weakref.ref[KVCacheManager] | None = None
        self._tokens: list[int] = []  # After a rewind the cache may hold fewer, and the rest are computed again.

    @property
    def token_ids(self) -> list[int]:
        """The tokens whose keys and values are held. A reset of the model's cache empties them."""
        with self._hosted.between_steps():
            self._held()
            return list(self._tokens)

    def forward(
        self,
        token_ids: abc.Sequence[int],
        *,
        start: int | None = None,
        all_logits: bool = False,
        hidden_states: bool = False,
    ) -> ForwardResult:
        """Runs tokens from position `start`, the end by default. An earlier one rewinds the sequence first.

        If it fails, the sequence keeps its tokens.
        """
        model = self._hosted.model
        ids = model.checked_ids(token_ids)
        check_switch("all_logits", all_logits)
        check_switch("hidden_states", hidden_states)
        if not ids:
            raise PipelinesError("forward needs at least one token")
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
            return ForwardResult(np.concatenate(logits), hidden if hidden_states else None)

    def close(self) -> None:
        """Empties the sequence and gives its pages back."""
        with self._hosted.between_steps():
            if self._hosted.is_loaded:
                self._hosted.model.cache.release(self._held())
            self._tokens = []

    def __enter__(self) -> "Sequence":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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

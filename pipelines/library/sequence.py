"""One sequence's cache, for people who write their own loops."""

import weakref
from collections import abc
from dataclasses import dataclass

import numpy as np

from kvcache.manager import CachedSequence, KVCacheManager
from pipelines.engine.scheduler import TOKEN_BUDGET
from pipelines.errors import PipelinesError
from pipelines.library.driver import Driver
from pipelines.models.decoder import HEAD_ROWS
from pipelines.options import check_number, check_switch


@dataclass(frozen=True)
class ForwardResult:
    logits: np.ndarray
    """[tokens, vocabulary], or one row for the last token."""
    hidden_states: np.ndarray | None
    """[tokens, hidden]: after the final norm, as the output head takes them."""


class Sequence:
    """Made by `LanguageModel.sequence`. Holds pages of the model's cache until it is closed or dropped."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._cache: weakref.ref[KVCacheManager] | None = None
        self._tokens: list[int] = []

    @property
    def token_ids(self) -> list[int]:
        """The tokens whose keys and values are held. A reset of the model's cache empties them."""
        with self._driver.exclusive():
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
        """Runs tokens from position `start`, the end by default. An earlier one rewinds the sequence first."""
        model = self._driver.model
        ids = model.checked_ids(token_ids)
        check_switch("all_logits", all_logits)
        check_switch("hidden_states", hidden_states)
        if not ids:
            raise PipelinesError("forward needs at least one token")
        with self._driver.exclusive():
            held = self._held()
            check_number("start", start, 0, held.length, whole=True)
            first = held.length if start is None else start
            if first + len(ids) > model.max_length:
                raise PipelinesError(f"{first + len(ids)} tokens do not fit the context of {model.max_length}")
            if not model.cache.can_rewrite(held, first, len(ids)):
                raise PipelinesError(f"the KV cache has no room for {len(ids)} more tokens; close other sequences")
            model.cache.rewind(held, first)
            del self._tokens[first:]
            reserved = model.cache.reserve(held, len(ids))
            assert reserved
            for at in range(0, len(ids), TOKEN_BUDGET):
                chunk = ids[at : at + TOKEN_BUDGET]
                model.extend(model.prepare_initial_token_inputs([held], [chunk]))
                self._tokens += chunk
            model.cache.publish(held, self._tokens)
            hidden = model.cache.hidden[model.cache.slots(held, first, held.length)].copy()
            rows = hidden if all_logits else hidden[-1:]
            logits = [model.output_head(rows[at : at + HEAD_ROWS]).logits for at in range(0, len(rows), HEAD_ROWS)]
            return ForwardResult(np.concatenate(logits), hidden if hidden_states else None)

    def close(self) -> None:
        """Empties the sequence and gives its pages back."""
        with self._driver.exclusive():
            self._driver.model.cache.rewind(self._held(), 0)
            self._tokens = []

    def __enter__(self) -> "Sequence":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _held(self) -> CachedSequence:
        cache = self._driver.model.cache
        if self._cache is None or self._cache() is not cache:
            self._cache, self._tokens, self._sequence = weakref.ref(cache), [], cache.claim()
            weakref.finalize(self, self._driver.drop_sequence, self._cache, self._sequence)
        return self._sequence

"""One sequence's cache, for people who write their own loops."""

from collections import abc
from dataclasses import dataclass

import numpy as np

from kvcache.prefix import AnyAdapter
from pipelines.checks import check_switch
from pipelines.errors import PipelinesError
from pipelines.runtime.generator import HostedGenerator
from pipelines.runtime.sequences import OpenSequence


@dataclass(frozen=True)
class ForwardResult:
    logits: np.ndarray
    """[tokens, vocabulary], or one row for the last token."""
    hidden_states: np.ndarray | None
    """[tokens, hidden]: after the final norm, as the output head takes them."""


class Sequence:
    """Made by `LanguageModel.sequence`. Holds pages of the model's cache until it is closed or dropped."""

    def __init__(self, hosted: HostedGenerator, adapter: AnyAdapter | None) -> None:
        self._model = hosted.model
        self._open = OpenSequence(hosted, adapter)

    @property
    def token_ids(self) -> list[int]:
        """The tokens whose keys and values are held. A reset of the model's cache empties them."""
        return self._open.tokens()

    def forward(
        self,
        token_ids: abc.Sequence[int],
        *,
        start: int | None = None,
        all_logits: bool = False,
        hidden_states: bool = False,
    ) -> ForwardResult:
        """Runs tokens from position `start`, the end by default. An earlier one rewinds the sequence first."""
        ids = self._model.checked_ids(token_ids)
        check_switch("all_logits", all_logits)
        check_switch("hidden_states", hidden_states)
        if not ids:
            raise PipelinesError("forward needs at least one token")
        logits, hidden = self._open.forward(ids, start, all_logits=all_logits)
        return ForwardResult(logits, hidden if hidden_states else None)

    def close(self) -> None:
        """Empties the sequence and gives its pages back."""
        self._open.clear()

    def __enter__(self) -> "Sequence":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""The part of the vocabulary that a draft scores. A whole head would be most of a small draft's work.

A head is read in panels of 32 tokens. Half of a shortlist is the first panels, since a vocabulary mostly starts with
its commonest tokens. The other half is those that the sequence has used or the model has considered most recently,
which follows the text into any language.
"""

from collections.abc import Sequence

import numpy as np

from architectures.weights.specs import PANEL, TensorInfo

_SHARE_OF_MODEL = 0.02
"""Of the model's weights, that a draft's head may read. With more, the time outweighs the further guesses that hold."""
_FEWEST_PANELS = 768


def shortlist_size(head: TensorInfo, model_bytes: int) -> int:
    """In panels."""
    panels, panel_bytes = head.stored_shape
    return min(max(int(_SHARE_OF_MODEL * model_bytes / panel_bytes), _FEWEST_PANELS), panels)


class Shortlist:
    """One sequence's."""

    def __init__(self, panels: int, size: int) -> None:
        self._size = size
        self._last_use = -np.arange(panels)  # As the length of the text then. Of unused ones, the first count most.
        self._length = 0

    def note(self, tokens: Sequence[int], candidates: np.ndarray | None = None) -> None:
        """Takes the text so far, and the tokens that the model ranked highest for its last places."""
        new = np.array(tokens[self._length :], np.intp)
        self._last_use.put(new // PANEL, np.arange(self._length, len(tokens)) + 1, mode="clip")
        self._length = len(tokens)
        if candidates is not None:
            self._last_use.put(candidates // PANEL, self._length, mode="clip")

    def panels(self) -> np.ndarray:
        """In no order."""
        first, recent = self._size // 2, self._size - self._size // 2
        return np.concatenate([np.arange(first), first + np.argpartition(self._last_use[first:], -recent)[-recent:]])


def joined(shortlists: Sequence[Shortlist]) -> np.ndarray:
    """The panels of a batch, in order."""
    return np.unique(np.concatenate([each.panels() for each in shortlists])).astype(np.int32)

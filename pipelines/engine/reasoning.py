"""Closes a reply's reasoning once it has spent its budget."""

import codecs
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvcache.groups import UNLIMITED

if TYPE_CHECKING:
    from dataprocessing.replies.channels import ChannelSplitter
    from dataprocessing.replies.sections import Splitter

_REOPENING = 3
"""Fewer tokens than gpt-oss takes to go from an answer back to reasoning."""
_LONGEST_CHARACTER = 4
"""Bytes, and so at most tokens."""


@dataclass(frozen=True)
class ReasoningBudget:
    tokens: int
    """That the model may choose within its reasoning."""
    closing: Sequence[int]
    final_closing: Sequence[int]
    """For a model that has begun to reason again."""
    closing_marker: Sequence[int]
    """Its token, if it is a single one."""
    new_splitter: "Callable[[], Splitter | ChannelSplitter]"
    piece: Callable[[int], bytes]
    """What a token adds to the reply's text."""


class ReasoningLimit:
    """Follows one reply, as its parser will."""

    def __init__(self, budget: ReasoningBudget, prompt_length: int) -> None:
        self._budget, self._left = budget, budget.tokens
        self._splitter = budget.new_splitter()
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._seen = prompt_length
        self._closing = budget.closing
        self._forced: deque[int] = deque()
        self._closed_at = -1

    def free_tokens(self, tokens: Sequence[int]) -> int:
        """How many may follow these before one could have to be forced."""
        self._follow(tokens)
        if self._forced or self.banned(tokens):
            return 0
        if not self._splitter.may_reason:
            return UNLIMITED
        return max(self._left, _REOPENING if self._splitter.section == "answer" else 0)

    def forced(self, tokens: Sequence[int]) -> int | None:
        """The token that must follow these, if any. A character that has begun is finished first."""
        self._follow(tokens)
        is_mid_character = bool(self._characters.getstate()[0]) and self._left > -_LONGEST_CHARACTER
        if not self._forced and self._splitter.section == "reasoning" and self._left <= 0 and not is_mid_character:
            self._forced.extend(self._closing)
            self._closing, self._closed_at = self._budget.final_closing, len(tokens) + len(self._closing)
        return self._forced.popleft() if self._forced else None

    def banned(self, tokens: Sequence[int]) -> Sequence[int]:
        """A model that was cut short very early would begin its answer by closing the reasoning again."""
        return self._budget.closing_marker if len(tokens) == self._closed_at else ()

    def _follow(self, tokens: Sequence[int]) -> None:
        for token in tokens[self._seen :]:
            if self._splitter.may_reason:
                self._splitter.push(self._characters.decode(self._budget.piece(token)))
                self._left -= self._splitter.section == "reasoning"
        self._seen = len(tokens)

"""What an engine is asked for, with every choice made and checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from kvcache.media import Media
from kvcache.prefix import AnyAdapter, Caller
from pipelines.engine.reasoning import ReasoningBudget
from pipelines.engine.sampling import Sampling
from pipelines.models.pooling import Segment

if TYPE_CHECKING:
    from dataprocessing.replies.parser import ReplyParser
    from pipelines.grammar.validation import ReplyCheck


@dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    """To generate from one prompt, or to score it."""

    tokens: list[int]
    """The prompt; for an encoder-decoder, what its decoder starts with."""
    source: list[int] = field(default_factory=list)
    media: Sequence[Media] = ()
    """Their placeholders are in the source, if there is one, and otherwise in the prompt."""
    adapter: AnyAdapter | None = None
    caller: Caller = field(default_factory=Caller)
    sampling: Sampling
    logprobs: int | None = None
    echo: list[bytes] | None = None
    """With echo, what each prompt token adds to the text."""
    starts_text: bool = False
    """The reply is a text of its own, as in a chat, and does not continue the prompt."""
    new_parser: "Callable[[], ReplyParser] | None" = None
    """For a reply that may have reasoning or tool calls."""
    reasoning: ReasoningBudget | None = None
    check: "ReplyCheck | None" = None
    visible_ids: frozenset[int] = frozenset()
    """The special tokens that show in the text."""
    choices: tuple[str, ...] = ()
    """If any, a reply that is none of them is an error."""
    ignored: tuple[str, ...] = ()
    """The options that the chat template had no use for."""
    place_of: Callable[[int], str] | None = None
    """For the log: where in the conversation a token lies, in words that quote nothing of it."""

    @property
    def prompt_tokens(self) -> int:
        return len(self.source or self.tokens)


@dataclass(frozen=True, eq=False)
class PoolingRequest:
    """To reduce one text, or one pair, to a vector."""

    windows: list[Segment]
    """An engine takes requests of one window; `LongTexts` makes those."""
    head: Callable[[np.ndarray], np.ndarray]
    """From a window's token states to its vector. A score is a vector of one value."""
    merge: Callable[[np.ndarray], np.ndarray]
    """From the vectors of several windows to the text's."""
    truncated: bool
    caller: Caller

    @property
    def prompt_tokens(self) -> int:
        return sum(len(window.tokens) for window in self.windows)


AnyRequest = Request | PoolingRequest

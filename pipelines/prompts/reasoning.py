"""How much a model reasons: an effort in its template's own terms, or a budget of tokens."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from dataprocessing.chat import ChatTemplate, RefusedMessagesError
from dataprocessing.replies.channels import splitter_for
from dataprocessing.replies.formats import FINAL_HEADERS
from dataprocessing.replies.sections import Markup
from dataprocessing.tokenizer import Tokenizer
from pipelines.engine.reasoning import ReasoningBudget
from pipelines.options import EFFORTS

SWITCH, EFFORT = "enable_thinking", "reasoning_effort"
BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}
"""Tokens, for an effort that a template cannot tell from the next higher one."""
_THREE_EFFORTS = ("low", "medium", "high")
"""gpt-oss knows only these, though its template passes on any."""
_QUESTION = [{"role": "user", "content": "?"}]


class Efforts:
    def __init__(self, template: ChatTemplate, *, has_channels: bool) -> None:
        self._template, self._has_channels = template, has_channels

    def variables(self, effort: str | None) -> Mapping[str, Any]:
        if effort is None:
            return {}
        if effort == "none" and SWITCH in self._template.names:  # Such a template may know only the other efforts.
            return {SWITCH: False}
        return {SWITCH: effort != "none", EFFORT: self._nearest(effort)}

    def budget(self, effort: str | None) -> int | None:
        if effort not in BUDGETS:
            return None
        own, higher = (self._prompts.get(self._nearest(each)) for each in EFFORTS[EFFORTS.index(effort) :][:2])
        return BUDGETS[effort] if own == higher else None

    def _nearest(self, effort: str) -> str:
        """Of those that the template takes; between two, the higher."""
        taken = [each for each in reversed(self._prompts) if each != "none" or effort == "none"]
        return min(taken, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)), default=effort)

    @functools.cached_property
    def _prompts(self) -> dict[str, str]:
        """What the template makes of each effort that it does not refuse."""
        prompts = {}
        for effort in _THREE_EFFORTS if self._has_channels else EFFORTS:
            with contextlib.suppress(RefusedMessagesError):
                prompts[effort] = self._template.render(_QUESTION, variables={SWITCH: effort != "none", EFFORT: effort})
        return prompts


def budget_for(tokens: int, markup: Markup, tokenizer: Tokenizer) -> ReasoningBudget:
    """What leads up to the closing's last token counts as reasoning, so it comes out of the budget."""
    assert markup.thinking
    before, after = markup.thinking.spacing
    markers = {marker: number for marker in markup.markers if (number := tokenizer.token_id(marker)) is not None}

    def ids(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    def piece(token: int) -> bytes:
        return b"" if tokenizer.is_special(token) and token not in markers.values() else tokenizer.piece(token)

    closing = before + markup.thinking.closing
    final = FINAL_HEADERS[0] if markup.has_channels else ""
    return ReasoningBudget(
        tokens - (len(ids(closing)) - 1),
        ids(closing + after + ("" if markup.calls else final)),
        ids(closing + after + final),
        [markers[markup.thinking.closing]] if markup.thinking.closing in markers else [],
        functools.partial(splitter_for, markup),
        piece,
    )

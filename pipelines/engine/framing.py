"""From a text or a pair to the tokens that a pooling model takes: framed as it was trained, and cut to its limit."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from dataprocessing.tokenizer import Excerpt, check_text
from pipelines.bundle.manifest import Embedding
from pipelines.errors import ContextLengthError, PipelinesError, user_errors
from pipelines.models.base import PipelineModel
from pipelines.models.pooling import Segment

if TYPE_CHECKING:
    from dataprocessing.chat import ChatTemplate

_ROLES = {1: ("user",), 2: ("query", "document")}
"""Those that sentence-transformers gives a text, and a pair."""
_FILLERS = (("first filler", "second filler"), ("1", "2"))
"""Two pairs of texts that end in different tokens."""


class Framed(NamedTuple):
    segment: Segment
    truncated: bool


class Framer:
    """For one call's texts. They share a prompt, and often the first text of a pair, which is tokenized once."""

    def __init__(self, model: PipelineModel, recipe: Embedding, prompt: str, limit: int, *, truncate: bool) -> None:
        self._model, self._recipe, self._prompt = model, recipe, prompt
        self._limit, self._truncate = limit, truncate
        self._first_excerpt = functools.lru_cache(1)(self._excerpt)
        self._ending = functools.cache(self._find_ending)

    @functools.cached_property
    def unpooled(self) -> int:
        """How many of a text's first tokens its pooling leaves out."""
        if not self._prompt or self._recipe.pool_prompt or self._recipe.messages:
            return 0
        ids = self._model.tokenizer.encode(self._prompt)
        return len(ids) - self._model.tokenizer.is_special(ids[-1])

    @user_errors()
    def frame(self, *texts: str, second_limit: int | None = None) -> Framed:
        """A text or a pair. The second text is first cut to its own limit, which counts as no truncation."""
        for text in texts:
            check_text(text)
        if second_limit is not None and second_limit >= self._limit:
            second_limit = None
        if self._recipe.messages:
            return self._as_messages(texts, second_limit)
        excerpts = [self._first_excerpt(self._prompt + texts[0])]
        for text in texts[1:]:
            kept = self._excerpt(text, second_limit)
            excerpts.append(replace(kept, length=len(kept.encoding), whole=True) if second_limit else kept)
        encoding, length = self._model.tokenizer.framed(excerpts, self._limit)
        self._check_length(length, truncate=self._truncate, exact=all(excerpt.whole for excerpt in excerpts))
        return Framed(self._segment(encoding.ids, encoding.type_ids), length > self._limit)

    def frame_ids(self, ids: Sequence[int]) -> Framed:
        if self._prompt:
            raise PipelinesError(f"the prompt {self._prompt!r} can be put before text, but not before token ids")
        checked = self._model.checked_ids(ids)
        self._check_length(len(checked), truncate=False)
        return Framed(Segment(checked), truncated=False)

    def _as_messages(self, texts: Sequence[str], second_limit: int | None) -> Framed:
        if second_limit:
            kept = self._excerpt(texts[1], second_limit)
            if kept.length > second_limit:
                texts = texts[0], self._model.tokenizer.decode(kept.encoding.ids)
        ending = self._ending(len(texts))
        excerpt = self._excerpt(self._rendered(texts))
        self._check_length(excerpt.length, truncate=self._truncate, exact=excerpt.whole)
        ids, truncated = excerpt.encoding.ids, excerpt.length > self._limit
        if truncated:  # The model reads its answer from the last token, so a cut spares the template's end.
            if len(ending) >= len(ids):
                raise PipelinesError(f"a limit of {self._limit} tokens leaves no room beside the chat template")
            ids[len(ids) - len(ending) :] = ending
        return Framed(self._segment(ids, []), truncated)

    def _find_ending(self, count: int) -> list[int]:
        """The tokens that follow so many texts, whatever they say."""
        renderings = [self._rendered(texts[:count]) for texts in _FILLERS]
        if not all(text in renderings[0] for text in _FILLERS[0][:count]):
            raise PipelinesError(f"the model's chat template drops messages of the roles {', '.join(_ROLES[count])}")
        one, other = (self._model.tokenizer.encode(text, add_special_tokens=False)[::-1] for text in renderings)
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
        return [token for token, _ in shared][::-1]

    def _rendered(self, texts: Sequence[str]) -> str:
        turns = [("system", self._prompt)] if self._prompt else []
        turns += zip(_ROLES[len(texts)], texts, strict=True)
        is_flat = self._recipe.messages == "flat"
        messages = [
            {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]} for role, text in turns
        ]
        return self._template.render(messages, opens_reply=self._recipe.opens_reply)

    @functools.cached_property
    def _template(self) -> "ChatTemplate":
        from dataprocessing.chat import ChatTemplate

        return ChatTemplate(self._model.bundle.contents.chat_template or "", self._model.tokenizer.special_tokens)

    def _excerpt(self, text: str, limit: int | None = None) -> Excerpt:
        return self._model.tokenizer.excerpt(text, limit or self._limit)

    def _segment(self, ids: list[int], types: list[int]) -> Segment:
        config = self._model.config
        if not ids:
            raise PipelinesError("a text has no tokens")
        while config.score_head and len(ids) > 1 and ids[-1] == config.score_head.skipped_id:
            ids.pop()
        if not types or config.segment_count < 2 or not self._model.bundle.contents.tokenizing.segment_ids:
            return Segment(self._model.checked_ids(ids))
        if max(types) >= config.segment_count:
            raise PipelinesError(f"the tokenizer gives segment ids beyond the model's {config.segment_count}")
        return Segment(self._model.checked_ids(ids), types)

    def _check_length(self, length: int, *, truncate: bool, exact: bool = True) -> None:
        if not length:
            raise PipelinesError("a text has no tokens")
        if length > self._limit and not truncate:
            size = f"has {length} tokens" if exact else "is too long to be read whole"
            raise ContextLengthError(f"a text {size}; the model takes {self._limit} tokens", self._limit)

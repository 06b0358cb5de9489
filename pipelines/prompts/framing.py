"""From a text or a pair to the tokens that a pooling model takes: framed as in training, and within its limit."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from dataprocessing.control_tokens import ControlTokens
from dataprocessing.long_texts import Measured
from dataprocessing.tokenizer import Excerpt, check_text, readable_bytes
from pipelines.checkpoints.contents import Embedding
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
    windows: list[Segment]
    """One, unless the text is too long for that."""
    lengths: list[int]
    """How many of the text's tokens each window has."""
    truncated: bool = False


class Framer:
    """For one call's texts. They share a prompt, and often the first text of a pair, which is tokenized once.

    A text past the limit becomes several windows; with `truncate` true it is cut, and with false it is refused.
    So is one whose windows have more than `most_tokens` together.
    """

    def __init__(
        self,
        model: PipelineModel,
        recipe: Embedding,
        prompt: str,
        limit: int,
        *,
        truncate: bool | None,
        most_tokens: int | None = None,
    ) -> None:
        self._model, self._recipe, self._prompt = model, recipe, prompt
        self._limit, self._truncate, self._most_tokens = limit, truncate, most_tokens
        self._refuses = truncate is not None and not truncate
        self._first_excerpt = functools.lru_cache(1)(self._excerpt)
        self._measured = functools.lru_cache(2)(functools.partial(Measured.of, model.tokenizer))
        self._ending = functools.cache(self._find_ending)
        self._room = functools.cache(self._find_room)

    @functools.cached_property
    def unpooled(self) -> int:
        """How many of a text's first tokens its pooling leaves out."""
        if not self._prompt or self._recipe.pool_prompt or self._recipe.messages:
            return 0
        ids = self._model.tokenizer.encode(self._prompt)
        return len(ids) - self._model.tokenizer.is_special(ids[-1])

    @user_errors()
    def frame(self, *texts: str, second_limit: int | None = None, overlaps: bool = False) -> Framed:
        """A text or a pair. The second text is first cut to its own limit, which counts as no truncation.

        A cross-encoder overlooks what stands late in a long window. So with `overlaps`, one full window is followed by
        windows of half the size, each of which starts in the middle of the one before.
        """
        for text in texts:
            check_text(text)
        segment, is_cut = self._first_window(texts, second_limit)
        if not is_cut or self._truncate:
            return Framed([segment], [len(segment.tokens)], is_cut)
        if second_limit and len(second := self._measured(texts[1])) > second_limit:
            texts = texts[0], second.between(0, second_limit)
        framed = Framed([segment], [len(segment.tokens)]) if overlaps else Framed([], [])
        total = 0
        for window, length in self._windows(texts, self._room(len(texts)), overlaps=overlaps):
            total += len(window.tokens)
            if self._most_tokens and total > self._most_tokens:
                raise PipelinesError(f"an input takes more than {self._most_tokens} tokens; split it, or set truncate")
            framed.windows.append(window)
            framed.lengths.append(length)
        return framed

    def _first_window(self, texts: Sequence[str], second_limit: int | None = None) -> tuple[Segment, bool]:
        """With whether that leaves anything out."""
        if second_limit is not None and second_limit >= self._limit:
            second_limit = None
        if self._recipe.messages:
            return self._as_messages(texts, second_limit)
        excerpts = [self._first_excerpt(self._prompt + texts[0])]
        for text in texts[1:]:
            kept = self._excerpt(text, second_limit)
            excerpts.append(replace(kept, length=len(kept.encoding), whole=True) if second_limit else kept)
        encoding, length = self._model.tokenizer.framed(excerpts, self._limit)
        self._check_length(length, exact=all(excerpt.whole for excerpt in excerpts))
        return self._segment(encoding.ids, encoding.type_ids), length > self._limit

    def _windows(self, texts: Sequence[str], room: int, *, overlaps: bool) -> Iterator[tuple[Segment, int]]:
        if room < 2 * len(texts):
            raise PipelinesError(f"a limit of {self._limit} tokens leaves no room beside the model's prompt")
        for parts, length in _divided([self._measured(text) for text in texts], room, overlaps=overlaps):
            segment, is_cut = self._first_window(parts)
            if is_cut:  # On its own, a part may take more tokens than it did within the text.
                yield from self._windows(parts, room // 2, overlaps=False)
            else:
                yield segment, length

    def _find_room(self, count: int) -> int:
        """For so many texts' own tokens."""
        frame, _ = self._first_window(["a"] * count)
        return self._limit - len(frame.tokens) + count

    def frame_ids(self, ids: Sequence[int]) -> Framed:
        if self._prompt:
            raise PipelinesError(f"the prompt {self._prompt!r} can be put before text, but not before token ids")
        checked = self._model.checked_ids(ids)
        self._check_length(len(checked), must_fit=True)
        return Framed([Segment(checked)], [len(checked)])

    def _as_messages(self, texts: Sequence[str], second_limit: int | None) -> tuple[Segment, bool]:
        if second_limit:
            kept = self._excerpt(texts[1], second_limit)
            if kept.length > second_limit:
                texts = texts[0], self._model.tokenizer.decode(kept.encoding.ids)
        ending = self._ending(len(texts))
        tokenizer, control = self._model.tokenizer, self._control_tokens
        marked = self._rendered(control.as_text(texts))
        if control.is_plain(marked):
            excerpt = self._excerpt(marked)
            ids, length, is_whole = excerpt.encoding.ids, excerpt.length, excerpt.whole
        else:
            readable = tokenizer.kept(marked, readable_bytes(self._limit))
            ids, is_whole = control.encode(readable), len(readable) == len(marked)
            ids, length = tokenizer.kept(ids, self._limit), len(ids) if is_whole else self._limit + 1
        self._check_length(length, exact=is_whole)
        truncated = length > self._limit
        if truncated:  # The model reads its answer from the last token, so a cut spares the template's end.
            if len(ending) >= len(ids):
                raise PipelinesError(f"a limit of {self._limit} tokens leaves no room beside the chat template")
            ids[len(ids) - len(ending) :] = ending
        return self._segment(ids, []), truncated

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

    @functools.cached_property
    def _control_tokens(self) -> ControlTokens:
        return ControlTokens(self._model.tokenizer, self._model.bundle.contents.chat_template or "")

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

    def _check_length(self, length: int, *, exact: bool = True, must_fit: bool = False) -> None:
        if not length:
            raise PipelinesError("a text has no tokens")
        if length > self._limit and (must_fit or self._refuses):
            size = f"has {length} tokens" if exact else "is too long to be read whole"
            raise ContextLengthError(f"a text {size}; the model takes {self._limit} tokens", self._limit)


def _divided(texts: Sequence[Measured], room: int, *, overlaps: bool) -> Iterator[tuple[list[str], int]]:
    """The texts of each window, and their tokens. The shorter of a pair is whole in each, if it leaves enough room."""
    longer = max(texts, key=len)
    repeated = sum(map(len, texts)) - len(longer)
    if repeated <= room * 3 // 4:
        size = room - repeated
        windows = longer.windows(size // 2, size // 4) if overlaps and size >= 4 else longer.windows(size)
        for part, length in windows:
            yield [part if text is longer else text.text for text in texts], length
        return
    # Every part of one with every part of the other would take quadratic time, so they advance together.
    halves = [list(text.windows(room // 2)) for text in texts]
    count = max(map(len, halves))
    for number in range(count):
        parts = [each[number * len(each) // count] for each in halves]
        yield [part for part, _ in parts], sum(length for _, length in parts)

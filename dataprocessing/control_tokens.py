"""Keeps a user's text from spelling the tokens with which a chat template marks turns, calls and reasoning.

Before rendering, a mark is put into each such spelling. Whatever control token is whole in the rendered prompt is
then the template's own. The marks are taken out again as the prompt is tokenized.
"""

import functools
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import tokenizers

from dataprocessing.tokenizer import Tokenizer, check_text

_MARK, _ALIAS = (f"{secrets.randbits(96):029}" for _ in range(2))
"""Digits pass through a template's filters, such as `tojson` and `upper`, and nobody can guess these."""
_BETWEEN_BARS = re.compile(r"<[|｜].+[|｜]>")
_TAG = r"<[^<>\[\s]*>|\[[^<\[\]\s]*\]"
_CUT_OUT = re.compile(r"""(?:replace|split|partition)\(\s*(['"])(.+?)\1""")
"""A text that a template takes out of a message."""


def unmarked(text: str) -> str:
    return text.replace(_MARK, "")


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """The longest that matches. With no texts, nothing matches."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class ControlTokens:
    """A tokenizer's special tokens, and those of its other added ones that are a template's markup."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.backend.get_added_tokens_decoder()
        self._ids = {
            token.content: number
            for number, token in self._added.items()
            if (token.special and not tokenizer.backend.encode_special_tokens)
            or (not token.special and _is_markup(token.content, template))
        }
        self._whole = _any_of(self._ids)
        # A template may add the brackets itself, as in `<KEY>`.
        self._pattern = _any_of([*self._ids, *(name[1:-1] for name in self._ids if _BETWEEN_BARS.fullmatch(name))])
        self._beginnings = {name[:end] for name in self._ids for end in range(1, len(name)) if not name[0].isalnum()}
        self._template = template
        cut_out = (found[2].replace("\\n", "\n") for found in _CUT_OUT.finditer(template))
        self._editable = _any_of([*cut_out, *re.findall(_TAG, template)])
        self._openings = re.compile(f"{_TAG}|{_any_of({each[0] for each in self._beginnings}).pattern}")
        self._longest = max(map(len, self._ids), default=0)
        is_normalized = any(self._added[number].normalized for number in self._ids.values())
        self._has_other_spellings = is_normalized and tokenizer.backend.normalizer is not None

    def as_text(self, value: Any, *, markup: Collection[str] = ()) -> Any:
        """A copy of a text, or of a structure of them, in which no control token but this markup is whole."""
        if isinstance(value, Mapping):
            return {self.as_text(key): self.as_text(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.as_text(each) for each in value]
        if not isinstance(value, str):
            return value
        if self._editable.search(value):  # What the template cuts out might stand between a token's halves.
            value = self._openings.sub(self._opening_as_text, value)
        text = self._pattern.sub(lambda found: found[0] if found[0] in markup else _broken(found[0]), value)
        kept = text.rstrip()
        if any(kept[-count:] in self._beginnings for count in range(1, min(self._longest, len(kept) + 1))):
            return kept + _MARK + text[len(kept) :]  # Whatever the template puts next might finish it.
        return text

    def _opening_as_text(self, found: re.Match[str]) -> str:
        """A tag that the template looks for stays whole."""
        text = found[0]
        is_kept = len(text) > 1 and (text in self._ids or text in self._template)
        return text if is_kept else text[0] + _MARK + text[1:]

    def is_plain(self, prompt: str) -> bool:
        """Whether the tokenizer's own rule is right for it."""
        return _MARK not in prompt and not self._has_other_spellings

    def encode(self, prompt: str) -> list[int]:
        """The ids of what a template rendered."""
        if self.is_plain(prompt):
            return self._tokenizer.encode(prompt, add_special_tokens=False)
        check_text(unmarked(prompt))
        aliased, original_ids = self._aliased
        text = unmarked(self._whole.sub(lambda found: _alias(self._ids[found[0]]), prompt))
        ids = []
        for number in aliased.encode_batch_fast([text], add_special_tokens=False)[0].ids:
            ids += [original_ids[number]] if number in original_ids else self._as_plain_ids(number)
        return ids

    @functools.cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The same model, with other names for the control tokens; and the original ids of its added tokens."""
        backend = self._tokenizer.backend
        aliased = tokenizers.Tokenizer(backend.model)
        for part in ("normalizer", "pre_tokenizer"):
            if step := getattr(backend, part):
                setattr(aliased, part, step)
        kept = {
            number: token for number, token in self._added.items() if token.content in self._ids or not token.special
        }
        names = {
            number: _alias(number) if token.content in self._ids else token.content for number, token in kept.items()
        }
        settings = ("single_word", "lstrip", "rstrip", "normalized")
        aliased.add_tokens(
            [tokenizers.AddedToken(names[i], **{key: getattr(kept[i], key) for key in settings}) for i in names]
        )
        new_ids = {token.content: number for number, token in aliased.get_added_tokens_decoder().items()}
        return aliased, {new_ids[name]: number for number, name in names.items()}

    def _as_plain_ids(self, number: int) -> list[int]:
        """A SentencePiece model may have a control token among its own pieces."""
        model, token = self._tokenizer.backend.model, self._added.get(number)
        if (
            token is None
            or token.content not in self._ids
            or token.content == self._tokenizer.special_tokens.get("unk_token")
        ):
            return [number]
        return [piece.id for character in token.content for piece in model.tokenize(character)]


def _is_markup(token: str, template: str) -> bool:
    """Added tokens may also be ordinary text, such as runs of spaces and HTML's tags."""
    return bool(_BETWEEN_BARS.fullmatch(token)) or (token[0] in "<[" and token in template)


def _broken(token: str) -> str:
    middle = len(token) // 2
    return token[:middle] + _MARK + token[middle:]


def _alias(number: int) -> str:
    return f"<{_ALIAS}{number}>"

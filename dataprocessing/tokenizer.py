"""Text to token ids, and each token's own bytes."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import tokenizers

from dataprocessing.errors import InputError

Cuttable = TypeVar("Cuttable", str, list[int])
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_UNSETTLED = 128
"""Tokens before a cut in a text that might be others without the cut. WordPiece's longest word has 100."""


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell printable Latin-1 bytes as themselves, and the others from U+0100 on."""
    moved = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
    return {chr(256 + moved.index(byte) if byte in moved else byte): byte for byte in range(256)}


_BYTE_OF = _byte_alphabet()


def check_text(text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"expected text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the text is not valid Unicode: character {error.start} is a lone surrogate or an undecodable byte"
        ) from None


def readable_bytes(limit: int) -> int:
    """The most text that is tokenized for the sake of this many tokens. Tokenizing takes 200 times a text's size."""
    return max(16 * limit, 2**20)


def _first_reading(limit: int) -> int:
    return max(8 * limit, 2**14)


@dataclass(frozen=True)
class Excerpt:
    """As much of a text as a limit called for, without special tokens around it."""

    encoding: tokenizers.Encoding
    length: int
    """The whole text's tokens. Unless it was read `whole`, this is an estimate, and above the limit."""
    whole: bool


class Tokenizer:
    """Safe to share between threads, none of which holds the interpreter while it encodes."""

    def __init__(
        self,
        path: Path,
        special_tokens: Mapping[str, str],
        *,
        truncation_side: Literal["left", "right"] = "right",
        split_special_tokens: bool = False,
    ) -> None:
        self.backend = tokenizers.Tokenizer.from_file(str(path))
        self.backend.encode_special_tokens = split_special_tokens
        self._side = truncation_side
        self.special_tokens = special_tokens
        """By role, such as `bos_token`."""
        self._added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in self._added.items() if token.special)
        self._decoder = self.backend.decoder
        steps = self._decoder.__getstate__().decode() if self._decoder else ""
        self._byte_level = '"ByteLevel"' in steps
        self._byte_fallback = '"ByteFallback"' in steps
        self.piece = functools.cache(self._piece)

    def encoding(self, text: str, *, add_special_tokens: bool = True) -> tokenizers.Encoding:
        check_text(text)
        return self.backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        check_text(text)
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def is_far_past(self, text: str, limit: int) -> bool:
        """Whether a text has so many more tokens than the limit that it is not worth reading to its end."""
        check_text(text)
        return len(text.encode()) > _first_reading(limit) and not self.excerpt(text, limit).whole

    def kept(self, items: Cuttable, count: int) -> Cuttable:
        """What a cut to so many characters or tokens leaves."""
        return items[:count] if self._side == "right" else items[max(len(items) - count, 0) :]

    def excerpt(self, text: str, limit: int) -> Excerpt:
        """Reads ever more of the text, from the end that a cut would keep, until that settles `limit` tokens."""
        check_text(text)
        data, size = text.encode(), _first_reading(limit)
        while True:
            part = data[:size] if self._side == "right" else data[-size:]
            encoding = self.encoding(part.decode(errors="ignore"), add_special_tokens=False)
            whole = size >= len(data)
            if whole or len(encoding) > limit + _UNSETTLED or size >= readable_bytes(limit):
                break
            size *= 2
        length = len(encoding) if whole else max(len(encoding) * len(data) // size, limit + 1)
        self._cut(encoding, limit)
        return Excerpt(encoding, length, whole)

    def framed(self, excerpts: Sequence[Excerpt], limit: int) -> tuple[tokenizers.Encoding, int]:
        """A text or a pair with its special tokens, cut to the limit. Also gives the length before the cut."""
        added = self.backend.num_special_tokens_to_add(len(excerpts) > 1)
        room = limit - added
        if room < len(excerpts):
            raise InputError(f"a limit of {limit} tokens leaves no room beside the {added} special ones")
        parts = [excerpt.encoding for excerpt in excerpts]
        if sum(map(len, parts)) > room:
            parts = [tokenizers.Encoding.merge([part]) for part in parts]  # Copies: one query serves many pairs.
            # The shorter of a pair keeps up to half the room, and the longer takes the rest.
            *shorter, longer = sorted(range(len(parts)), key=lambda i: excerpts[i].length)
            for i in shorter:
                self._cut(parts[i], room // 2)
                room -= len(parts[i])
            self._cut(parts[longer], room)
        encoding = self.backend.post_process(parts[0], parts[1] if len(parts) > 1 else None)
        return encoding, sum(excerpt.length for excerpt in excerpts) + added

    def encode_within(self, text: str, limit: int, pair: str | None = None) -> tuple[tokenizers.Encoding, int]:
        return self.framed([self.excerpt(part, limit) for part in (text, pair) if part is not None], limit)

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before a text, and those that go after it."""
        encoding = self.encoding("a")
        typed = [i for i, part in enumerate(encoding.sequence_ids) if part is not None]
        return (encoding.ids[: typed[0]], encoding.ids[typed[-1] + 1 :]) if typed else ([], [])

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self.backend.token_to_id(token)

    def is_special(self, token_id: int) -> bool:
        return token_id in self.special_ids

    def pieces(self, count: int) -> list[bytes]:
        """Those of the first so many tokens."""
        return [self._piece(token_id) for token_id in range(count)]

    def _piece(self, token_id: int, first: bool = False) -> bytes:
        """What a token adds to a text. As the `first` of one, it loses the space that SentencePiece puts there."""
        token = self.backend.id_to_token(token_id)
        if token is None:  # Output heads are often padded past the tokenizer's vocabulary.
            return b""
        if token_id in self._added:
            return token.encode()
        if self._byte_level:
            return bytes(map(_BYTE_OF.__getitem__, token)) if set(token) <= _BYTE_OF.keys() else token.encode()
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if self._decoder is None:
            return (token if first else f" {token}").encode()
        if first:
            return self._decoder.decode([token]).encode()
        return self._decoder.decode(["a", token]).removeprefix("a").encode()

    def _cut(self, encoding: tokenizers.Encoding, length: int) -> None:
        # An encoding keeps what its last cut removed, and a pair multiplies those; cutting twice leaves one token.
        encoding.truncate(length + 1, direction=self._side)
        encoding.truncate(length, direction=self._side)

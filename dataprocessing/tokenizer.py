"""Text to token ids, and each token's own bytes."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import tokenizers

from dataprocessing.errors import InputError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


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


class Tokenizer:
    """Safe to share between threads, none of which holds the interpreter while it encodes."""

    def __init__(self, path: Path, special_tokens: Mapping[str, str]) -> None:
        self.backend = tokenizers.Tokenizer.from_file(str(path))
        self.special_tokens = special_tokens
        """By role, such as `bos_token`."""
        self._added = self.backend.get_added_tokens_decoder()
        self._special_ids = {token_id for token_id, token in self._added.items() if token.special}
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

    def encode_within(self, text: str, limit: int, pair: str | None = None) -> tuple[tokenizers.Encoding, int]:
        """Cuts a text or a pair to the limit, keeping its special tokens. Also gives the length before the cut."""
        parts = [self.encoding(part, add_special_tokens=False) for part in (text, pair) if part is not None]
        added = self.backend.num_special_tokens_to_add(pair is not None)
        length, room = sum(map(len, parts)) + added, limit - added
        if room < len(parts):
            raise InputError(f"a limit of {limit} tokens leaves no room beside the {added} special ones")
        if length > limit:
            # The shorter of a pair keeps up to half the room, and the longer takes the rest.
            *shorter, longer = sorted(parts, key=len)
            for part in shorter:
                _cut(part, room // 2)
            _cut(longer, room - sum(map(len, shorter)))
        return self.backend.post_process(parts[0], None if pair is None else parts[1]), length

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self.backend.token_to_id(token)

    def is_special(self, token_id: int) -> bool:
        return token_id in self._special_ids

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


def _cut(encoding: tokenizers.Encoding, length: int) -> None:
    # An encoding keeps what its last cut removed, and a pair multiplies those; cutting twice leaves one token.
    encoding.truncate(length + 1)
    encoding.truncate(length)

"""Turns a stream of tokens into a stream of text, and ends it at a stop string."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back the bytes of an unfinished character, and text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.released = 0
        """Characters returned so far."""
        self.decoded = 0
        """Characters decoded so far, a stop string's included."""
        self.piece_start = 0
        """The character in which the last piece began."""
        self.stopped = False

    @property
    def is_mid_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def push(self, piece: bytes, *, may_stop: bool = True) -> str:
        """Returns the text that this piece makes final."""
        # A piece that starts a character leaves the unfinished one before it as a replacement mark.
        abandons = bool(piece) and piece[0] & 0xC0 != 0x80 and self.is_mid_character
        self.piece_start = self.decoded + abandons
        return self._release(self._decoder.decode(piece), may_stop=may_stop, final=False)

    def flush(self) -> str:
        return self._release(self._decoder.decode(b"", final=True), may_stop=True, final=True)

    def _release(self, decoded: str, *, may_stop: bool, final: bool) -> str:
        if self.stopped:
            return ""
        self.decoded += len(decoded)
        text = self._held + decoded
        end = len(text)
        if may_stop and self._stops:
            if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
                self.stopped = True
                end = min(found)
            elif not final:
                end = min(_open_match(text, stop) for stop in self._stops)
        self._held = text[end:]
        self.released += end
        return text[:end]


def _open_match(text: str, stop: str) -> int:
    """Where the longest ending of the text starts that begins this stop string."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at

"""Turns a stream of tokens into a stream of text, and ends it at a stop string."""

import codecs
from collections.abc import Sequence

_FIRST_MARK, _MARKS = 0xD800, 0x800
"""Surrogates stand for special tokens while stop strings are matched: no decoded text holds one."""


class Detokenizer:
    """Holds back the bytes of an unfinished character, and text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._marks: dict[str, str] = {}
        self._marked_stops = list(stops)
        self._marked = ""  # The end of the text with its marks, as far back as a stop string could reach
        self._reach = max(map(len, stops), default=0)
        self.released = 0
        """Characters returned so far."""
        self.decoded = 0
        """Characters decoded so far, a stop string's included."""
        self.piece_start = 0
        """The character in which the last piece began."""
        self.stop: str | None = None
        """The stop string that ended the text."""

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    @property
    def is_mid_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def push(self, piece: bytes, *, may_stop: bool = True) -> str:
        """Returns the text that this piece makes final."""
        # A piece that starts a character leaves the unfinished one before it as a replacement mark.
        abandons = bool(piece) and piece[0] & 0xC0 != 0x80 and self.is_mid_character
        self.piece_start = self.decoded + abandons
        return self._release(self._decoder.decode(piece), may_stop=may_stop, final=False)

    def push_special(self, spelling: str) -> str:
        """For a token that adds no text, but that a stop string may spell out."""
        self.piece_start = self.decoded
        if spelling not in self._marks:
            if len(self._marks) == _MARKS or not any(spelling in stop for stop in self._stops):
                return ""
            mark = self._marks[spelling] = chr(_FIRST_MARK + len(self._marks))
            self._marked_stops = [stop.replace(spelling, mark) for stop in self._marked_stops]
        self._marked += self._marks[spelling]
        return self._release("", may_stop=True, final=False)

    def flush(self) -> str:
        return self._release(self._decoder.decode(b"", final=True), may_stop=True, final=True)

    def _release(self, decoded: str, *, may_stop: bool, final: bool) -> str:
        if self.stopped:
            return ""
        self.decoded += len(decoded)
        text = self._held + decoded
        marked = self._marked + decoded
        end = len(text)
        if may_stop and self._stops:
            views = [(text, self._stops), *([(marked, self._marked_stops)] if self._marks else [])]
            found = {
                view[view.find(stop) :]: i for view, stops in views for i, stop in enumerate(stops) if stop in view
            }
            tails = list(found)
            if found:
                self.stop = self._stops[found[max(tails, key=_visible_length)]]
            if not tails and not final:
                tails = [view[_open_match(view, stop) :] for view, stops in views for stop in stops]
            end -= max(map(_visible_length, tails), default=0)
        self._marked = marked[-self._reach :] if may_stop and self._stops else ""
        self._held = text[end:]
        self.released += end
        return text[:end]


def _visible_length(marked: str) -> int:
    return len(marked.encode(errors="ignore").decode())


def _open_match(text: str, stop: str) -> int:
    """Where the longest ending of the text starts that begins this stop string."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at

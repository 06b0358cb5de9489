"""Tokenizes a text of any length in bounded memory, and cuts it into windows of so many tokens."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dataprocessing.tokenizer import Tokenizer, check_text

PART_CHARACTERS = 2**16
_MARGIN = 2**10
"""Characters that are read on each side of a part, so that its tokens are those that the whole text would give."""
_LONGEST_WORD = 16
_LONGEST_TOKEN = 256
_WITHIN_A_WORD = 4
"""Tokens left spare where a window ends within a word, whose halves may take more than the whole did."""


@dataclass(frozen=True)
class Part:
    ids: list[int]
    ends: list[int]
    """Where each token ends in the whole text."""


def tokenized_parts(tokenizer: Tokenizer, text: str) -> Iterator[Part]:
    """Without special tokens. None is empty."""
    check_text(text)
    done = start = 0
    while done < len(text):
        stop = min(done + PART_CHARACTERS + _MARGIN, len(text))
        encoding = tokenizer.encoding(text[start:stop], add_special_tokens=False)
        ends = [start + end for _, end in encoding.offsets]
        first = bisect.bisect_right(ends, done) if start < done else 0
        if start < done and ends[first - 1 : first] != [done]:  # Within a very long word, the two readings disagree.
            start = done
            continue
        last = bisect.bisect_right(ends, done + PART_CHARACTERS)
        if stop == len(text) or last == first or ends[last - 1] == done:
            last, done, start = len(ends), stop, stop
        else:
            done, start = ends[last - 1], ends[bisect.bisect_left(ends, ends[last - 1] - _MARGIN)]
        if first < last:
            yield Part(encoding.ids[first:last], ends[first:last])


@dataclass(frozen=True)
class Measured:
    """A text, and where each of its tokens ends."""

    text: str
    ends: np.ndarray

    @classmethod
    def of(cls, tokenizer: Tokenizer, text: str) -> "Measured":
        ends = [np.array(part.ends) for part in tokenized_parts(tokenizer, text)]
        return cls(text, np.concatenate([np.zeros(0, int), *ends]))

    def __len__(self) -> int:
        return len(self.ends)

    def between(self, first: int, last: int) -> str:
        """The text of these tokens."""
        start = self.ends[first - 1] if first else 0
        text = self.text[start : self.ends[last - 1] if last < len(self) else None]
        # Only white space that the tokenizer skips, or a word that it does not know, makes so few tokens.
        if len(text) > _LONGEST_TOKEN * (last - first + 1):
            return " ".join(word[:_LONGEST_TOKEN] for word in text.split())
        return text

    def windows(self, size: int, stride: int | None = None) -> Iterator[tuple[str, int]]:
        """Each with its number of tokens. Where the text has spaces, they begin and end between words."""
        first, stride = 0, stride or size
        while first < len(self) or not first:
            last = self._word_end(first, size)
            yield self.between(first, last), last - first
            first = max(self._word_end(first, stride), 1)

    def _word_end(self, first: int, size: int) -> int:
        """Where a run of at most so many tokens, and of more than half as many, had best end."""
        most, floor = first + size, first + size // 2
        if most >= len(self):
            return len(self)
        for count in range(most, max(most - _LONGEST_WORD, floor), -1):
            end = self.ends[count - 1]
            if self.text[end : end + 1].isspace():
                return count
        return max(most - _WITHIN_A_WORD, floor + 1)

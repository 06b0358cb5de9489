"""Prompt-lookup speculation: guesses that the text will go on as it did where its ending last occurred."""

_FIRST_GUESS = 3
"""A step with this many more rows is still bound by memory, so a wrong guess costs little."""
_LONGEST_GUESS = 15
_LONGEST_REST = 16


class PromptLookup:
    def __init__(self, match: int) -> None:
        """`match` is how many of the last tokens must have occurred before."""
        self._match = match
        self._follows: dict[tuple[int, ...], int] = {}  # Where the token after each n-gram last stood
        self._indexed = match
        self._length = _FIRST_GUESS
        self._rest = self._next_rest = 0
        self._copying: int | None = None  # Where the guess in flight was taken from

    def guess(self, tokens: list[int], limit: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._follows[tuple(tokens[end - self._match : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        ending = tokens[-self._match :]
        # A passage that is being copied is a better guide than a later, chance match of its last words.
        start = self._copying
        if start is None or start >= len(tokens) or tokens[start - self._match : start] != ending:
            start = self._follows.get(tuple(ending))
        if start is not None and self._rest:
            self._rest, start = self._rest - 1, None
        self._copying = start
        return [] if start is None else tokens[start : start + min(self._length, limit)]

    def review(self, guessed: int, accepted: int) -> None:
        """Guesses grow while they hold, and come ever more rarely while they fail."""
        if accepted == guessed and self._copying is not None:
            self._length = min(2 * self._length + 1, _LONGEST_GUESS)
            self._copying += accepted + 1
        else:
            self._length, self._copying = _FIRST_GUESS, None
        self._rest = 0 if accepted else self._next_rest
        self._next_rest = 0 if accepted else min(2 * self._next_rest + 1, _LONGEST_REST)

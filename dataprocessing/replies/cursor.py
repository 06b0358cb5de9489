"""What readers of tool calls are written on. A reader is a generator, which yields when it needs more text."""

from collections.abc import Callable, Generator
from typing import Literal, NamedTuple, TypeVar

import regex

Result = TypeVar("Result")
Reading = Generator[None, None, Result]


class Part(NamedTuple):
    """A `call` has the tool's name as its text. The `arguments` after it join to a JSON object by its `call_end`."""

    kind: Literal["reasoning", "text", "call", "arguments", "call_end"]
    text: str = ""


class Cursor:
    def __init__(self) -> None:
        self.unread = ""
        self.parts: list[Part] = []

    def give(self, arguments: str) -> None:
        if arguments:
            self.parts.append(Part("arguments", arguments))

    def take(self, pattern: str) -> Reading[regex.Match]:
        """Waits until the unread text starts with a match, and moves past it."""
        while not (match := regex.match(pattern, self.unread, regex.DOTALL)):
            yield
        self.unread = self.unread[match.end() :]
        return match

    def give_until(self, pattern: str, convert: Callable[[str], str]) -> Reading[None]:
        """Passes text on as it comes, up to a match, and moves past that."""
        while True:
            match = regex.search(pattern, self.unread, regex.DOTALL, partial=True)
            final = match.start() if match else len(self.unread)
            self.give(convert(self.unread[:final]))
            if match and not match.partial:
                self.unread = self.unread[match.end() :]
                return
            self.unread = self.unread[final:]
            yield

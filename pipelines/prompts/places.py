"""Says where in a conversation a token of its prompt lies, without quoting any of it."""

import bisect
import itertools
from collections.abc import Sequence

from dataprocessing.conversation import Message
from dataprocessing.tokenizer import Tokenizer

_SOUGHT_BYTES = 64


class Places:
    """Each message is sought in the prompt by its first bytes. One that a template has rewritten is passed over."""

    def __init__(self, tokenizer: Tokenizer, tokens: Sequence[int], messages: Sequence[Message]) -> None:
        pieces = [tokenizer.piece(token) for token in tokens]
        prompt, token_ends = b"".join(pieces), list(itertools.accumulate(map(len, pieces)))
        self._spans: list[tuple[int, int, str]] = []
        end = 0
        for number, message in enumerate(messages, 1):
            calls = [call["function"]["name"] for call in message.get("tool_calls", ())]
            text = (message["content"].strip() or "".join(calls[:1])).encode()
            if text and (start := prompt.find(text[:_SOUGHT_BYTES], end)) >= 0:
                end = start + (len(text) if prompt.startswith(text, start) else _SOUGHT_BYTES)
                first, last = (bisect.bisect_right(token_ends, at) for at in (start, start + len(text) - 1))
                self._spans.append((first, last, f"message {number} of {len(messages)} ({message['role']})"))

    def __call__(self, token: int) -> str:
        for first, last, name in self._spans:
            if token <= last:
                return f"in {name}" if token >= first else f"before {name}"
        return "after the last message"

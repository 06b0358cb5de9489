"""Which replica a request should go to. Free of Ray, so that it can be read and tested alone."""

import hashlib
import itertools
import json
from collections.abc import Mapping
from typing import Any

from dataprocessing.errors import InputError
from dataprocessing.tokenizer import Tokenizer
from pipelines.options import RESPONSES_ROUTE

PREFIX_TOKENS = 16
OVERLOAD_MARGIN = 8
"""Requests by which a replica may be busier than the idlest one, and still get those that share its prefixes."""


def prefix_key(body: bytes, tokenizer: Tokenizer, route: str = "") -> bytes | None:
    """The same for prompts that start alike, whether they come as text or as ids."""
    try:
        fields = json.loads(body)
        if route == RESPONSES_ROUTE:
            turns = fields["input"]
            prompt = _opening(fields.get("instructions"), [{"content": turns}] if isinstance(turns, str) else turns)
        elif "prompt" in fields:
            prompt = fields["prompt"]
        else:
            prompt = _opening(fields.get("system"), fields["messages"])
        if isinstance(prompt, list) and not isinstance(prompt[0], int):
            prompt = prompt[0]
        ids = tokenizer.encode(prompt[: 32 * PREFIX_TOKENS]) if isinstance(prompt, str) else prompt
        return repr(list(itertools.dropwhile(tokenizer.is_special, ids[: 2 * PREFIX_TOKENS]))[:PREFIX_TOKENS]).encode()
    except (ValueError, LookupError, TypeError, OverflowError, InputError):  # The replica says what is wrong with it.
        return None


def _opening(system: Any, messages: list[Any]) -> str:
    """What every turn of one conversation starts with: its messages up to the user's first."""
    texts = [system] if system else []
    for message in messages[:2]:
        texts.append(message["content"])
        if dict(message).get("role", "user") == "user":
            break
    return " ".join(map(str, texts))


def preference(key: bytes | None, loads: Mapping[str, int]) -> list[str]:
    """Replicas, best first. Each key ranks them by a hash, so one's coming or going moves only its own keys."""
    least = min(loads.values(), default=0)

    def rank(replica: str) -> tuple[int, bytes]:
        crowded = key is None or loads[replica] > least + OVERLOAD_MARGIN
        return loads[replica] if crowded else -1, hashlib.blake2b((key or b"") + replica.encode()).digest()

    return sorted(loads, key=rank)

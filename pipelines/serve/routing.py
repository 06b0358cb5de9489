"""Which replica a request should go to. Free of Ray, so that it can be read and tested alone."""

import hashlib
import itertools
import json
from collections.abc import Mapping

from dataprocessing.errors import InputError
from dataprocessing.tokenizer import Tokenizer

PREFIX_TOKENS = 16
OVERLOAD_MARGIN = 8
"""Requests by which a replica may be busier than the idlest one, and still get those that share its prefixes."""


def prefix_key(body: bytes, tokenizer: Tokenizer) -> bytes | None:
    """The same for prompts that start alike, whether they come as text or as ids."""
    try:
        fields = json.loads(body)
        if "prompt" in fields:
            prompt = fields["prompt"]
        else:
            prompt = " ".join(str(message["content"]) for message in fields["messages"][:2])
        if isinstance(prompt, list) and not isinstance(prompt[0], int):
            prompt = prompt[0]
        ids = tokenizer.encode(prompt[: 32 * PREFIX_TOKENS]) if isinstance(prompt, str) else prompt
        return repr(list(itertools.dropwhile(tokenizer.is_special, ids[: 2 * PREFIX_TOKENS]))[:PREFIX_TOKENS]).encode()
    except (ValueError, LookupError, TypeError, OverflowError, InputError):  # The replica says what is wrong with it.
        return None


def preference(key: bytes | None, loads: Mapping[str, int]) -> list[str]:
    """Replicas, best first. Each key ranks them by a hash, so one's coming or going moves only its own keys."""
    least = min(loads.values(), default=0)

    def rank(replica: str) -> tuple[int, bytes]:
        crowded = key is None or loads[replica] > least + OVERLOAD_MARGIN
        return loads[replica] if crowded else -1, hashlib.blake2b((key or b"") + replica.encode()).digest()

    return sorted(loads, key=rank)

"""The server's options and its stated limits."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipelines.declarations import Number, Options, Text, Texts, Whole, option
from pipelines.errors import OptionError

API_KEY_VARIABLE = "PIPELINES_API_KEY"
MAX_BODY_BYTES = 8 * 2**20
BODY_PATIENCE = 60
"""Seconds for which a client may stall in the middle of a body."""
MAX_JSON_DEPTH = 64
MAX_JSON_CONTAINERS = 2**18
MAX_JSON_KEYS = 2**19
MAX_JSON_VALUES = 2**21
SMALL_BODY_BYTES = 2**16
"""A request up to this size is cheap to read and to prepare, and never waits for a larger one."""
MAX_HELD_BYTES = 64 * 2**20
"""The larger bodies of all requests in progress, each JSON key or value counting as `VALUE_BYTES` more."""
VALUE_BYTES = 16
MAX_ITEMS = 2048
"""Prompts times `n`, inputs, or documents, in one request."""
MAX_N = 128
MAX_MESSAGES = 10_000
"""A message in several parts counts once for each."""
MAX_REQUEST_TOKENS = 2**21
"""In all the prompts (times `n`), inputs or pairs of one request."""
MAX_SCORES = 2**20
"""Log-probabilities in one reply: one for each token, and one for each of its alternatives."""
MAX_TOKENIZE_BYTES = 2**20
MAX_DETOKENIZE_TOKENS = 2**19
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024


@dataclass(frozen=True, kw_only=True)
class ServerSettings(Options):
    model_name: str = option(Text(), "The name that clients use. [default: what --model was given]")
    api_key: str | None = option(Text(), "Require this key.", variable=API_KEY_VARIABLE, secret=True)
    cors_origins: Sequence[str] = option(
        Texts(), "Let pages from this origin call the server.", default=(), flags="--cors-origin"
    )
    max_queue: int = option(
        Whole(1), "Sequences or texts that may be in preparation, wait or run; more get a 429.", default=4096
    )
    shutdown_timeout: float = option(Number(0), "Seconds for running requests to end after SIGTERM.", default=30.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.api_key is not None and not self.api_key.strip():
            raise OptionError("api_key", "is empty; give a key, or leave it out to serve without one")

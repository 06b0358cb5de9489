"""The server's options and its stated limits."""

from dataclasses import dataclass, field

from pipelines.errors import OptionError
from pipelines.options import check_number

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
class ServerSettings:
    model_name: str
    api_key: str | None = field(default=None, repr=False)
    cors_origins: tuple[str, ...] = ()
    max_queue: int = 4096
    """Sequences or texts that may be in preparation, waiting or running."""
    shutdown_timeout: float = 30.0

    def __post_init__(self) -> None:
        check_number("max_queue", self.max_queue, 1, whole=True)
        check_number("shutdown_timeout", self.shutdown_timeout, 0)
        if self.api_key is not None and not self.api_key.strip():
            raise OptionError("api_key", "is empty; give a key, or leave it out to serve without one")

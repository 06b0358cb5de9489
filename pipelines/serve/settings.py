"""The server's options and its stated limits."""

from dataclasses import dataclass, field

from pipelines.errors import OptionError
from pipelines.options import check_number

API_KEY_VARIABLE = "PIPELINES_API_KEY"
MAX_BODY_BYTES = 8 * 2**20
MAX_JSON_DEPTH = 64
MAX_ITEMS = 2048
"""Prompts times `n`, inputs, or documents, in one request."""
MAX_N = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model_name: str
    api_key: str | None = field(default=None, repr=False)
    cors_origins: tuple[str, ...] = ()
    max_queue: int = 4096
    """Sequences or texts that may be running or waiting."""
    shutdown_timeout: float = 30.0

    def __post_init__(self) -> None:
        check_number("max_queue", self.max_queue, 1, whole=True)
        check_number("shutdown_timeout", self.shutdown_timeout, 0)
        if self.api_key is not None and not self.api_key.strip():
            raise OptionError("api_key", "is empty; give a key, or leave it out to serve without one")

"""The server's options and its stated limits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipelines.checks import as_tuple
from pipelines.declarations import (
    NAMED_PATHS,
    TEXT,
    TEXTS,
    VARIABLES,
    Options,
    number,
    one_of,
    option,
    whole,
)
from pipelines.errors import OptionError
from pipelines.options import CHAT_ROUTE, GenerationOptions

API_KEY_VARIABLE = "PIPELINES_API_KEY"
REQUEST_LOGGER = "pipelines.requests"
MAX_BODY_BYTES = 8 * 2**20
BODY_PATIENCE = 60
"""Seconds for which a client may stall in the middle of a body."""
READER_PATIENCE = 60
"""Seconds for which a client may take none of a reply that is waiting for it."""
QUIET_SECONDS = 5
"""A stream that has had nothing to say for so long sends an event that adds nothing."""
MAX_UNSENT_BYTES = 128 * 2**20
"""Of all replies together, written and not yet taken. One reply alone may be larger."""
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
_MAY_HAVE_DEFAULTS = [
    *(
        name
        for name, declared in GenerationOptions.declared()
        if declared.in_checkpoint and declared.accepted_by(CHAT_ROUTE)
    ),
    *("stop", "seed", "presence_penalty", "frequency_penalty", "ignore_eos", "skip_special_tokens"),
    *("reasoning_effort", "reasoning_budget", "parallel_tool_calls"),
]
"""The other options change what a reply is made of, which a client must know."""


@dataclass(frozen=True, kw_only=True)
class ServerSettings(Options):
    model_name: str = option(TEXT, "The name that clients use. [default: what --model was given]")
    adapters: Mapping[str, str] | None = option(
        NAMED_PATHS, "A LoRA adapter, which a request chooses as its model.", flags="--adapter"
    )
    defaults: Mapping[str, Any] | None = option(
        VARIABLES, "A generation option for requests that leave it unset, such as temperature=0.", flags="--default"
    )
    log_level: str = option(
        one_of("debug", "info", "warning", "error"), "warning leaves out the requests that succeed.", default="info"
    )
    api_key: str | Sequence[str] = option(
        TEXTS, "Require this key. Each key has a prefix cache of its own.", default=(), secret=True
    )
    allowed_hosts: Sequence[str] = option(
        TEXTS, "A name by which clients reach a server without a key; * for any.", default=(), flags="--allowed-host"
    )
    cors_origins: Sequence[str] = option(
        TEXTS, "Let pages from this origin call the server.", default=(), flags="--cors-origin"
    )
    max_queue: int = option(
        whole(1), "Sequences or texts that a model may have in progress; more get a 429.", default=4096
    )
    shutdown_timeout: float = option(number(0), "Seconds for running requests to end after SIGTERM.", default=30.0)

    def __post_init__(self) -> None:
        if any(isinstance(key, str) and not key.strip() for key in as_tuple(self.api_key)):
            raise OptionError("api_key", "is empty; give a key, or leave it out to serve without one")
        super().__post_init__()
        _check_defaults(self.default_options)

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(key.strip() for key in as_tuple(self.api_key))

    @property
    def default_options(self) -> dict[str, Any]:
        """A key may be spelled as a request's field, a flag or a Python keyword."""
        by_field = {declared.field: name for name, declared in GenerationOptions.declared()}
        options = {}
        for key, value in (self.defaults or {}).items():
            name = by_field.get(key.replace("-", "_"), key.replace("-", "_"))
            if name not in _MAY_HAVE_DEFAULTS:
                raise OptionError("default", f"cannot set {key}; it can set {', '.join(_MAY_HAVE_DEFAULTS)}")
            if value is not None:
                options[name] = value
        return options


def _check_defaults(options: Mapping[str, Any]) -> None:
    try:
        defaults = GenerationOptions(**options)
    except OptionError as error:
        raise OptionError("default", str(error)) from error
    if defaults.temperature and (defaults.num_beams or 1) > 1:
        raise OptionError("default", "num_beams does not go with sampling: beam search is deterministic")

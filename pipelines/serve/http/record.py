"""What is learned about a request while it is answered, for the log and the metrics."""

from dataclasses import dataclass

from starlette.types import Scope


@dataclass
class RequestRecord:
    model: str = ""
    """A served name, never a client's own text."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    refusal: tuple[int, str] | None = None
    """The status and the message, even if a stream had begun with 200."""


def record_of(scope: Scope) -> RequestRecord:
    record: RequestRecord = scope.setdefault("pipelines.record", RequestRecord())
    return record

"""The one kind of error that callers need to catch."""

import contextlib
from collections.abc import Iterator

from architectures.errors import CheckpointError
from dataprocessing.errors import InputError
from kvcache.errors import SnapshotError


class PipelinesError(Exception):
    """A mistake in a request, a model's files or the surroundings. The message names the cause."""


class OptionError(PipelinesError):
    """An option is out of range, or does not go with another."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(option, problem)
        self.option = option
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.option} {self.problem}"


class ContextLengthError(PipelinesError):
    """An input, or an input with the reply that it asks for, has more tokens than there is room for."""

    def __init__(self, message: str, limit: int) -> None:
        super().__init__(message, limit)
        self.limit = limit

    def __str__(self) -> str:
        return str(self.args[0])


class InvalidReplyError(PipelinesError):
    """A model's finished answer or call breaks a part of its schema that no grammar could hold it to."""


class InterruptedRequestError(PipelinesError):
    """A request was sound, but the model had to start over before it ended."""


class UnloadedError(PipelinesError):
    """Takes the name of a model that is used after it was unloaded."""

    def __str__(self) -> str:
        return f"{self.args[0]} has been unloaded"


@contextlib.contextmanager
def user_errors() -> Iterator[None]:
    """Gives the errors of the packages below, and of the file system, the public type."""
    try:
        yield
    except (CheckpointError, InputError, SnapshotError) as error:
        raise PipelinesError(str(error)) from error
    except BrokenPipeError:
        raise
    except OSError as error:
        place = f": {error.filename}" if error.filename else ""
        raise PipelinesError(f"{error.strerror or error}{place}") from error

"""An output file that is written whole, from a journal that survives an interruption."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from pipelines.errors import PipelinesError
from pipelines.system.atomic import PRIVATE, STAGING_SUFFIX, check_writable, staged_file

Convert = Callable[[Path, Iterator[dict]], None]
_FORMAT_VERSION = 2


def journal_path(output: Path) -> Path:
    return output.with_name(output.name + STAGING_SUFFIX)


def check_output(output: Path, *, resume: bool) -> None:
    check_writable(output)
    if journal_path(output).exists() and not resume:
        raise PipelinesError(
            f"{journal_path(output)} holds an unfinished run; add --resume, or delete it to start over"
        )


def _header(run: str) -> bytes:
    return json.dumps({"journal": _FORMAT_VERSION, "run": run}).encode() + b"\n"


class Journal:
    """Its first line identifies the run. Each later one is a row's record. Only its owner can read it."""

    def __init__(self, output: Path) -> None:
        self._output, self._path = output, journal_path(output)
        self._file = os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, PRIVATE), "r+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PipelinesError(f"another run is writing {output}") from None
        self.header = self._file.readline()
        self.rows = self.failures = 0

    def begin(self, run: str) -> None:
        """Keeps the rows that are there."""
        if not _header(run).startswith(self.header):  # A crash may have torn it.
            raise PipelinesError(
                f"{self._path} is from a run with another input, model or options; repeat those, or delete it"
            )
        size = 0
        for length, record in self.records():
            size += length
            self.rows += 1
            self.failures += "error" in record
        with contextlib.suppress(PermissionError):
            os.fchmod(self._file.fileno(), PRIVATE)
        self.restart(run, size)

    def restart(self, run: str, size: int) -> None:
        """Names the run, and keeps so many bytes of its records."""
        self.header = _header(run)
        self._file.truncate(len(self.header) + size if size else 0)
        self._file.seek(0)
        self.append(self.header)
        self._file.seek(len(self.header) + size)

    def records(self) -> Iterator[tuple[int, dict]]:
        """Each with its size, up to one that a crash has torn."""
        self._file.seek(len(self.header))
        for line in self._file:
            try:
                record = json.loads(line)
            except ValueError:
                return
            if line.endswith(b"\n"):
                yield len(line), record

    def append(self, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()

    def finish(self, convert: Convert | None = None) -> None:
        """Writes the output: the records as they are, or whatever `convert` makes of them."""
        with staged_file(self._output) as staging:
            if convert:
                convert(staging, (record for _, record in self.records()))
            else:
                self._file.seek(len(self.header))
                with staging.open("wb") as target:
                    shutil.copyfileobj(self._file, target)
        self.discard()

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)

    def close(self) -> None:
        """A journal with no rows is not worth resuming."""
        if self._file.seek(0, 2) <= len(self.header):
            self.discard()
        self._file.close()

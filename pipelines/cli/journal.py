"""An output file that is written whole, from a journal that survives an interruption."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from pipelines.atomic import PRIVATE, STAGING_SUFFIX, check_writable, staged_file
from pipelines.errors import PipelinesError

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


def _header(version: int, run: str) -> bytes:
    return json.dumps({"journal": version, "run": run}).encode() + b"\n"


class Journal:
    """Its first line identifies the run. Each later one is a row's record. Only its owner can read it."""

    def __init__(self, output: Path) -> None:
        self._output, self._path = output, journal_path(output)
        self._file = os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, PRIVATE), "r+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PipelinesError(f"another run is writing {output}") from None
        self._header = self._file.readline()
        self.rows = self.failures = 0

    @property
    def is_format_1(self) -> bool:
        return self._header.startswith(b'{"journal": 1,') and self._header.endswith(b"\n")

    def begin(self, run: str, format_1_runs: Collection[str], holds: Callable[[dict], bool]) -> None:
        """Keeps the rows that are there, up to the first that no longer `holds`."""
        header = _header(_FORMAT_VERSION, run)
        accepted = [header, *(_header(1, each) for each in format_1_runs)]
        if not any(each.startswith(self._header) for each in accepted):  # A crash may have torn it.
            raise PipelinesError(
                f"{self._path} is from a run with another input, model or options; repeat those, or delete it"
            )
        end = len(header)  # Which is the same in both formats
        for size, record in self._records():
            if not holds(record):
                break
            end += size
            self.rows += 1
            self.failures += "error" in record
        with contextlib.suppress(PermissionError):
            os.fchmod(self._file.fileno(), PRIVATE)
        self._file.truncate(end if self.rows else 0)
        self._file.seek(0)
        self.append(header)
        self._file.seek(end)
        self._header = header

    def _records(self) -> Iterator[tuple[int, dict]]:
        """Each with its size, up to one that a crash has torn."""
        self._file.seek(len(self._header))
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
                convert(staging, (record for _, record in self._records()))
            else:
                self._file.seek(len(self._header))
                with staging.open("wb") as target:
                    shutil.copyfileobj(self._file, target)
        self.discard()

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)

    def close(self) -> None:
        """A journal with no rows is not worth resuming."""
        if self._file.seek(0, 2) <= len(self._header):
            self.discard()
        self._file.close()

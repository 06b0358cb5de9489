"""An output file that is written whole, from a journal that survives an interruption."""

import fcntl
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from pipelines.atomic import STAGING_SUFFIX, check_writable, staged_file
from pipelines.cli.terminal import note
from pipelines.errors import PipelinesError

Convert = Callable[[Path, Iterator[dict]], None]


def journal_path(output: Path) -> Path:
    return output.with_name(output.name + STAGING_SUFFIX)


def check_output(output: Path, *, resume: bool) -> None:
    check_writable(output)
    if journal_path(output).exists() and not resume:
        raise PipelinesError(
            f"{journal_path(output)} holds an unfinished run; add --resume, or delete it to start over"
        )


class Journal:
    """Its first line identifies the run. Each later one is a row's record."""

    def __init__(self, output: Path, run: str, *, resume: bool) -> None:
        self._output, self._path = output, journal_path(output)
        self._header = json.dumps({"journal": 1, "run": run}).encode() + b"\n"
        self._file = self._path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PipelinesError(f"another run is writing {output}") from None
        self.rows = self.failures = 0
        self._file.seek(0)
        first = self._file.readline()
        if first != self._header and not self._header.startswith(first):
            raise PipelinesError(
                f"{self._path} is from a run with another input, model or options; repeat those, or delete it"
            )
        end = len(self._header)
        for size, record in self._records():
            end += size
            self.rows += 1
            if "error" in record:
                self.failures += 1
        self._file.truncate(end if first == self._header else 0)
        if first != self._header:
            self.append(self._header)
        if resume:
            note(f"Resuming after {self.rows} rows." if self.rows else "Nothing to resume; starting at the first row.")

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
        self._path.unlink()

    def close(self) -> None:
        """A journal with no rows is not worth resuming."""
        if self._file.seek(0, 2) <= len(self._header):
            self._path.unlink(missing_ok=True)
        self._file.close()

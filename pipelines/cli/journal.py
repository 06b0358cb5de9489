"""An output file that is written whole, from a journal that survives an interruption."""

import fcntl
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pipelines.atomic import STAGING_SUFFIX, check_writable, staged_file
from pipelines.cli.terminal import note
from pipelines.errors import PipelinesError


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

    def finish(self, width: int | None = None) -> None:
        with staged_file(self._output) as staging, staging.open("wb") as target:
            if self._output.suffix.lower() == ".npy":
                assert width is not None
                self._write_array(target, width)
            else:
                self._file.seek(len(self._header))
                shutil.copyfileobj(self._file, target)
        self._path.unlink()

    def close(self) -> None:
        """A journal with no rows is not worth resuming."""
        if self._file.seek(0, 2) <= len(self._header):
            self._path.unlink(missing_ok=True)
        self._file.close()

    def _write_array(self, target: BinaryIO, width: int) -> None:
        """A row that failed is NaN, so that the others keep their places."""
        import numpy as np

        self._file.seek(len(self._header))
        shape = (sum(1 for _ in self._file), width)
        np.lib.format.write_array_header_1_0(target, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for _, record in self._records():
            target.write(np.array(record.get("embedding", [np.nan] * width), "<f4").tobytes())

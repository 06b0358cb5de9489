"""Items in, records out: what `generate`, `score`, `embed` and `classify` share."""

import contextlib
import functools
import hashlib
import itertools
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from dataprocessing.files.decoding import read_text
from dataprocessing.files.inputs import InputFile
from dataprocessing.files.rows import Row
from dataprocessing.files.template import Template
from pipelines.cli.file_jobs.identity import Identity
from pipelines.cli.file_jobs.journal import Convert, Journal, check_output, journal_path
from pipelines.cli.file_jobs.migrations import upgrade_journal
from pipelines.cli.file_jobs.outputs import (
    check_format,
    check_is_no_input,
    record_line,
    write_array,
    write_json,
    write_results,
)
from pipelines.cli.terminal import explain, note, write
from pipelines.errors import OptionError, PipelinesError

Item = TypeVar("Item")
Record = dict[str, Any]
Process = Callable[[Iterator[Any]], Iterable[Record | Exception]]
"""Gives one result for each text, pair or conversation, in order, and passes an exception on in its place."""
_SEPARATORS = {".csv": ",", ".tsv": "\t"}


class FileJob(contextlib.ExitStack):
    """Reads and checks the input before any model is loaded. Takes its flags out of the command's arguments."""

    def __init__(
        self, given: dict[str, Any], texts: Sequence[str], text_flag: str, *, lines_from_stdin: bool = False
    ) -> None:
        super().__init__()
        self.output: Path | None = given.pop("output_file")
        self._suffix = self.output.suffix.lower() if self.output else ""
        self.writes_table = self._suffix in _SEPARATORS
        if given["as_json"] and self.writes_table:
            raise click.UsageError(f"--json does not go with a {self._suffix} file")
        self.as_json: bool = given.pop("as_json") or self.output is not None
        self._resume: bool = given.pop("resume")
        self._reading = {name: given.pop(name) for name in ("input_format", "column", "encoding", "template")}
        self._table, self._whole = given.pop("input_file"), given.pop("prompt_file", None)
        self._texts = texts
        self._seconds: Iterable[Row] | None = None
        if sum(map(bool, (texts, self._table, self._whole))) > 1:
            raise click.UsageError(f"give only one of {text_flag}, --input-file and --prompt-file")
        if not (texts or self._table or self._whole):
            if sys.stdin.isatty():
                raise click.UsageError(f"give {text_flag} or --input-file, or pipe text in")
            self._table, self._whole = ("-", None) if lines_from_stdin else (None, "-")
        for name, value in self._reading.items():
            applies = self._table or (self._whole and name == "encoding")
            if value is not None and not applies:
                raise click.UsageError(f"--{name.replace('_', '-')} needs --input-file")
        if self._reading["template"] is not None and self._reading["column"]:
            raise click.UsageError("--template names its own columns, so it does not go with --column")
        if self._resume and not self.output:
            raise click.UsageError("--resume needs --output-file")

    def open(self, *, arrays: bool = False, cells: Sequence[str] = (), conversations: bool = False) -> None:
        """If a record has values for `cells`, the output may be a table."""
        name, self._cells = self._table or self._whole, cells
        if self.output:
            for written in (self.output, journal_path(self.output)):
                check_is_no_input(written)
            check_format(self.output, [*([".npy"] if arrays else []), *(_SEPARATORS if cells else [])])
            check_output(self.output, resume=self._resume)
        self.rows: Iterable[Row] = [_given_row(text) for text in self._texts]
        self.count, self._path = len(self._texts), None
        if not name:
            return
        self._path, shown = self._seekable(name), "standard input" if name == "-" else name
        kind, column, encoding, source = self._reading.values()
        if self._table:
            template = None if source is None else Template(source)
            self.rows = file = InputFile(
                self._path,
                shown,
                kind=kind,
                column=column,
                encoding=encoding,
                template=template,
                conversations=conversations,
            )
            self.count = file.count
        elif text := read_text(self._path, shown, encoding):
            self.rows, self.count = [_given_row(text)], 1
        else:
            raise PipelinesError(f"{shown} is empty; give some text")

    def pair_up(self, texts: Sequence[str], column: str | None) -> None:
        """Once it is open, gives each item a second text, if there are any: one of these, or that in this column."""
        if texts and len(texts) != len(self._texts):
            raise click.UsageError("give one --pair for each --text; for a file, use --pair-column")
        if column is not None and not self._table:
            raise click.UsageError("--pair-column needs --input-file")
        if texts:
            self._seconds = [Row(text) for text in texts]
        elif column is not None:
            assert isinstance(self.rows, InputFile)
            self._seconds = self.rows.other_column(column)

    def run(
        self,
        process: Process,
        show: Callable[[Record], None],
        identity: Identity,
        *,
        width: int | None = None,
    ) -> int:
        """Returns how many rows failed."""
        journal = self._begin_journal(self.output, identity) if self.output else None
        done, failures = (journal.rows, journal.failures) if journal else (0, 0)
        started: deque[Row] = deque()

        def texts() -> Iterator[Any]:
            for row, item in itertools.islice(self._items(), done, None):
                started.append(row)
                yield item

        with self._progress(done) as advance:
            for index, result in enumerate(process(texts()), done):
                row = started.popleft()
                record: Record = {"index": index} if row.id is None else {"index": index, "id": row.id}
                if isinstance(result, Exception):
                    if not isinstance(result, PipelinesError) or isinstance(result, OptionError):
                        raise result
                    if self.count == 1 and not self._table:
                        raise result
                    failures += 1
                    record["error"] = f"{row.place or f'item {index}'}: {explain(result)}"
                    note(f"Error: {record['error']}")
                record |= {} if isinstance(result, Exception) else result
                if journal:
                    journal.append(record_line(record))
                elif self.as_json:
                    write(record_line(record).decode())
                else:
                    show(record)
                if not self.as_json or self._suffix == ".npy":
                    self._note_cut(record, row)
                advance()
        if journal and failures == self.count and self.output and self.output.exists():
            journal.discard()
            raise PipelinesError(f"{failures} of {self.count} items failed, so {self.output} stays as it was")
        if journal:
            journal.finish(self._converter(width))
        return failures

    def conclude(self, failures: int) -> None:
        if failures:
            others = "; the others were written" if failures < self.count else ""
            raise PipelinesError(f"{failures} of {self.count} items failed{others}")

    def _note_cut(self, record: Record, row: Row) -> None:
        """For an output that has no place to say so."""
        place = row.place or f"item {record['index']}"
        if record.get("truncated"):
            note(f"Warning: {place} was cut to the model's limit.")
        elif record.get("finish_reason") == "length" and self.count > 1:
            note(f"Warning: the reply to {place} was cut at the limit of its tokens.")

    def _items(self) -> Iterator[tuple[Row, Any]]:
        """Each row, with its text, pair, conversation or error."""
        for row, second in itertools.zip_longest(self.rows, self._seconds or ()):
            if problem := row.problem or (second and second.problem):
                yield row, PipelinesError(problem)
            elif second:
                yield row, (row.text, second.text)
            else:
                yield row, row.messages or row.text

    def _begin_journal(self, output: Path, identity: Identity) -> Journal:
        content = b""
        if self._path:
            with self._path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").digest()
        journal = Journal(output)
        run = identity.digest(self._reading | {"texts": tuple(self._texts)}, content)
        items = (item for _, item in self._items())
        upgrade_journal(journal, run, identity, self._reading, self._texts, content, items)
        journal.begin(run)
        self.callback(journal.close)
        if self._resume:
            rows = journal.rows
            note(f"Resuming after {rows} rows." if rows else "Nothing to resume; starting at the first row.")
        return journal

    def _converter(self, width: int | None) -> Convert | None:
        if self._suffix == ".npy":
            assert width is not None
            return functools.partial(write_array, shape=(self.count, width))
        if not self.writes_table:
            return write_json if self._suffix == ".json" else None
        columns, separator = {"text": "text"}, _SEPARATORS[self._suffix]
        if isinstance(self.rows, InputFile):
            columns = self.rows.columns
            if (separator, self.rows.separator) == (",", ";"):  # The spreadsheet that wrote it expects the same.
                separator = ";"
        return functools.partial(write_results, keys=self._cells, rows=self.rows, columns=columns, separator=separator)

    def _seekable(self, name: str) -> Path:
        """A file is read more than once, so a pipe is copied first."""
        if name != "-" and Path(name).is_file():
            return Path(name)
        copy = self.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        pipe = sys.stdin.buffer if name == "-" else self.enter_context(Path(name).open("rb"))  # noqa: SIM115
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        return Path(copy.name)

    @contextlib.contextmanager
    def _progress(self, done: int) -> Iterator[Callable[[], None]]:
        """A bar, unless the results themselves appear on the terminal."""
        if self.count < 2 or not sys.stderr.isatty() or (sys.stdout.isatty() and not self.output):
            yield lambda: None
            return
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=2) as progress:
            task = progress.add_task("", total=self.count, completed=done)
            yield lambda: progress.advance(task)


def _given_row(text: str) -> Row:
    return Row(text, cells={"text": text})


def requests_for(texts: Iterable[str | Exception], build: Callable[[str], Item]) -> Iterator[Item | Exception]:
    """A text that cannot be made a request gives its error in its place."""
    for text in texts:
        try:
            request = text if isinstance(text, Exception) else build(text)
        except PipelinesError as error:
            request = error
        yield request

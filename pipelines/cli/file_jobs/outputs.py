"""Output files: which names they may have, and how each format is made from a whole run's records."""

import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from dataprocessing.files.rows import Row, as_cell
from dataprocessing.files.spreadsheets import write_table
from pipelines.checks import as_tuple
from pipelines.cli.flags import FILES_READ

Records = Iterable[Mapping[str, Any]]
_JSON_LINES = ("", ".jsonl", ".ndjson", ".jl", ".txt", ".out", ".log", ".tmp")
_MODEL_FILE = re.compile("config|token|vocab|merges|manifest|modules|index|template")
_NAMING_FILES = ("input_file", "prompt_file", "chat_template", "weight_path", "load_cache", "save_cache")
_NAMING_MODELS = ("model", "adapter", "draft", "serialized_model_path")


def check_format(output: Path, others: Sequence[str]) -> None:
    """`others` are the command's formats beside JSON and JSON Lines."""
    if output.suffix.lower() not in (*_JSON_LINES, ".json", *others):
        endings = " or ".join([".jsonl", ".json", *others])
        raise click.UsageError(f"--output-file cannot be {output.suffix.lower()} here; name it {endings}")


def check_is_no_input(output: Path) -> None:
    """Among all that the running command reads."""
    context = click.get_current_context()
    named = [each for name in (*_NAMING_FILES, *_NAMING_MODELS) for each in as_tuple(context.params.get(name))]
    for name in [*named, *context.meta.get(FILES_READ, ())]:
        path = Path(name).expanduser()
        if _is_same(output, path) or _is_model_file(output, path):
            raise click.UsageError(f"--output-file would replace the input {name}")
    try:
        is_stdin = os.path.samestat(output.stat(), os.fstat(sys.stdin.fileno()))
    except (AttributeError, OSError, ValueError):  # One of the two is not there.
        is_stdin = False
    if is_stdin:
        raise click.UsageError("--output-file would replace the input, which is standard input")


def _is_model_file(output: Path, folder: Path) -> bool:
    if not (folder.is_dir() and output.is_file()):
        return False
    places = output.parent.resolve() / output.name, output.resolve()  # A hub's snapshot holds only links.
    return any(place.is_relative_to(folder.resolve()) and _MODEL_FILE.search(place.name) for place in places)


def _is_same(one: Path, other: Path) -> bool:
    return one.samefile(other) if one.exists() and other.exists() else one.resolve() == other.resolve()


def record_line(record: Mapping[str, Any]) -> bytes:
    import msgspec

    from dataprocessing.json_text import json_line

    try:
        return json_line(record) + b"\n"
    except UnicodeEncodeError:  # An id or a file name with a lone surrogate can only be written as an escape.
        return json.dumps(msgspec.to_builtins(record)).encode() + b"\n"


def write_json(path: Path, records: Records) -> None:
    with path.open("wb") as file:
        for number, record in enumerate(records):
            file.write((b",\n" if number else b"[\n") + record_line(record).rstrip())
        file.write(b"\n]\n")


def write_array(path: Path, records: Records, shape: tuple[int, int]) -> None:
    """A row that failed is NaN, so that the others keep their places."""
    import numpy as np

    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for record in records:
            file.write(np.array(record.get("embedding", [np.nan] * shape[1]), "<f4").tobytes())


def write_results(
    path: Path, records: Records, keys: Sequence[str], rows: Iterable[Row], columns: Mapping[Any, str], separator: str
) -> None:
    """The input's columns; then each record's value for the first key, its error, and its values for the others."""
    header = [*columns.values(), *_new_names(["output", "error", *keys[1:]], columns.values())]
    fields = [keys[0], "error", *keys[1:]]
    lines = (
        [*(row.cells.get(column, "") for column in columns), *(as_cell(record.get(key)) for key in fields)]
        for row, record in zip(rows, records, strict=True)
    )
    write_table(path, itertools.chain([header], lines), separator)


def _new_names(wanted: Sequence[str], taken: Iterable[str]) -> list[str]:
    """The input may be an earlier run's output."""
    names = {name.strip().casefold() for name in taken}
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    return next(new for suffix in suffixes if names.isdisjoint(new := [name + suffix for name in wanted]))

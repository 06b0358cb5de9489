"""The output files that are not JSON Lines. Each is made from a whole run's records."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from dataprocessing.files.rows import Row
from dataprocessing.files.spreadsheets import write_table

Records = Iterable[Mapping[str, Any]]


def write_array(path: Path, records: Records, shape: tuple[int, int]) -> None:
    """A row that failed is NaN, so that the others keep their places."""
    import numpy as np

    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for record in records:
            file.write(np.array(record.get("embedding", [np.nan] * shape[1]), "<f4").tobytes())


def write_results(
    path: Path, records: Records, key: str, rows: Iterable[Row], columns: Mapping[Any, str], separator: str
) -> None:
    """The input's columns, then each record's value for this key, and its error."""
    header = [*columns.values(), *_new_names(columns.values())]
    lines = (
        [*(row.cells.get(column, "") for column in columns), record.get(key, ""), record.get("error", "")]
        for row, record in zip(rows, records, strict=True)
    )
    write_table(path, itertools.chain([header], lines), separator)


def _new_names(taken: Iterable[str]) -> list[str]:
    """The input may be an earlier run's output."""
    names = {name.strip().casefold() for name in taken}
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    return next(pair for suffix in suffixes if names.isdisjoint(pair := [f"output{suffix}", f"error{suffix}"]))

"""Tells a waiting user what is being built."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator

_log = logging.getLogger("pipelines")


@contextlib.contextmanager
def working(what: str) -> Iterator[None]:
    """A spinner with a clock on a terminal; elsewhere, and for work beside that, a line in the log."""
    began = time.perf_counter()
    if sys.stderr.isatty() and threading.current_thread() is threading.main_thread():
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            progress.add_task(what, total=None)
            yield
        _log.info("%s took %.0f s.", what, time.perf_counter() - began)
    else:
        _log.info("%s ...", what)
        yield

"""A forked child inherits MAX's pool without its threads, and locks without their owners; it would wait for good."""

import os

from pipelines.errors import PipelinesError
from pipelines.machine import skip_native_exit_handlers

_pool_process: int | None = None
"""The process in which MAX has started its threads."""


def note_threads_started() -> None:
    global _pool_process
    if _pool_process is None:
        _pool_process = os.getpid()
        # At its exit, a forked child would wait in MAX for threads that it does not have.
        os.register_at_fork(after_in_child=skip_native_exit_handlers)


def check_not_forked() -> None:
    if _pool_process not in (None, os.getpid()):
        raise PipelinesError(
            "this process was forked after a model was loaded, and MAX's threads do not survive a fork; "
            'start processes with spawn, as multiprocessing.get_context("spawn") does, or load only after the fork'
        )

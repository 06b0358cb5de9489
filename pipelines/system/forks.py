"""A forked child inherits MAX's pool without its threads, and locks without their owners; it would wait for good."""

import ctypes
import os
import weakref

from pipelines.errors import PipelinesError

_pool_process: int | None = None
"""The process in which MAX has started its threads."""
_owners: weakref.WeakSet[object] = weakref.WeakSet()
_held: list[object] = []
"""The owners during a fork, at which the child drops what other threads had."""


def note_threads_started(owner: object) -> None:
    """`owner` holds MAX's session and graphs."""
    global _pool_process
    _owners.add(owner)
    if _pool_process is None:
        _pool_process = os.getpid()
        os.register_at_fork(before=_hold, after_in_parent=_held.clear, after_in_child=_never_clean_up)


def _hold() -> None:
    _held.extend(_owners)


def _never_clean_up() -> None:
    """MAX waits for its threads when a graph is freed, and at the exit."""
    for owner in _owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # Python's own shutdown would drop any other reference.
    _skip_native_exit_handlers()


def check_not_forked() -> None:
    if _pool_process not in (None, os.getpid()):
        raise PipelinesError(
            "this process was forked after a model was loaded, and MAX's threads do not survive a fork; "
            'start processes with spawn, as multiprocessing.get_context("spawn") does, or load only after the fork'
        )


def _skip_native_exit_handlers() -> None:
    """Makes this process end, with its status, as soon as Python has shut down. Needs glibc."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc["_exit"], None)  # Handlers run last first, and this one does not return.

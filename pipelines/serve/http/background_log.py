"""Standard error for a server, which must go on even if nobody reads that."""

import contextlib
import io
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

_MOST_WAITING = 2**20
"""Bytes. Lines beyond that are dropped."""
_LAST_WAIT = 1.0
_STDERR = 2


class _BackgroundWriter(io.RawIOBase):
    def __init__(self) -> None:
        self._changed = threading.Condition(threading.RLock())
        self._waiting: deque[bytes] = deque()
        self._size = self._dropped = 0
        threading.Thread(target=self._run, name="pipelines-log", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return _STDERR

    def isatty(self) -> bool:
        return os.isatty(_STDERR)

    def write(self, data: Any) -> int:
        text = bytes(data)
        with self._changed:
            if self._dropped or self._size > _MOST_WAITING:
                self._dropped += text.count(b"\n")
            else:
                self._enqueue(text)
        return len(text)

    def wait_until_written(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._size, seconds)

    def _enqueue(self, text: bytes) -> None:
        self._waiting.append(text)
        self._size += len(text)
        self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                text = unwritten = self._waiting.popleft()
            with contextlib.suppress(OSError):  # The reader has gone, or the disk is full.
                while unwritten:
                    unwritten = unwritten[os.write(_STDERR, unwritten) :]
            with self._changed:
                self._size -= len(text)
                if self._dropped and not self._waiting:
                    self._enqueue(b"Warning: %d lines of the log were dropped, as nothing read it.\n" % self._dropped)
                    self._dropped = 0
                self._changed.notify_all()


@contextlib.contextmanager
def stderr_in_background() -> Iterator[None]:
    """If it is still stuck at the end, it stays in the background, so that the process can exit."""
    writer, usual = _BackgroundWriter(), sys.stderr
    sys.stderr = io.TextIOWrapper(writer, usual.encoding, "backslashreplace", line_buffering=True)
    try:
        yield
    finally:
        sys.stderr.flush()
        if writer.wait_until_written(_LAST_WAIT):
            sys.stderr = usual

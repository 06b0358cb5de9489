"""Maps a file of weights so that its bytes stay what they were, whatever is done to the file.

A mapping shows every later write, and reading past a truncation kills the process. So the file is leased: Linux then
holds back whoever opens it for writing, and meanwhile a private copy takes the mapping's place, at the same address.
"""

import contextlib
import ctypes
import fcntl
import logging
import mmap
import os
import signal
import threading
import time
import weakref
from io import BufferedReader
from pathlib import Path

import numpy as np

from kvcache.memory import lazy_zeros, prefer_huge_pages
from pipelines.errors import PipelinesError

_POLL_SECONDS = 0.25
_MOVE_TO_ADDRESS = 3
"""MREMAP_MAYMOVE | MREMAP_FIXED"""
_log = logging.getLogger("pipelines")


def map_unchanging(path: Path, size: int) -> np.ndarray:
    """A file that cannot be leased, such as another user's, is read into memory at once."""
    file = path.open("rb")
    stamp = _stamp(file)
    if not _lease(file):
        with file:
            _log.debug("%s cannot be leased, so it is read into memory.", path)
            copy = lazy_zeros((size,), np.uint8)
            if not _read_unchanged(file, copy, stamp):
                raise PipelinesError(_changed(path))
            return copy
    if _stamp(file)[0] != size:
        file.close()
        raise PipelinesError(_changed(path))
    memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    prefer_huge_pages(memory)
    watching = file, weakref.ref(memory), stamp
    threading.Thread(target=_watch, args=watching, name="pipelines-lease", daemon=True).start()
    return np.frombuffer(memory, np.uint8)


def _lease(file: BufferedReader) -> bool:
    try:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # The usual notice, SIGIO, would end the process.
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except (AttributeError, OSError):
        return False
    return True


def _watch(file: BufferedReader, reference: "weakref.ref[mmap.mmap]", stamp: tuple[int, int]) -> None:
    with file:
        while reference() is not None and fcntl.fcntl(file, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
            time.sleep(_POLL_SECONDS)
        if (memory := reference()) is not None:
            _replace_with_copy(memory, file, stamp)
        with contextlib.suppress(OSError):  # The lease may have run out.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def _replace_with_copy(memory: mmap.mmap, file: BufferedReader, stamp: tuple[int, int]) -> None:
    """The copy is not one of Python's mappings, which would unmap its first address again later."""
    libc, size = ctypes.CDLL(None), ctypes.c_size_t(len(memory))
    libc.mmap.restype = libc.mremap.restype = ctypes.c_void_p
    access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address = libc.mmap(None, size, access, kind, -1, ctypes.c_long(0))
    copy = np.ctypeslib.as_array((ctypes.c_uint8 * len(memory)).from_address(address))
    if _read_unchanged(file, copy, stamp):
        _log.warning("%s is being written to. The model goes on with the weights that it started with.", file.name)
    else:  # This process was stopped for longer than Linux holds a writer back.
        _log.error("%s.", _changed(Path(file.name)))
        copy[:] = 0xFF  # NaN in every float type, so that each request fails.
    mapped_at = np.frombuffer(memory, np.uint8).ctypes.data
    libc.mremap(ctypes.c_void_p(address), size, size, _MOVE_TO_ADDRESS, ctypes.c_void_p(mapped_at))


def _read_unchanged(file: BufferedReader, target: np.ndarray, stamp: tuple[int, int]) -> bool:
    return file.readinto(target.data) == len(target) and _stamp(file) == stamp


def _stamp(file: BufferedReader) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _changed(path: Path) -> str:
    return f"{path} changed while it was in use; load the model again once that file is whole"

"""A private folder of checksummed files that stays within a size. Several processes may share it.

A file holds its content, a checksum, and zeros to the end of a block. It is written in place and never synced. What a
kill or a power cut leaves of it fails its checksum.
"""

import contextlib
import fcntl
import os
import re
import shutil
import stat
from pathlib import Path

import filelock
import numpy as np
import xxhash

from kvcache.alignment import aligned_zeros

_ENTRY = re.compile("[0-9a-f]{32}")
_CHECKSUM_BYTES = 16
_BLOCK = 4096
"""A direct write takes whole blocks, from an address that is a multiple of this too."""
_KEPT_SHARE = 0.9
"""Of the limit, after an eviction. Each one lists the folder, so it makes room for many files."""
_LEFT_FREE = 2**30
"""Bytes of the disk that stay free for others, or a twentieth of a small disk."""
_LOCK_SECONDS = 10


class DiskFolder:
    """Names are 32 hexadecimal digits. A file's modification time says when it was last used."""

    def __init__(self, parent: Path, limit: int) -> None:
        """It lies within `parent`, whose own files and permissions stay as they are."""
        self.path = parent / "prefixes"
        self.room = int(limit * _KEPT_SHARE)
        """Bytes that it can always keep."""
        self._limit = limit
        self._total = self.path / "total"  # Bytes of all entries. It is raised first, so a kill leaves it too high.
        self._lock = filelock.FileLock(self.path / "lock", timeout=_LOCK_SECONDS, mode=0o600)
        self._make_private()
        with contextlib.suppress(OSError), self._lock:  # The disk may be full.
            self._set_total(self._evict(limit))

    def has(self, name: str, size: int) -> bool:
        try:
            return (self.path / name).stat().st_size == _on_disk(size + _CHECKSUM_BYTES)
        except OSError:
            return False

    def read(self, name: str, target: np.ndarray) -> bool:
        """Fills an array of bytes, and says whether they are what was written. A damaged file is removed."""
        with contextlib.suppress(OSError), (self.path / name).open("rb") as file:
            is_whole = file.readinto(target.data) == len(target)
            if is_whole and file.read(_CHECKSUM_BYTES) == _checksum(name, target):
                return True
            (self.path / name).unlink()
        return False

    def touch(self, name: str, used_ns: int) -> None:
        with contextlib.suppress(FileNotFoundError):  # Another process has evicted it.
            os.utime(self.path / name, ns=(used_ns, used_ns))

    def write(self, name: str, content: np.ndarray) -> None:
        """Evicts the files that were used longest ago. Raises `OSError` if there is no room even so."""
        self._make_private()  # Users may delete a cache at any time.
        blocks = _in_blocks(content, _checksum(name, content))
        with self._lock:
            if self.has(name, len(content)):  # Another process has just written it.
                return
            self._reserve(len(blocks))
            try:
                with open(self.path / name, "wb", opener=_open_privately) as file:
                    file.write(blocks[_write_directly(file.fileno(), blocks) :].data)
            except OSError:
                (self.path / name).unlink(missing_ok=True)
                raise

    def _make_private(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        status = self.path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(f"{self.path} is a link, or belongs to another user")
        if stat.S_IMODE(status.st_mode) != 0o700:
            self.path.chmod(0o700)

    def _reserve(self, size: int) -> None:
        try:
            total = int(self._total.read_bytes())
        except (OSError, ValueError):
            total = self._evict(self._limit)
        disk = shutil.disk_usage(self.path)
        limit = min(self._limit, total + disk.free - min(_LEFT_FREE, disk.total // 20))
        if total + size > limit:
            total = self._evict(int(limit * _KEPT_SHARE) - size)
        fits = total + size <= limit
        self._set_total(total + size * fits)
        if not fits:
            raise OSError(f"there is no room for {size} more bytes")

    def _set_total(self, total: int) -> None:
        """In place: some file systems write a truncated file out at once."""
        with open(os.open(self._total, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            file.write(f"{total:20}")

    def _evict(self, most: int) -> int:
        """Leaves at most so many bytes, and returns how many."""
        entries = []
        for path in self.path.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if _ENTRY.fullmatch(path.name):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, _on_disk(status.st_size), path))
        entries.sort(reverse=True)
        total = sum(size for _, size, _ in entries)
        while entries and total > most:
            _, size, path = entries.pop()
            path.unlink(missing_ok=True)
            total -= size
        return total


def _checksum(name: str, content: np.ndarray) -> bytes:
    """It covers the name too, so one file cannot pass for another."""
    digest = xxhash.xxh3_128(name.encode())
    digest.update(content.data)
    return digest.digest()


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _in_blocks(content: np.ndarray, checksum: bytes) -> np.ndarray:
    size = len(content) + len(checksum)
    blocks = aligned_zeros(_on_disk(size), _BLOCK)
    np.concatenate([content, np.frombuffer(checksum, np.uint8)], out=blocks[:size])
    return blocks


def _write_directly(file: int, blocks: np.ndarray) -> int:
    """Returns how many bytes it wrote, which is none on some file systems.

    They bypass the page cache. Filling it would take a core's time from the steps, and memory from the weights.
    """
    try:
        fcntl.fcntl(file, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))
        return os.write(file, blocks.data)
    except OSError:
        return 0
    finally:
        fcntl.fcntl(file, fcntl.F_SETFL, 0)


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)

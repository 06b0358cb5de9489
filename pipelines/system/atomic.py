"""Writes files and folders whole or not at all."""

import contextlib
import os
import re
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from pipelines.errors import PipelinesError
from pipelines.system.memory import human_size

STAGING_SUFFIX = ".partial"
PRIVATE = 0o600
_WORKSPACE = re.compile(rf"\.(.+)\.[0-9a-f]{{8}}{re.escape(STAGING_SUFFIX)}", re.DOTALL)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_space(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise PipelinesError(f"{human_size(size)} of disk is needed in {folder}, but {human_size(free)} is free")


def check_writable(target: Path) -> None:
    """For a file that is written only after long work."""
    if target.exists() and not target.is_file():
        raise PipelinesError(f"cannot write {target}: it is not an ordinary file")
    if target.exists() and not os.access(target, os.W_OK):
        raise PipelinesError(f"cannot write {target}: it is read-only")
    if not os.access(Path(os.path.realpath(target)).parent, os.W_OK):
        raise PipelinesError(f"cannot write {target}: its folder is missing or read-only")


@contextlib.contextmanager
def workspace(target: Path) -> Iterator[Path]:
    """A hidden folder beside the target, locked while it is in use. First removes any that killed processes left."""
    import filelock

    remove_abandoned(target.parent)
    while True:
        folder = target.with_name(f".{target.name}.{os.urandom(4).hex()}{STAGING_SUFFIX}")
        folder.mkdir(parents=True)
        lock = filelock.FileLock(folder / "lock", blocking=False)
        # Until it is locked, another process may take it for an abandoned one.
        with contextlib.suppress(filelock.Timeout, FileNotFoundError):
            lock.acquire()
            if (folder / "lock").exists():
                break
    try:
        yield folder
    finally:
        try:
            _discard(folder, target)
        finally:
            lock.release()


def remove_abandoned(parent: Path) -> None:
    import filelock

    for folder in parent.glob(f".*{STAGING_SUFFIX}"):
        if (named := _WORKSPACE.fullmatch(folder.name)) and folder.is_dir() and not folder.is_symlink():
            # It may be in use, or another user's.
            with contextlib.suppress(OSError), filelock.FileLock(folder / "lock", blocking=False):
                _discard(folder, parent / named[1])


def _discard(folder: Path, target: Path) -> None:
    """A target that was moved aside and never replaced goes back first."""
    if (folder / "old").exists() and (folder / "new").exists() and not target.exists():
        (folder / "old").rename(target)
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def staged_file(target: Path, *, mode: int | None = None) -> Iterator[Path]:
    """Yields a path to write; it becomes the target if the block ends well.

    A link is followed. A file that is replaced keeps its permissions, and a new one gets `mode`, or the usual ones.
    """
    check_writable(target)
    target = Path(os.path.realpath(target))
    with workspace(target) as folder:
        folder.chmod(folder.stat().st_mode & ~0o077)  # A shared folder's setgid bit stays.
        staging = folder / "new"
        yield staging
        if target.exists():
            status = target.stat()
            mode = stat.S_IMODE(status.st_mode)
            for owner in ((-1, status.st_gid), (status.st_uid, -1)):
                with contextlib.suppress(PermissionError):
                    os.chown(staging, *owner)
            if staging.stat().st_gid != status.st_gid:  # Another group must not gain by it.
                mode &= ~stat.S_IRWXG
        sync(staging)
        if mode is not None:
            staging.chmod(mode)
        staging.replace(target)


@contextlib.contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yields a folder to fill; it takes the target's place if the block ends well."""
    with workspace(target) as folder:
        staging = folder / "new"
        staging.mkdir()
        yield staging
        for path in [*staging.rglob("*"), staging]:
            sync(path)
        if target.exists():
            target.rename(folder / "old")
        staging.rename(target)

"""Writes files and folders whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from pipelines.errors import PipelinesError
from pipelines.machine import human_size

STAGING_SUFFIX = ".partial"


def _sibling(target: Path) -> Path:
    return target.with_name(f".{target.name}.{os.urandom(4).hex()}{STAGING_SUFFIX}")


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
    if not os.access(target.parent, os.W_OK):
        raise PipelinesError(f"cannot write {target}: its folder is missing or read-only")


@contextlib.contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    """Yields a path to write; it becomes the target if the block ends well."""
    check_writable(target)
    staging = _sibling(target)
    try:
        yield staging
        sync(staging)
        staging.replace(target)
    finally:
        staging.unlink(missing_ok=True)


@contextlib.contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yields a folder to fill; it takes the target's place if the block ends well."""
    staging, old = _sibling(target), _sibling(target)
    staging.mkdir(parents=True)
    try:
        yield staging
        for path in [*staging.iterdir(), staging]:
            sync(path)
        if target.exists():
            target.rename(old)
        staging.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(staging, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)

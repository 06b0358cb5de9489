"""The folder of bundles that earlier runs have built.

Weights and graphs are separate entries, so that checkpoints of one shape share a compiled file.
"""

import contextlib
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pipelines.atomic import STAGING_SUFFIX, staged_folder
from pipelines.bundle.folder import Folder
from pipelines.bundle.manifest import Manifest
from pipelines.errors import PipelinesError

Shelf = Literal["weights", "graphs"]
_SHELVES: tuple[Shelf, ...] = ("weights", "graphs")
_KEY_LENGTH = 24
_log = logging.getLogger("pipelines")


def cache_root() -> Path:
    if chosen := os.environ.get("PIPELINES_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("max-pipelines")


def entry_path(shelf: Shelf, *identity: object) -> Path:
    return cache_root() / shelf / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:_KEY_LENGTH]


def fetch(path: Path, fill: Callable[[Path], None], *, verify: bool = False, rebuild: bool = False) -> Folder:
    """Opens an entry, after having `fill` write it if it is absent or damaged."""
    if not rebuild and path.exists():
        with contextlib.suppress(PipelinesError):
            return Folder.open(path, verify=verify)
    with _locked(path):
        if not rebuild and path.exists():
            try:
                return Folder.open(path, verify=verify)
            except PipelinesError as error:
                _log.warning("Rebuilding a damaged cache entry: %s.", error.__cause__ or error)
        with staged_folder(path) as staging:
            fill(staging)
        return Folder.open(path)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Whoever holds the lock knows that a staging folder beside the entry was left by a killed build."""
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        _log.info("Waiting for another process that is building the same model.")
        lock.acquire()
    try:
        for leftover in path.parent.glob(f".{path.name}.*{STAGING_SUFFIX}"):
            shutil.rmtree(leftover, ignore_errors=True)
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    manifest: Manifest | None
    """None if the entry is damaged, or its build has not ended."""


def entries() -> list[Entry]:
    """Only what this module wrote: the cache's folder may hold a user's files too."""
    found = []
    key = "[0-9a-f]" * _KEY_LENGTH
    for shelf in _SHELVES:
        folder = cache_root() / shelf
        for path in sorted([*folder.glob(key), *folder.glob(f".{key}.*{STAGING_SUFFIX}")]):
            manifest = None
            with contextlib.suppress(PipelinesError):
                manifest = None if path.suffix else Manifest.read(path)
            found.append(Entry(path, sum(file.stat().st_size for file in path.iterdir()), manifest))
    return found


def remove(entry: Entry) -> None:
    """Waits for a build in progress. Running models keep the files that they have mapped."""
    with _locked(entry.path.with_name(entry.path.name.lstrip(".")[:_KEY_LENGTH])):
        shutil.rmtree(entry.path, ignore_errors=True)

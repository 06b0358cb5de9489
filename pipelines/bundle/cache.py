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

from architectures.registry import is_built_in_draft
from pipelines.bundle.folder import Folder
from pipelines.bundle.manifest import Manifest
from pipelines.checkpoints.source import covers
from pipelines.errors import PipelinesError
from pipelines.system.atomic import STAGING_SUFFIX, remove_abandoned, staged_folder

Shelf = Literal["weights", "graphs"]
_SHELVES: tuple[Shelf, ...] = ("weights", "graphs")
_KEY_LENGTH = 24
_ORIGIN = "origin.json"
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
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        _log.info("Waiting for another process that is building the same model.")
        lock.acquire()
    try:
        remove_abandoned(path.parent)
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    manifest: Manifest | None
    """None if the entry is damaged, or its build has not ended."""
    origin: list[str]
    """For weights that were packed from files on this machine, where those are."""


def record_origin(entry: Path, origin: list[str]) -> None:
    (entry / _ORIGIN).write_text(json.dumps(origin))


def read_origin(entry: Path) -> list[str]:
    try:
        return list(json.loads((entry / _ORIGIN).read_text()))
    except (OSError, ValueError):
        return []


def _size(entry: Path) -> int:
    """Another process may be building or removing it. Unlike `rglob`, `walk` skips a folder that vanishes."""
    size = 0
    for folder, _, names in os.walk(entry):
        for name in names:
            with contextlib.suppress(OSError):
                size += Path(folder, name).stat().st_size
    return size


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
            found.append(Entry(path, _size(path), manifest, read_origin(path)))
    return found


def entries_of(model: str) -> list[Entry]:
    """By the name that they were built under, or by any spelling of a local model's path."""
    place = str(Path(model).expanduser().resolve())
    built = [(entry, entry.manifest.source) for entry in entries() if entry.manifest]
    names = {name for entry, name in built if place in entry.origin or covers(model, name)}
    here = [entry for entry, _ in built if place in entry.origin]
    # Two folders may have gone by one relative name, so a path that is known counts for more than a name.
    return here + [entry for entry, name in built if name in names and not (here and entry.origin)]


def remove_outdated(current: Folder) -> None:
    """Removes weights that were packed from earlier states of the same local files: nothing can find them again."""
    origin = read_origin(current.path)
    if not origin:
        return
    for entry in entries():
        ours, theirs = current.manifest, entry.manifest
        if entry.origin != origin or entry.path == current.path or theirs is None:
            continue
        if (theirs.encoding, is_built_in_draft(theirs.family)) == (ours.encoding, is_built_in_draft(ours.family)):
            remove(entry)


def remove(entry: Entry) -> None:
    """Waits for a build in progress. Running models keep the files that they have mapped."""
    with _locked(entry.path.with_name(entry.path.name.lstrip(".")[:_KEY_LENGTH])):
        shutil.rmtree(entry.path, ignore_errors=True)

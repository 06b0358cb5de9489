"""Writes a bundle where the user says."""

import shutil
from pathlib import Path

import msgspec

from pipelines.bundle.folder import Folder
from pipelines.bundle.manifest import DRAFT, MANIFEST, MEF, Manifest
from pipelines.bundle.resolve import Bundle
from pipelines.errors import PipelinesError
from pipelines.system.atomic import check_space, staged_folder


def check_target(target: Path) -> None:
    """Only an empty folder, or a bundle with nothing else in it, may be replaced."""
    if target.resolve() == Path.cwd() or target.is_mount():
        raise PipelinesError(f"an export replaces its folder, and {target} is in use; name a new folder inside it")
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    try:
        manifest = Manifest.read(target)
    except PipelinesError:
        raise PipelinesError(f"{target} exists and is not a bundle; choose a new or empty folder") from None
    own = {MANIFEST, *manifest.files}
    if manifest.has_draft:
        check_target(target / DRAFT)
        own.add(DRAFT)
    if others := sorted({path.name for path in target.iterdir()} - own):
        raise PipelinesError(f"{target} holds {others[0]}, which is no part of a bundle; choose another folder")


def export_bundle(bundle: Bundle, target: Path, draft: Bundle | None = None, *, weights: bool = True) -> None:
    if bundle.adapter:
        raise PipelinesError(
            f"a bundle holds no adapter; export its base, and run that with --adapter {bundle.adapter.name}"
        )
    target = target.expanduser().resolve()
    check_target(target)
    bundle.find_graphs()  # Before anything is written
    with staged_folder(target) as staging:
        _write(bundle, staging, weights=weights, has_draft=draft is not None)
        if draft:
            (staging / DRAFT).mkdir()
            _write(draft, staging / DRAFT, weights=True, has_draft=False)
        check_target(target)


def _write(bundle: Bundle, folder: Path, *, weights: bool, has_draft: bool) -> None:
    graphs = bundle.find_graphs()
    ours = bundle.weights.manifest if weights else bundle.weights.without_contents()
    files = {**ours.files, MEF: graphs.manifest.files[MEF]}
    check_space(folder, sum(record.size for record in files.values()))
    for name in files:
        shutil.copyfile((graphs if name == MEF else bundle.weights).path / name, folder / name)
    manifest = msgspec.structs.replace(ours, files=files, graphs=graphs.manifest.graphs, has_draft=has_draft)
    manifest.write(folder)
    Folder.open(folder, verify=True)

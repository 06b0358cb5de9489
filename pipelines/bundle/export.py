"""Writes a bundle where the user says."""

import shutil
from pathlib import Path

import msgspec

from pipelines.atomic import check_space, staged_folder
from pipelines.bundle.folder import Folder
from pipelines.bundle.manifest import FORMAT_VERSION, MANIFEST, MEF, Manifest
from pipelines.bundle.resolve import Bundle
from pipelines.errors import PipelinesError


def check_target(target: Path) -> None:
    """Only an empty folder, or a bundle with nothing else in it, may be replaced."""
    if target.resolve() == Path.cwd() or target.is_mount():
        raise PipelinesError(f"an export replaces its folder, and {target} is in use; name a new folder inside it")
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    try:
        own = {MANIFEST, *Manifest.read(target).files}
    except PipelinesError:
        raise PipelinesError(f"{target} exists and is not a bundle; choose a new or empty folder") from None
    if others := sorted({path.name for path in target.iterdir()} - own):
        raise PipelinesError(f"{target} holds {others[0]}, which is no part of a bundle; choose another folder")


def export_bundle(bundle: Bundle, target: Path, *, weights: bool = True) -> None:
    target = target.expanduser().resolve()
    check_target(target)
    graphs = bundle.graphs
    ours = bundle.weights.manifest if weights else bundle.weights.without_contents()
    files = {**ours.files, MEF: graphs.manifest.files[MEF]}
    with staged_folder(target) as staging:
        check_space(staging, sum(record.size for record in files.values()))
        for name in files:
            shutil.copyfile((graphs if name == MEF else bundle.weights).path / name, staging / name)
        manifest = msgspec.structs.replace(
            ours, format_version=FORMAT_VERSION, files=files, graphs=graphs.manifest.graphs
        )
        manifest.write(staging)
        Folder.open(staging, verify=True)
        check_target(target)

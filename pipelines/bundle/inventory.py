"""The models that this machine has: built in our cache, or downloaded into the hub's."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from architectures.errors import CheckpointError
from architectures.registry import identify, is_built_in_draft
from architectures.weights.gguf.file_names import all_parts
from pipelines.bundle import cache
from pipelines.bundle.folder import Folder
from pipelines.bundle.graphs import would_run
from pipelines.bundle.manifest import Graphs
from pipelines.checkpoints.adapter_files import ADAPTER_WEIGHTS
from pipelines.checkpoints.description import read_json
from pipelines.checkpoints.gguf_tags import gguf_models, tags_of
from pipelines.errors import PipelinesError
from pipelines.options import ENCODINGS


@dataclass(frozen=True, order=True)
class LocalModel:
    name: str
    state: str
    size: int


def local_models() -> list[LocalModel]:
    built = list(_built())
    names = {model.name.casefold() for model in built}
    return sorted([*built, *(model for model in _downloaded() if model.name.casefold() not in names)])


def _built() -> Iterator[LocalModel]:
    """Without drafts, or what was built from files that have gone."""
    found, entries = {}, cache.entries()
    compiled = [entry.manifest.graphs for entry in entries if entry.manifest and entry.manifest.graphs]
    for entry in entries:
        manifest = entry.manifest
        if (
            not manifest
            or not manifest.contents
            or manifest.encoding not in ENCODINGS
            or is_built_in_draft(manifest.family)
        ):
            continue
        if all(Path(each).exists() for each in entry.origin):
            is_relative = entry.origin and not Path(manifest.source).is_absolute()
            name = entry.origin[-1] if is_relative else manifest.source
            state = _state(entry.path, compiled) + ("" if manifest.encoding == "auto" else f" as {manifest.encoding}")
            found[name, state] = LocalModel(name, state, entry.size)
    return iter(found.values())


def _state(weights: Path, compiled: list[Graphs]) -> str:
    try:
        folder = Folder.open(weights)
    except PipelinesError:
        return "damaged"
    return "built" if any(would_run(graphs, folder) for graphs in compiled) else "not compiled"


def _downloaded() -> Iterator[LocalModel]:
    from huggingface_hub import errors, scan_cache_dir

    with contextlib.suppress(errors.CacheNotFound):
        for repository in scan_cache_dir().repos:
            if repository.repo_type == "model" and (revision := repository.refs.get("main")):
                folder = revision.snapshot_path
                sizes = {file.file_path.relative_to(folder): file.size_on_disk for file in revision.files}
                yield from _models_in(repository.repo_id, folder, sizes)


def _models_in(name: str, folder: Path, sizes: dict[Path, int]) -> Iterator[LocalModel]:
    for first in gguf_models(map(str, sizes)):
        size = sum(sizes.get(part, 0) for part in all_parts(first))
        yield LocalModel(f"{name}:{tags_of([first])[0]}", "downloaded", size)
    size = sum(size for path, size in sizes.items() if path.suffix == ".safetensors")
    if Path(ADAPTER_WEIGHTS) in sizes:
        yield LocalModel(name, "adapter", size)
    elif size and _is_supported(folder):
        yield LocalModel(name, "downloaded", size)


def _is_supported(folder: Path) -> bool:
    try:
        family = identify(read_json(folder / "config.json"), pools=(folder / "modules.json").is_file())
    except (CheckpointError, OSError):
        return False
    return not is_built_in_draft(family)

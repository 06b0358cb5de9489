"""Finds the folder in which peft has saved an adapter, here or on the hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipelines.checkpoints.source import Source
from pipelines.errors import PipelinesError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_WANTED = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "chat_template.jinja", "tokenizer_config.json")
_OWN_WEIGHTS = {"model.safetensors", "model.safetensors.index.json"}


@dataclass(frozen=True)
class AdapterFiles:
    name: str
    folder: Path
    beside_base: bool
    """Whether a whole checkpoint lies in the same folder or repository."""

    def read(self, file: str = ADAPTER_CONFIG) -> dict[str, Any]:
        from pipelines.checkpoints.description import read_json

        return dict(read_json(self.folder / file))

    def base(self) -> tuple[str, str | None] | None:
        """The model that it was trained on, and its revision. None if that lies in the same folder."""
        if self.beside_base:
            return None
        config = self.read()
        name, revision = config.get("base_model_name_or_path"), config.get("revision")
        if not isinstance(name, str) or not name:
            raise PipelinesError(f"the adapter {self.name} does not name its base model; {self.remedy}")
        return name, revision if isinstance(revision, str) else None

    @property
    def remedy(self) -> str:
        return f"give the base as --model, and {self.name} as --adapter"


def find_adapter(name: str, *, force: bool = False) -> AdapterFiles:
    path = Path(name).expanduser()
    if path.suffix == ".gguf":
        raise PipelinesError(f"the adapter {name} is a GGUF file; give the folder that peft saved")
    if path.is_file():
        raise PipelinesError(f"the adapter {name} is a file; give the folder that has its {ADAPTER_CONFIG}")
    try:
        found = adapter_in(Source.parse(name, None, []), force=force)
    except PipelinesError as error:
        raise PipelinesError(f"the adapter {name} cannot be had: {error}") from error
    if found is None:
        raise PipelinesError(f"{name} is not a peft adapter: it has no {ADAPTER_CONFIG}")
    return found


def adapter_in(source: Source, *, force: bool = False) -> AdapterFiles | None:
    """Downloads it, if need be."""
    if source.tag or Path(source.name).expanduser().is_file():
        return None
    if source.local:
        folder, names = source.local, {path.name for path in source.local.iterdir()}
    else:
        folder, names = _on_hub(source, force)
    if ADAPTER_CONFIG not in names:
        return None
    return AdapterFiles(source.name, folder, "config.json" in names and not _OWN_WEIGHTS.isdisjoint(names))


def may_be_adapter(source: Source) -> bool:
    """Asks no server. A hub repository that was seen before is one only if that showed."""
    if source.local or not (commit := source.known_commit()):
        return True
    folder = source.hub_folder() / "snapshots" / commit
    return (folder / ADAPTER_CONFIG).is_file()


def _on_hub(source: Source, force: bool) -> tuple[Path, set[str]]:
    """Its folder in the hub's cache, and the names of all its files."""
    from pipelines.checkpoints.hub import Repository, cached_listing

    if not force and (commit := source.known_commit()):
        folder, names = source.hub_folder() / "snapshots" / commit, set(cached_listing(source, commit))
        if names and all((folder / name).is_file() for name in names.intersection(_WANTED)):
            return folder, names
    repository = Repository(source, force=force)
    if ADAPTER_CONFIG in repository.names:
        repository.fetch(_WANTED)
    return repository.folder, set(repository.names or (path.name for path in repository.folder.glob("*")))

"""Finds the folder in which peft has saved an adapter, here or on the hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipelines.bundle.source import Source
from pipelines.errors import PipelinesError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_WANTED = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "chat_template.jinja", "tokenizer_config.json")


@dataclass(frozen=True)
class AdapterFiles:
    name: str
    folder: Path

    def read(self, file: str = ADAPTER_CONFIG) -> dict[str, Any]:
        from pipelines.bundle.description import read_json

        return dict(read_json(self.folder / file))

    def base(self) -> tuple[str, str | None] | None:
        """The model that it was trained on, and its revision. None if that lies in the same folder."""
        if (self.folder / "config.json").is_file():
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
        found = adapter_in(Source.parse(name, None, []), force=force, expected=True)
    except PipelinesError as error:
        raise PipelinesError(f"the adapter {name} cannot be had: {error}") from error
    if found is None:
        raise PipelinesError(f"{name} is not a peft adapter: it has no {ADAPTER_CONFIG}")
    return found


def adapter_in(source: Source, *, force: bool = False, expected: bool = False) -> AdapterFiles | None:
    """Downloads it, if need be. Unless one is `expected`, the hub is not asked about a repository seen before."""
    if source.is_gguf:
        return None
    folder = source.local or _on_hub(source, force, expected)
    return AdapterFiles(source.name, folder) if (folder / ADAPTER_CONFIG).is_file() else None


def _on_hub(source: Source, force: bool, expected: bool) -> Path:
    if not force and (commit := source.known_commit()):
        folder = source.hub_folder() / "snapshots" / commit
        is_adapter = expected or (folder / ADAPTER_CONFIG).is_file()
        needed = (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if is_adapter else ("config.json",)
        if all((folder / name).is_file() for name in needed):
            return folder
    from pipelines.bundle.download import Repository

    repository = Repository(source, force=force)
    if ADAPTER_CONFIG in repository.names:
        repository.fetch([*_WANTED, "config.json"])
    return repository.folder

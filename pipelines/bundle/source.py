"""Where a checkpoint is, and whether it is still the one that a bundle was built from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipelines.errors import OptionError, PipelinesError

_REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_COMMIT = re.compile(r"[0-9a-f]{40}")
DESCRIPTION_FILES = (
    "*config.json",
    "config_sentence_transformers.json",
    "modules.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "*.safetensors.index.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "*.model",
    # sentence-transformers keeps its modules in numbered folders.
    "[0-9]*/config.json",
    "[0-9]*/model.safetensors",
)
"""Everything that a build reads, but for the main weights."""


@dataclass(frozen=True)
class Source:
    name: str
    local: Path | None
    """A checkpoint's folder; None for a hub repository."""
    revision: str | None
    weight_paths: tuple[Path, ...]
    """Absolute for a file on this machine; otherwise within the repository."""

    @classmethod
    def parse(cls, name: str, revision: str | None, weight_paths: Sequence[str]) -> "Source":
        path = Path(name).expanduser()
        if not name or not path.exists():
            if not _REPO_ID.fullmatch(name) or name.endswith(".gguf"):
                raise PipelinesError(f"model {name!r} is neither a path that exists nor a hub id such as owner/name")
            weights = tuple(_located(Path(each), Path()) for each in weight_paths)
            source = cls(name, None, revision, weights)
        elif revision:
            raise OptionError("revision", f"applies to a model on the hub, but {name} is on this machine")
        elif path.is_file():
            if weight_paths:
                raise OptionError("weight_path", f"does not go with {name}, which is a weight file itself")
            if path.suffix == ".safetensors":
                raise PipelinesError(f"{name} holds only weights; give the folder that has its config.json")
            source = cls(name, path.parent.absolute(), None, (path.absolute(),))
        else:
            weights = tuple(_located(Path(each), path.absolute()) for each in weight_paths)
            source = cls(name, path.resolve(), None, weights)
        for weight in source.weight_paths:
            if weight.is_absolute() and not weight.is_file():
                raise PipelinesError(f"the weight file {weight} does not exist")
        if source.is_gguf and len(source.weight_paths) > 1:
            raise OptionError("weight_path", "takes safetensors files, or one GGUF file")
        return source

    @property
    def is_gguf(self) -> bool:
        return any(path.suffix != ".safetensors" for path in self.weight_paths)

    def hub_folder(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE) / f"models--{self.name.replace('/', '--')}"

    def known_commit(self) -> str | None:
        """The commit that the hub client last saw for this revision. Asks no server."""
        revision = self.revision or "main"
        if _COMMIT.fullmatch(revision):
            return revision
        reference = self.hub_folder() / "refs" / revision
        return reference.read_text().strip() if reference.is_file() else None

    def origin(self) -> list[str]:
        """The same for every spelling of a local checkpoint's path, and for every state of its files."""
        if self.local is None:
            return []
        return [str(path.resolve()) for path in (self.local, *self.weight_paths)]

    def identity(self, commit: str | None = None) -> list[object]:
        """Changes whenever the checkpoint does."""
        weights = [_stamp(path) if path.is_absolute() else str(path) for path in self.weight_paths]
        if self.local is None:
            return [self.name, commit, weights]
        if self.is_gguf:
            return [weights]
        files = {path for pattern in (*DESCRIPTION_FILES, "*.safetensors") for path in self.local.glob(pattern)}
        return [[_stamp(path) for path in sorted(files) if path.is_file()], weights]


def _stamp(path: Path) -> list[object]:
    status = path.stat()
    return [str(path.parent.resolve() / path.name), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _located(weight: Path, folder: Path) -> Path:
    """A file that exists as it is named; any other is looked for in the model's folder."""
    return weight.absolute() if weight.is_file() else folder / weight

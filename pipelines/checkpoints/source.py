"""Where a checkpoint is, and whether it is still the one that a bundle was built from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from architectures.weights.gguf.file_names import all_parts
from pipelines.errors import OptionError, PipelinesError

_HUB_NAME = re.compile(r"(?P<repository>(\w[\w.-]*/)?\w[\w.-]*)(:(?P<tag>\w[\w.-]*))?")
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
    """Absolute for a file on this machine; otherwise within the repository. Of a split GGUF file, every part."""
    tag: str | None = None
    """Chooses one of a repository's GGUF files, once their names are known."""

    @classmethod
    def parse(cls, name: str, revision: str | None, weight_paths: Sequence[str]) -> "Source":
        path = Path(name).expanduser()
        if not name or not path.exists():
            source = cls._on_hub(name, revision, weight_paths)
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
        if source.is_gguf and source.weight_paths:
            return replace(source, weight_paths=_gguf_parts(source.weight_paths))
        return source

    @classmethod
    def _on_hub(cls, name: str, revision: str | None, weight_paths: Sequence[str]) -> "Source":
        parsed = _HUB_NAME.fullmatch(name)
        if not parsed or name.endswith(".gguf"):
            raise PipelinesError(
                f"model {name!r} is neither a path that exists nor a hub id such as owner/name or owner/name:Q4_K_M"
            )
        repository, tag = parsed["repository"], parsed["tag"]
        if tag and weight_paths:
            raise OptionError("weight_path", f"does not go with {name}, whose tag chooses the weight file")
        if tag and Path(repository).exists():
            raise PipelinesError(
                f"the tag {tag} applies to a model on the hub, but {repository} is on this machine; "
                "give the path of the GGUF file"
            )
        return cls(name, None, revision, tuple(_located(Path(each), Path()) for each in weight_paths), tag)

    @property
    def repository(self) -> str:
        """The hub's id for it."""
        return self.name.removesuffix(f":{self.tag}") if self.tag else self.name

    @property
    def is_gguf(self) -> bool:
        return self.tag is not None or any(path.suffix != ".safetensors" for path in self.weight_paths)

    def hub_folder(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE) / f"models--{self.repository.replace('/', '--')}"

    def reference_file(self) -> Path:
        """Where the hub's cache keeps the commit of this branch or tag."""
        return self.hub_folder() / "refs" / (self.revision or "main")

    def known_commit(self) -> str | None:
        """The commit that was last seen for this revision. Asks no server."""
        if self.revision and _COMMIT.fullmatch(self.revision):
            return self.revision
        reference = self.reference_file()
        return reference.read_text().strip() if reference.is_file() else None

    def origin(self) -> list[str]:
        """The same for every spelling of a local checkpoint's path, and for every state of its files."""
        if self.local is None:
            return []
        return [str(path.resolve()) for path in (self.local, *self.weight_paths)]

    def identity(self, commit: str | None = None) -> list[object]:
        """Changes whenever the checkpoint does."""
        weights = [_stamp(path) if path.is_absolute() else str(path) for path in self.weight_paths]
        if self.tag:
            return [self.repository, commit, self.tag.upper()]
        if self.local is None:
            return [self.name, commit, weights]
        if self.is_gguf:
            return [weights]
        files = {path for pattern in (*DESCRIPTION_FILES, "*.safetensors") for path in self.local.glob(pattern)}
        return [[_stamp(path) for path in sorted(files) if path.is_file()], weights]


def covers(name: str, other: str) -> bool:
    """Whether two names are one model's. A repository without a tag stands for all of its tags."""
    ours, theirs = _HUB_NAME.fullmatch(name), _HUB_NAME.fullmatch(other)
    if not ours or not theirs or not theirs["tag"]:
        return name == other
    same_tag = not ours["tag"] or ours["tag"].upper() == theirs["tag"].upper()
    return same_tag and ours["repository"] == theirs["repository"]


def _gguf_parts(named: tuple[Path, ...]) -> tuple[Path, ...]:
    """The same whichever parts were named. Whoever reads them names any that are missing."""
    parts = all_parts(named[0])
    if not set(named) <= set(parts):
        raise OptionError("weight_path", "takes safetensors files, or one GGUF file, or its parts from one folder")
    return tuple(part for part in parts if not part.is_absolute() or part.is_file())


def _stamp(path: Path) -> list[object]:
    status = path.stat()
    return [str(path.parent.resolve() / path.name), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _located(weight: Path, folder: Path) -> Path:
    """A file that exists as it is named; any other is looked for in the model's folder."""
    return weight.absolute() if weight.is_file() else folder / weight

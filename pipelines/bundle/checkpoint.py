"""Reads a checkpoint folder or a GGUF file, and notes whatever in it will not be followed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from architectures.config import ModelConfig
from architectures.errors import CheckpointError
from architectures.matching import match_tensors, name_some
from architectures.registry import ARCHITECTURES
from architectures.weights.checkpoint import Stored, read_safetensors
from architectures.weights.gguf_file import GGUFFile
from architectures.weights.gguf_names import all_parts
from pipelines.bundle import description
from pipelines.bundle.download import Repository
from pipelines.bundle.gguf_tags import gguf_models, tags_of
from pipelines.bundle.gguf_vocabulary import read_gguf_vocabulary
from pipelines.bundle.manifest import Embedding
from pipelines.bundle.sentence_files import read_sentence_files
from pipelines.bundle.source import Source
from pipelines.bundle.vocabulary import Vocabulary, read_vocabulary


@dataclass(frozen=True)
class Checkpoint:
    family: str
    config: ModelConfig
    tensors: Mapping[str, Stored]
    """Under the names that the family's `weights` uses."""
    vocabulary: Vocabulary
    generation: dict[str, Any]
    notices: list[str]
    embedding: Embedding | None = None


def read_checkpoint(source: Source, repository: Repository | None) -> Checkpoint:
    files = _Files(source, repository)
    if source.is_gguf:
        paths = list(source.weight_paths)
        if repository and source.tag:
            paths = all_parts(repository.find_tagged(source.tag))
        return _read_gguf(GGUFFile(files.fetch(paths)[0]), source.name)
    if repository:
        if not source.weight_paths:
            _refuse_only_gguf(repository.names, source.name)
        repository.fetch_description()
    return _read_folder(files, source)


def _refuse_only_gguf(files: list[str], name: str) -> None:
    """Such a repository may well have a config.json."""
    if any(file.endswith(".safetensors") for file in files):
        return
    if tags := tags_of(gguf_models(files)):
        raise CheckpointError(
            f"{name} has GGUF files and no safetensors; choose one as {name}:TAG, or with --weight-path. "
            f"Its tags are: {', '.join(tags)}"
        )


class _Files:
    """A checkpoint's files, here or on the hub."""

    def __init__(self, source: Source, repository: Repository | None) -> None:
        folder = repository.folder if repository else source.local
        assert folder is not None
        self.folder, self._name, self._repository = folder, source.name, repository

    def fetch(self, paths: list[Path]) -> list[Path]:
        listed = set(self._repository.names if self._repository else ())
        for path in paths:  # Before any is downloaded.
            if str(path) not in listed and not (self.folder / path).is_file():
                hint = self._other_weights() if path.name == "model.safetensors" else ""
                raise CheckpointError(f"{self._name} has no file {path}{hint}")
        if self._repository:
            self._repository.fetch(map(str, paths))
        return [self.folder / path for path in paths]

    def _other_weights(self) -> str:
        if self._repository:
            names = sorted(self._repository.names)
        else:
            names = sorted(path.name for path in self.folder.iterdir())
        if usable := [name for name in names if name.endswith((".safetensors", ".gguf")) and "/" not in name]:
            return f"; to use {usable[0]}, name it with --weight-path"
        if pickled := [name for name in names if name.startswith("pytorch_model") and name.endswith(".bin")]:
            return (
                f", only {pickled[0]}, which takes torch to read; load the model with transformers, "
                "and save_pretrained() writes it as safetensors"
            )
        return "; weights must be safetensors or GGUF"


def _read_gguf(file: GGUFFile, name: str) -> Checkpoint:
    biases: Any = file.biases()
    config = replace(description.parse_config(file.family, file.config(), name), **biases)
    match = match_tensors(ARCHITECTURES[file.family], config, file.tensors())
    # llama.cpp leaves no tensor unused, so one that we lack is part of the model. A classifier's head is not.
    if needed := [tensor for tensor in match.unused if not tensor.startswith("cls.")]:
        raise CheckpointError(f"{name} has tensors that are not supported in a {file.family}: {name_some(needed)}")
    vocabulary, generation = read_gguf_vocabulary(file)
    notices = [*vocabulary.notices, *_unused_notices(match.unused, embeds=False)]
    notices += [f"sets {key} = {file.decimal(key)!r}, which is not supported and is ignored" for key in file.unread()]
    return Checkpoint(file.family, match.config, match.tensors, vocabulary, generation, notices)


def _read_folder(files: _Files, source: Source) -> Checkpoint:
    folder = files.folder
    family, config = description.read_config(folder, source.name)
    architecture = ARCHITECTURES[family]
    vocabulary = read_vocabulary(folder, source.name, is_decoder=architecture.kind == "decoder")
    embedding, dense, notices = None, dict[str, Stored](), list[str]()
    if architecture.kind == "encoder":
        saved = read_sentence_files(folder, vocabulary)
        embedding, dense, vocabulary = saved.embedding, saved.tensors, saved.vocabulary
        if saved.pools:
            config = config.without_score_head()
    elif (folder / "modules.json").is_file():
        notices.append("has sentence-transformers modules, which are not used: a model of this kind only generates")

    weights = files.fetch(list(source.weight_paths) or description.find_weight_files(folder))
    match = match_tensors(architecture, config, read_safetensors(weights))
    notices += [*vocabulary.notices, *_unused_notices(match.unused, embeds=embedding is not None)]
    generation = description.read_generation(folder)
    return Checkpoint(family, match.config, match.tensors | dense, vocabulary, generation, notices, embedding)


def _unused_notices(unused: list[str], *, embeds: bool) -> list[str]:
    if not unused:
        return []
    if embeds:
        return [f"has a head or other tensors that are not used ({name_some(unused)}); only its encoder runs"]
    return [f"has tensors that its config does not call for, which are not used: {name_some(unused)}"]

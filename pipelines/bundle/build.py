"""Turns a checkpoint into the contents of a bundle: packed weights, a tokenizer and defaults."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from architectures.config import ModelConfig
from architectures.errors import CheckpointError
from architectures.registry import ARCHITECTURES
from architectures.weights.checkpoint import Stored, read_safetensors
from architectures.weights.gguf_file import GGUFFile
from architectures.weights.packing import choose_recipes, make_tensor
from architectures.weights.recipes import Recipe
from pipelines.atomic import check_space
from pipelines.bundle import description, sentence_files
from pipelines.bundle.download import Repository
from pipelines.bundle.folder import ALIGNMENT, lay_out, weight_specs
from pipelines.bundle.gguf_vocabulary import read_gguf_vocabulary
from pipelines.bundle.manifest import TOKENIZER, WEIGHTS, Contents, Embedding, FileRecord, Manifest
from pipelines.bundle.progress import working
from pipelines.bundle.source import Source


@dataclass(frozen=True)
class Checkpoint:
    family: str
    config: ModelConfig
    tensors: Mapping[str, Stored]
    """Under the names that the family's `weights` uses."""
    vocabulary: description.Vocabulary
    generation: dict[str, Any]
    embedding: Embedding | None = None


def read_checkpoint(source: Source, repository: Repository | None) -> Checkpoint:
    folder = repository.folder if repository else source.local
    assert folder is not None

    def fetch(paths: list[Path]) -> list[Path]:
        if repository:
            repository.fetch(map(str, paths))
        for path in paths:
            if not (folder / path).is_file():
                hint = "; weights must be safetensors or GGUF" if path.name == "model.safetensors" else ""
                raise CheckpointError(f"{source.name} has no file {path}{hint}")
        return [folder / path for path in paths]

    if source.is_gguf:
        file = GGUFFile(fetch(list(source.weight_paths))[0])
        config = description.parse_config(file.family, file.config(), source.name)
        return Checkpoint(file.family, config, file.tensors(), *read_gguf_vocabulary(file))

    if repository:
        repository.fetch_description()
    family, config = description.read_config(folder, source.name)
    architecture = ARCHITECTURES[family]
    vocabulary = description.read_vocabulary(folder, source.name)
    embedding, dense = None, dict[str, Stored]()
    if architecture.kind == "encoder":
        embedding, dense = sentence_files.read_embedding(folder)
        vocabulary = sentence_files.adjust_vocabulary(folder, vocabulary)
    stored = read_safetensors(fetch(list(source.weight_paths) or _weight_files(folder)))
    tensors = {name: stored[spelling] for name, spelling in architecture.names(stored).items()}
    return Checkpoint(family, config, tensors | dense, vocabulary, description.read_generation(folder), embedding)


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.is_file() or (folder / "model.safetensors").is_file():
        return [Path("model.safetensors")]
    return [Path(name) for name in sorted(set(description.read_json(index).get("weight_map", {}).values()))]


def write_contents(checkpoint: Checkpoint, name: str, encoding: str, target: Path) -> None:
    specs = weight_specs(checkpoint.family, checkpoint.config, checkpoint.embedding)
    recipes = choose_recipes(specs, checkpoint.tensors, encoding)
    tensors = {key: recipe.info for key, recipe in recipes.items()}
    offsets, size = lay_out(tensors)
    check_space(target, size)
    with working(f"Packing the weights of {name}"):
        with (target / WEIGHTS).open("wb") as file:
            for recipe in recipes.values():
                file.write(make_tensor(recipe, checkpoint.tensors).data)
                file.write(bytes(-recipe.info.size % ALIGNMENT))
        vocabulary = checkpoint.vocabulary
        (target / TOKENIZER).write_text(vocabulary.tokenizer.to_str(), encoding="utf-8")
        Manifest(
            source=name,
            family=checkpoint.family,
            encoding=encoding,
            config=msgspec.to_builtins(checkpoint.config),
            tensors=tensors,
            offsets=offsets,
            files={each: FileRecord.of(target / each) for each in (WEIGHTS, TOKENIZER)},
            contents=Contents(
                fingerprint=fingerprint(checkpoint.config, recipes, checkpoint.tensors),
                special_tokens=vocabulary.special_tokens,
                chat_template=vocabulary.chat_template,
                token_limit=vocabulary.token_limit,
                generation=checkpoint.generation,
                embedding=checkpoint.embedding,
            ),
        ).write(target)


def fingerprint(config: ModelConfig, recipes: Mapping[str, Recipe], tensors: Mapping[str, Stored]) -> str:
    """Snapshots name their model by this, so it depends neither on layouts nor on fields left at their default."""
    digest = hashlib.sha256(json.dumps(_chosen_fields(config), sort_keys=True).encode())
    for name in sorted({name for recipe in recipes.values() for name in recipe.spec.sources} & tensors.keys()):
        digest.update(f"{name} {tensors[name].dtype}".encode())
        digest.update(tensors[name].rows().data)
    return digest.hexdigest()


def _chosen_fields(record: Any) -> Any:
    if not dataclasses.is_dataclass(record):
        return record
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: _chosen_fields(value) for field, value in values if value != field.default}

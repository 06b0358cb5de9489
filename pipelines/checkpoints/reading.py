"""Reads a checkpoint folder or a GGUF file, and notes whatever in it will not be followed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from architectures.config import ModelConfig
from architectures.errors import CheckpointError
from architectures.families.drafts import qwen3_5_mtp
from architectures.family import Kind, without_own_head
from architectures.matching import Match, has_tensors, match_tensors, name_some
from architectures.registry import ARCHITECTURES, TEXT_HALVES, generates
from architectures.weights.gguf.config import hub_config, own_fields
from architectures.weights.gguf.file import FAMILIES, GGUFFile
from architectures.weights.gguf.file_names import all_parts
from architectures.weights.gguf.tensors import hub_tensors
from architectures.weights.stored import Stored, read_safetensors
from pipelines.checkpoints import description
from pipelines.checkpoints.contents import Embedding
from pipelines.checkpoints.gguf_tags import draft_file_for, gguf_models, tags_of
from pipelines.checkpoints.gguf_vocabulary import read_gguf_vocabulary
from pipelines.checkpoints.hub import Repository
from pipelines.checkpoints.sentence_files import SentenceModel, read_sentence_files
from pipelines.checkpoints.source import Source
from pipelines.checkpoints.unsupported_settings import unread_notice
from pipelines.checkpoints.uses import Use, check_use
from pipelines.checkpoints.vocabulary import Vocabulary, read_vocabulary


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
    has_pooling_module: bool = False
    """Whether its own files say how to pool. Any other encoder gets the usual `embedding`."""
    draft_layers: Match | None = None
    """Those of a built-in draft that it holds beside its own."""
    draft_file: str | None = None
    """Or the GGUF file of its repository that has them."""

    def built_in_draft(self, name: str) -> "Checkpoint":
        if self.draft_layers is None:
            raise CheckpointError(f"{name} has no layers for guessing ahead")
        return Checkpoint("qwen3_5_mtp", self.draft_layers.config, self.draft_layers.tensors, self.vocabulary, {}, [])


def read_checkpoint(source: Source, repository: Repository | None, use: Use | None = None) -> Checkpoint:
    """One whose description rules out the `use` is refused before its weights are downloaded."""
    files = _Files(source, repository)
    if source.is_gguf:
        check_use(source.name, use, generates=True, pools=False, classifies=False)
        paths = list(source.weight_paths)
        if repository and source.tag:
            paths = all_parts(repository.find_tagged(source.tag))
        checkpoint = _read_gguf(GGUFFile(files.fetch(paths)[0]), source.name)
        draft_file = draft_file_for(paths[0], map(Path, repository.names)) if repository else None
        return replace(checkpoint, draft_file=str(draft_file)) if draft_file else checkpoint
    if repository:
        if not source.weight_paths:
            _refuse_only_gguf(repository.names, source.name)
        repository.fetch_description()
    return _read_folder(files, source, use)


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
    family = FAMILIES[file.architecture]
    held: Any = own_fields(file)
    config = replace(description.parse_config(family, hub_config(file), name), **held)
    stored = hub_tensors(file)
    match = match_tensors(ARCHITECTURES[family], config, stored)
    # llama.cpp leaves no tensor unused, so one that we lack is part of the model. A classifier's head is not.
    if needed := [tensor for tensor in match.unused if not tensor.startswith("cls.")]:
        raise CheckpointError(f"{name} has tensors that are not supported in a {family}: {name_some(needed)}")
    vocabulary, generation = read_gguf_vocabulary(file)
    notices = [*vocabulary.notices, *_unused_notices(match.unused, embeds=False), *_context_notices(config)]
    notices += [unread_notice(key, file.decimal(key)) for key in file.unread()]
    checkpoint = Checkpoint(family, match.config, match.tensors, vocabulary, generation, notices)
    checkpoint = _with_draft_layers(checkpoint, config, stored)
    is_only_draft = checkpoint.draft_layers and not any(tensor.startswith("model.layers.") for tensor in stored)
    return checkpoint.built_in_draft(name) if is_only_draft else checkpoint


def _with_draft_layers(checkpoint: Checkpoint, config: Any, stored: Mapping[str, Stored]) -> Checkpoint:
    """Of the built-in drafts, only Qwen3.5's lies among its model's tensors."""
    architecture = qwen3_5_mtp.QWEN3_5_MTP
    if checkpoint.family not in architecture.guesses_for or not architecture.names(stored):
        return checkpoint
    config = qwen3_5_mtp.config_for(config)
    if has_tensors(architecture, config, stored):
        return replace(checkpoint, draft_layers=match_tensors(architecture, config, stored))
    notice = "has a layer for guessing ahead that is incomplete or of another shape, and is not used"
    return replace(checkpoint, notices=[*checkpoint.notices, notice])


def _read_folder(files: _Files, source: Source, use: Use | None) -> Checkpoint:
    folder = files.folder
    family, config = description.read_config(folder, source.name)
    architecture, raw = ARCHITECTURES[family], description.read_json(folder / "config.json")
    may_generate = architecture.kind != "encoder" and generates(raw)
    vocabulary = read_vocabulary(folder, source.name, is_decoder=architecture.kind == "decoder" and may_generate)
    saved, notices = _sentence_model(folder, vocabulary, architecture.kind, may_generate=may_generate)
    pools = saved is not None or not may_generate
    check_use(source.name, use, generates=may_generate, pools=pools, classifies=config.score_head is not None)
    stored = read_safetensors(files.fetch(list(source.weight_paths) or description.find_weight_files(folder)))

    embedding, dense = None, dict[str, Stored]()
    if saved:
        embedding, dense, vocabulary = saved.embedding, saved.tensors, saved.vocabulary
        is_bare = "embed_tokens.weight" in stored and not embedding.score_tokens  # Whatever its config calls it
        if may_generate and not is_bare:
            embedding = msgspec.structs.replace(embedding, generates=True)
        elif architecture.kind == "decoder":
            config = without_own_head(config)
        if saved.pools or (len(config.labels) > 1 and not has_tensors(architecture, config, stored)):
            config = config.without_score_head()
    match = match_tensors(architecture, config, stored)

    unused = match.unused
    if raw["model_type"] in TEXT_HALVES:
        notices.append("is multimodal; only its text half runs, and images and audio are refused")
        unused = [name for name in unused if "language_model" in name]
    notices += [*vocabulary.notices, *_unused_notices(unused, embeds=embedding is not None), *_context_notices(config)]
    generation = description.read_generation(folder)
    tensors, has_module = match.tensors | dense, bool(saved and saved.pools)
    checkpoint = Checkpoint(family, match.config, tensors, vocabulary, generation, notices, embedding, has_module)
    return _with_draft_layers(checkpoint, config, stored)


def _sentence_model(
    folder: Path, vocabulary: Vocabulary, kind: Kind, *, may_generate: bool
) -> tuple[SentenceModel | None, list[str]]:
    """With notices. A model that generates does so even if its modules cannot be followed."""
    if not may_generate:
        return read_sentence_files(folder, vocabulary, causal=kind == "decoder"), []
    if not (folder / "modules.json").is_file():
        return None, []
    reason = "a model of this kind only generates"
    if kind == "decoder":
        try:
            return read_sentence_files(folder, vocabulary, causal=True, has_head=True), []
        except CheckpointError as error:
            reason = str(error)
    return None, [f"has sentence-transformers modules, which are not used: {reason}"]


def _context_notices(config: ModelConfig) -> list[str]:
    if not config.short_positions:
        return []
    return [
        f"has long RoPE: it takes {config.short_positions} tokens, or up to {config.max_positions} "
        "if --max-length asks for more, which changes the scores of short texts too"
    ]


def _unused_notices(unused: list[str], *, embeds: bool) -> list[str]:
    if not unused:
        return []
    if embeds:
        return [f"has a head or other tensors that are not used ({name_some(unused)}); only its encoder runs"]
    return [f"has tensors that its config does not call for, which are not used: {name_some(unused)}"]

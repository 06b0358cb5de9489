"""Turns a checkpoint into the contents of a bundle: packed weights, a tokenizer and defaults."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from architectures.config import ModelConfig
from architectures.registry import EMBEDDERS_IN_INT16
from architectures.weights.packing import choose_recipes, conversions, make_pieces
from architectures.weights.recipes import Recipe
from architectures.weights.stored import Stored
from dataprocessing.chat import BrokenTemplateError, ChatTemplate
from pipelines.bundle.folder import ALIGNMENT, lay_out, weight_specs
from pipelines.bundle.manifest import TOKENIZER, WEIGHTS, FileRecord, Manifest
from pipelines.checkpoints.contents import Contents
from pipelines.checkpoints.reading import Checkpoint
from pipelines.system.atomic import check_space
from pipelines.system.memory import available_memory, check_weights_fit, human_size
from pipelines.system.processor import has_int16_dots
from pipelines.system.progress import working

_log = logging.getLogger("pipelines")


def write_contents(checkpoint: Checkpoint, name: str, encoding: str, target: Path, *, widen: bool, runs: bool) -> None:
    """`widen` is that of `choose_recipes`. If the model `runs` on this machine, it must fit its memory."""
    specs = weight_specs(checkpoint.family, checkpoint.config, checkpoint.embedding)
    chosen = "int16" if encoding == "auto" and _suits_int16(checkpoint) else encoding
    recipes = choose_recipes(specs, checkpoint.tensors, chosen, widen=widen)
    tensors = {key: recipe.info for key, recipe in recipes.items()}
    offsets, size = lay_out(tensors)
    if chosen == "auto":
        for new, old in conversions(recipes, checkpoint.tensors).items():
            types = ", ".join(sorted(old)).upper()
            _log.warning("Tensors of type %s are converted to %s; the weights take %s.", types, new, human_size(size))
    if runs:
        check_weights_fit(name, size, available_memory())
    check_space(target, size)
    with working(f"Packing the weights of {name}"):
        with (target / WEIGHTS).open("wb") as file:
            for recipe in recipes.values():
                file.writelines(piece.data for piece in make_pieces(recipe, checkpoint.tensors))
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
                tool_template=vocabulary.tool_template,
                response_template=vocabulary.response_template,
                token_limit=vocabulary.token_limit,
                generation=checkpoint.generation,
                embedding=checkpoint.embedding,
                tokenizing=vocabulary.tokenizing,
                has_draft_layers=checkpoint.draft_layers is not None,
                draft_file=checkpoint.draft_file,
                notices=checkpoint.notices + _template_notices(vocabulary.chat_template),
            ),
        ).write(target)


def _suits_int16(checkpoint: Checkpoint) -> bool:
    """Only a model that is made for unit vectors does: scores, other vectors and hidden states would move too far."""
    recipe = checkpoint.embedding
    if not (recipe and checkpoint.has_pooling_module and checkpoint.family in EMBEDDERS_IN_INT16 and has_int16_dots()):
        return False
    return not recipe.scores and [step.kind for step in recipe.steps] == ["normalize"]


def _template_notices(source: str | None) -> list[str]:
    """Found here, so that a start need not compile the template."""
    try:
        ChatTemplate(source or "", {})
    except BrokenTemplateError as error:
        return [f"has a chat template that is broken ({error.fault}), so it takes raw prompts only"]
    return []


def fingerprint(config: ModelConfig, recipes: Mapping[str, Recipe], tensors: Mapping[str, Stored]) -> str:
    """Snapshots name their model by this, so it depends neither on layouts nor on fields left at their default."""
    digest = hashlib.sha256(json.dumps(_chosen_fields(config), sort_keys=True).encode())
    is_stack = {name: recipe.info.experts > 0 for recipe in recipes.values() for name in recipe.spec.sources}
    for name in sorted(is_stack.keys() & tensors.keys()):
        digest.update(f"{name} {tensors[name].dtype}".encode())
        parts = tensors[name].items() if is_stack[name] else [tensors[name]]
        for part in parts:
            digest.update(part.rows().data)
    return digest.hexdigest()


def _chosen_fields(record: Any) -> Any:
    if not dataclasses.is_dataclass(record):
        return record
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: _chosen_fields(value) for field, value in values if value != field.default}

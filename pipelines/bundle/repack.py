"""Packs other weights for graphs that are already compiled."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from architectures.plan import GraphPlan
from architectures.weights.layouts import unpack
from architectures.weights.packing import check_sources, each_expert, make_pieces
from architectures.weights.quantize import widen
from architectures.weights.recipes import Recipe
from architectures.weights.specs import Array
from architectures.weights.stacks import stack_experts
from architectures.weights.stored import Stored
from architectures.weights.types import WEIGHT_TYPES
from kvcache.alignment import aligned_zeros
from pipelines.bundle.resolve import open_repository
from pipelines.checkpoints.adapter_files import adapter_in
from pipelines.checkpoints.reading import read_checkpoint
from pipelines.checkpoints.source import Source
from pipelines.errors import PipelinesError

_log = logging.getLogger("pipelines")
Tensors = Mapping[str, Stored]


def matching_checkpoint(plan: GraphPlan, name: str) -> Tensors:
    source = Source.parse(name, None, [])
    if adapter_in(source):
        raise PipelinesError(f"{name} holds a peft adapter; with_adapter() applies it")
    checkpoint = read_checkpoint(source, open_repository(source))
    theirs = vars(checkpoint.config)
    for key, value in vars(plan.config).items():
        if value != theirs.get(key):
            raise PipelinesError(f"{name} does not fit the model: its {key} is {theirs.get(key)}, not {value}")
    return checkpoint.tensors


def named_arrays(plan: GraphPlan, recipes: Mapping[str, Recipe], given: Mapping[str, np.ndarray]) -> Tensors:
    """Under the family's own names. Any tensor that is tied to the embeddings stands for them."""
    known = {name for recipe in recipes.values() for name in recipe.spec.sources}
    arrays = {name: Stored.of(np.asarray(array)) for name, array in given.items()}
    stored = stack_experts(arrays, interleaved=plan.architecture.interleaves_experts)
    spellings = plan.architecture.names(stored)
    if "lm_head.weight" not in given:  # T5 would let the embeddings stand in for it.
        spellings.pop("lm_head.weight", None)
    if plan.has_tiled_heads and (moved := next((name for name in given if ".linear_attn." in name), None)):
        raise PipelinesError(f"{moved} cannot be replaced in a GGUF file, whose heads are in another order")
    used: dict[str, str] = {}
    for name, spelling in spellings.items():
        tied = name in plan.architecture.ties and name not in known
        if not tied and name not in known:
            raise PipelinesError(f"the model has no weight named {spelling}; names are those of its checkpoint")
        first = used.setdefault(plan.architecture.ties[0] if tied else name, spelling)
        if first != spelling and not np.array_equal(given[first], given[spelling]):
            raise PipelinesError(f"{first} and {spelling} are tied in this model, but they are given different values")
    return {name: stored[spelling] for name, spelling in used.items()}


def can_write(recipes: Mapping[str, Recipe], tensors: Tensors) -> bool:
    """Whether each of these tensors is in its matrix's type already, or can be converted to it."""
    return all(
        WEIGHT_TYPES[recipe.info.dtype].writable or tensors[name].dtype == recipe.info.dtype
        for recipe in recipes.values()
        for name in recipe.spec.sources.keys() & tensors.keys()
    )


def repack(
    recipes: Mapping[str, Recipe], tensors: Tensors, current: Mapping[str, np.ndarray] | None
) -> dict[str, np.ndarray]:
    """With the `current` weights, the parts of a joined tensor that are not given stay as they are."""
    packed, rounded = {}, False
    for name, recipe in recipes.items():
        sources = tensors
        if current and not recipe.spec.sources.keys() <= tensors.keys():
            sources = {**_parts(recipe, current[name]), **tensors}
        check_sources(recipe.spec, sources)
        room = aligned_zeros(recipe.info.size).reshape(recipe.info.stored_shape)
        packed[name] = np.concatenate(list(make_pieces(recipe, sources)), out=room)
        pieces = zip(each_expert(recipe, sources), np.split(packed[name], recipe.info.experts or 1), strict=True)
        rounded = rounded or any(_loses_precision(*expert, piece) for expert, piece in pieces)
    if rounded:
        _log.warning("The new weights were rounded to the model's encoding; load it as float32 to keep them exact.")
    return packed


def _parts(recipe: Recipe, stored: np.ndarray) -> dict[str, Stored]:
    spec, info, shapes = recipe.spec, recipe.info, recipe.spec.sources
    if isinstance(spec, Array):
        sizes = [shape[-1] for shape in shapes.values()]
        stack = next(iter(shapes.values()))[:-1]  # The biases of experts have a row for each.
        values = stored.view(np.float32).reshape(*stack, -1) - np.float32(spec.offset)
        return dict(zip(shapes, map(Stored.of, np.split(values, np.cumsum(sizes), axis=-1)), strict=False))
    matrices = [unpack(each, replace(info, experts=0)) for each in np.split(stored, info.experts or 1)]
    rows = np.stack(matrices) if info.experts else matrices[0]
    parts = zip(shapes.items(), np.split(rows, np.cumsum(list(spec.parts.values())), axis=-2), strict=False)
    return {name: Stored(info.dtype, shape, part.view) for (name, shape), part in parts}


def _loses_precision(recipe: Recipe, sources: Tensors, packed: np.ndarray) -> bool:
    spec = recipe.spec
    if isinstance(spec, Array) or recipe.info.dtype == "float32":
        return False
    parts = np.split(widen(packed, recipe.info), np.cumsum(list(spec.parts.values()))[:-1])
    return any(
        not np.array_equal(part.T if spec.transposed else part, spec.in_order(sources[name].floats()))
        for name, part in zip(spec.parts, parts, strict=True)
        if sources[name].dtype != recipe.info.dtype
    )

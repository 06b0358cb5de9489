"""Which checkpoint tensors make up each tensor of a bundle, and the shape that it must have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from architectures.errors import CheckpointError
from architectures.weights.specs import Array, Matrix, Spec, TensorInfo, piece_name, pieces
from architectures.weights.types import WEIGHT_TYPES


@dataclass(frozen=True)
class Recipe:
    spec: Spec
    """A matrix here has parts of one type, and no biases: those have a recipe of their own."""
    info: TensorInfo


def matrix_recipes(name: str, spec: Matrix, runs: Sequence[tuple[str, int]]) -> dict[str, Recipe]:
    """One piece for each run, given as a type and a number of parts."""
    recipes, start = {}, 0
    for index, (dtype, count) in enumerate(runs):
        parts = dict(list(spec.parts.items())[start : start + count])
        rows = sum(parts.values())
        layout: Literal["panels", "gated-panels"] = "gated-panels" if spec.gated else "panels"
        piece = piece_name(name, index)
        info = TensorInfo(dtype, layout, (rows, spec.inputs), spec.experts)
        recipes[piece] = Recipe(replace(spec, parts=parts, biases=()), info)
        if spec.biases:
            sources = {bias: spec.sources[bias] for bias in spec.biases[start : start + count]}
            joined = Array(
                sources, (spec.experts or 1, rows), lambda *each: np.atleast_2d(spec.in_order(np.hstack(each)))
            )
            recipes[f"{piece}.bias"] = array_recipe(joined)
        start += count
    return recipes


def array_recipe(spec: Array) -> Recipe:
    return Recipe(spec, TensorInfo("float32", "plain", spec.shape))


def recover_recipes(specs: Mapping[str, Spec], tensors: Mapping[str, TensorInfo]) -> dict[str, Recipe]:
    """The recipes of a bundle's tensors. Refuses any that is not as its config requires: MAX would read past it."""
    recipes: dict[str, Recipe] = {}
    for name, spec in specs.items():
        if isinstance(spec, Array):
            recipes[name] = array_recipe(spec)
        elif name not in tensors:
            raise CheckpointError(f"tensor {name} is missing")
        else:
            recipes |= matrix_recipes(name, spec, _runs(name, spec, tensors))
    for name in recipes.keys() | tensors.keys():
        wanted = recipes[name].info if name in recipes else None
        if tensors.get(name) != wanted:
            raise CheckpointError(f"tensor {name} is {tensors.get(name)}, but the config needs {wanted}")
    return recipes


def _runs(name: str, spec: Matrix, tensors: Mapping[str, TensorInfo]) -> list[tuple[str, int]]:
    ends = np.cumsum([0, *spec.parts.values()]).tolist()
    runs, rows = [], 0
    for piece in pieces(name, tensors):
        info = tensors[piece]
        if info.dtype not in WEIGHT_TYPES or rows + info.shape[0] not in ends:
            break
        runs.append((info.dtype, ends.index(rows + info.shape[0]) - ends.index(rows)))
        rows += info.shape[0]
    if rows != ends[-1]:
        raise CheckpointError(f"tensor {name} is {tensors[name]}, but the config needs {(ends[-1], spec.inputs)}")
    return runs

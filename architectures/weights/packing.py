"""Checks a checkpoint against a family's weights, chooses each tensor's type, and packs it."""

import itertools
import logging
from collections.abc import Mapping

import numpy as np

from architectures.errors import CheckpointError
from architectures.weights.checkpoint import OTHER_FILE, Stored
from architectures.weights.layouts import pack
from architectures.weights.quantize import quantize
from architectures.weights.recipes import Recipe, array_recipe, matrix_recipes
from architectures.weights.specs import Array, Matrix, Spec
from architectures.weights.types import WEIGHT_TYPES

_log = logging.getLogger("pipelines")


def check_sources(spec: Spec, checkpoint: Mapping[str, Stored]) -> None:
    for name, shape in spec.sources.items():
        if name not in checkpoint:
            if isinstance(spec, Array) and spec.optional:
                continue
            raise CheckpointError(f"the checkpoint has no tensor {name}, which its config requires")
        if checkpoint[name].shape != shape:
            raise CheckpointError(
                f"tensor {name} has shape {list(checkpoint[name].shape)}, but the config requires {list(shape)}"
            )
        if checkpoint[name].dtype is None:
            raise CheckpointError(f"tensor {name} is not of a floating-point type")


def choose_recipes(specs: Mapping[str, Spec], checkpoint: Mapping[str, Stored], encoding: str) -> dict[str, Recipe]:
    """Needs only the checkpoint's headers."""
    recipes: dict[str, Recipe] = {}
    widened: set[str] = set()
    for name, spec in specs.items():
        check_sources(spec, checkpoint)
        if isinstance(spec, Array):
            recipes[name] = array_recipe(spec)
            continue
        stored = [str(checkpoint[part].dtype) for part in spec.parts]
        dtypes = [_choose_type(spec, dtype, encoding) for dtype in stored]
        if spec.gated and dtypes[0] != dtypes[1]:
            dtypes = ["float32", "float32"]
        if encoding == "auto":
            widened |= {old for old, new in zip(stored, dtypes, strict=True) if old != new}
        recipes |= matrix_recipes(name, spec, [(dtype, len(list(run))) for dtype, run in itertools.groupby(dtypes)])
    if widened:
        _log.warning("Tensors of type %s are converted to float32.", ", ".join(sorted(widened)).upper())
    return recipes


def _choose_type(spec: Matrix, stored: str, encoding: str) -> str:
    as_stored = stored if stored in WEIGHT_TYPES else "float32"
    if encoding == "auto":
        return as_stored
    wanted = WEIGHT_TYPES[encoding]
    if spec.role == "table" and wanted.quantized:
        return as_stored
    if spec.role == "vocabulary" and wanted.vocabulary_type:
        return wanted.vocabulary_type
    return encoding


def make_tensor(recipe: Recipe, checkpoint: Mapping[str, Stored]) -> np.ndarray:
    """The tensor's bytes, in its stored shape."""
    spec, info = recipe.spec, recipe.info
    if isinstance(spec, Array):
        sources = [
            checkpoint[name].floats() if name in checkpoint else np.zeros(shape, np.float32)
            for name, shape in spec.sources.items()
        ]
        return quantize(spec.make(*sources), "float32")
    rows = np.concatenate([_part_rows(name, checkpoint[name], spec, info.dtype) for name in spec.parts])
    padding = -rows.shape[1] % WEIGHT_TYPES[info.dtype].block_bytes
    return pack(np.pad(rows, ((0, 0), (0, padding))), info)


def _part_rows(name: str, stored: Stored, spec: Matrix, dtype: str) -> np.ndarray:
    if stored.dtype == dtype and not spec.transposed:
        return stored.rows()
    try:
        return quantize(stored.floats().T if spec.transposed else stored.floats(), dtype)
    except FloatingPointError:
        raise CheckpointError(f"tensor {name} has values too large for {dtype}; use another encoding") from None
    except NotImplementedError:
        raise CheckpointError(
            f"tensor {name} is of the type {str(stored.dtype).upper()}, which is not supported; {OTHER_FILE}"
        ) from None

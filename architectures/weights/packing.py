"""Checks a checkpoint against a family's weights, chooses each tensor's type, and packs it."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from architectures.errors import CheckpointError
from architectures.weights.layouts import pack
from architectures.weights.quantize import dequantize, quantize
from architectures.weights.recipes import Recipe, array_recipe, matrix_recipes
from architectures.weights.specs import Array, Matrix, Spec
from architectures.weights.stored import OTHER_FILE, Stored
from architectures.weights.types import WEIGHT_TYPES

_FALLBACK = "q8_0"
"""For quantized tensors that cannot stay as they are."""
_MOST_PIECES = 3
"""Of different types, that one op joins."""
_CONVERTED_ROWS = 1024
"""At once, so that a large matrix is never whole in float32."""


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


def choose_recipes(
    specs: Mapping[str, Spec], checkpoint: Mapping[str, Stored], encoding: str, *, widen: bool = False
) -> dict[str, Recipe]:
    """Needs only the checkpoint's headers. With `widen`, types that cannot be written become float32."""
    recipes: dict[str, Recipe] = {}
    for name, spec in specs.items():
        check_sources(spec, checkpoint)
        if isinstance(spec, Array):
            recipes[name] = array_recipe(spec)
            continue
        dtypes = [_choose_type(spec, str(checkpoint[part].dtype), encoding, widen) for part in spec.parts]
        if spec.gated and dtypes[0] != dtypes[-1]:  # A gate shares its panels with what it multiplies.
            quantized = all(WEIGHT_TYPES[dtype].quantized for dtype in dtypes)
            dtypes = [_FALLBACK if quantized and not widen else "float32"] * 2
        if len(list(itertools.groupby(dtypes))) > _MOST_PIECES:
            dtypes[_MOST_PIECES - 1 :] = ["float32"] * (len(dtypes) + 1 - _MOST_PIECES)
        recipes |= matrix_recipes(name, spec, [(dtype, len(list(run))) for dtype, run in itertools.groupby(dtypes)])
    return recipes


def _choose_type(spec: Matrix, stored: str, encoding: str, widen: bool) -> str:
    if stored in WEIGHT_TYPES and (WEIGHT_TYPES[stored].writable or not widen):
        as_stored = stored
    else:
        as_stored = "float32" if widen or stored == "float64" else _FALLBACK
    if encoding == "auto":
        return as_stored
    wanted = WEIGHT_TYPES[encoding]
    if spec.role in ("table", "router") and wanted.quantized:
        return as_stored
    if spec.role == "vocabulary" and wanted.vocabulary_type:
        return wanted.vocabulary_type
    return encoding


def conversions(recipes: Mapping[str, Recipe], checkpoint: Mapping[str, Stored]) -> dict[str, set[str]]:
    """For each type that matrices are converted to, the types that they come from."""
    found: dict[str, set[str]] = {}
    for recipe in recipes.values():
        if isinstance(recipe.spec, Matrix):
            stored = {str(checkpoint[part].dtype) for part in recipe.spec.parts}
            if changed := stored - {recipe.info.dtype}:
                found.setdefault(recipe.info.dtype, set()).update(changed)
    return found


def each_expert(recipe: Recipe, checkpoint: Mapping[str, Stored]) -> Iterator[tuple[Recipe, Mapping[str, Stored]]]:
    """A stack as one recipe for each expert, with its sources; any other tensor as it is."""
    if not isinstance(recipe.spec, Matrix) or not recipe.spec.experts:
        yield recipe, checkpoint
        return
    single = Recipe(replace(recipe.spec, experts=0), replace(recipe.info, experts=0))
    for expert in range(recipe.spec.experts):
        yield single, {name: checkpoint[name].item(expert) for name in recipe.spec.parts}


def make_pieces(recipe: Recipe, checkpoint: Mapping[str, Stored]) -> Iterator[np.ndarray]:
    """The rows of the tensor's stored shape, in order. Only one expert is in memory at a time."""
    return itertools.starmap(_make_tensor, each_expert(recipe, checkpoint))


def _make_tensor(recipe: Recipe, checkpoint: Mapping[str, Stored]) -> np.ndarray:
    spec, info = recipe.spec, recipe.info
    if isinstance(spec, Array):
        sources = [
            checkpoint[name].floats() if name in checkpoint else np.zeros(shape, np.float32)
            for name, shape in spec.sources.items()
        ]
        made = spec.make(*sources)
        return quantize(made + spec.offset if spec.offset else made, "float32")
    rows = np.concatenate([spec.in_order(_part_rows(name, checkpoint[name], spec, info.dtype)) for name in spec.parts])
    padding = -rows.shape[1] % WEIGHT_TYPES[info.dtype].block_bytes
    return pack(np.pad(rows, ((0, 0), (0, padding))), info)


def _part_rows(name: str, stored: Stored, spec: Matrix, dtype: str) -> np.ndarray:
    if stored.dtype == dtype and not spec.transposed:
        return stored.rows()
    if not WEIGHT_TYPES[dtype].writable:
        raise CheckpointError(
            f"tensor {name} is kept as {dtype.upper()}, which we can read but not write; "
            "to replace it, load the model with the encoding float32, q8_0 or q4_0"
        )
    try:
        if spec.transposed:
            return quantize(stored.floats().T, dtype)
        batches = np.split(stored.rows(), range(_CONVERTED_ROWS, stored.shape[0], _CONVERTED_ROWS))
        return np.concatenate([quantize(dequantize(rows, str(stored.dtype)), dtype) for rows in batches])
    except FloatingPointError:
        raise CheckpointError(f"tensor {name} has values too large for {dtype}; use another encoding") from None
    except NotImplementedError:
        raise CheckpointError(
            f"tensor {name} is of the type {str(stored.dtype).upper()}, which is not supported; {OTHER_FILE}"
        ) from None

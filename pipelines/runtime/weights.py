"""Reads and replaces the weights of a running model."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from architectures.weights.recipes import Recipe
from architectures.weights.specs import head_name
from architectures.weights.types import WEIGHT_TYPES
from pipelines.bundle.migrations import earlier_type_sets
from pipelines.bundle.resolve import with_writable_types
from pipelines.checks import PathLike, check_kind, checked_path
from pipelines.models.base import PipelineModel


class LiveWeights:
    """The packing code is imported only when it is used: an ordinary start does without it."""

    def __init__(self, model: PipelineModel) -> None:
        self._model = model
        self._origin = model.bundle.contents.fingerprint
        self._first_types = self._types
        self._replaced: dict[str, Any] = {}  # Kept while the checkpoint may have to be packed again
        self.head = head_name(self._recipes)

    @property
    def _recipes(self) -> Mapping[str, Recipe]:
        return self._model.bundle.weights.recipes

    @property
    def _types(self) -> set[str]:
        return {recipe.info.dtype for recipe in self._recipes.values()}

    @property
    def fingerprint(self) -> str:
        """Of the weights before packing, the config, and the types that the weights are stored in."""
        return self._fingerprint_with(self._types)

    @property
    def former_fingerprints(self) -> list[str]:
        """What an earlier release may have called the same checkpoint."""
        encoding = self._model.bundle.weights.manifest.encoding
        return [self._fingerprint_with(types) for types in earlier_type_sets(self._first_types, encoding)]

    def _fingerprint_with(self, types: Iterable[str]) -> str:
        rope = ":long" if self._model.long_context else ""
        return f"{self._origin}:{'+'.join(sorted(types))}{rope}"

    def source_name(self, name: str) -> str:
        return next(iter(self._recipes[name].spec.sources))

    def read(self, name: str) -> np.ndarray:
        from architectures.weights.quantize import widen

        return widen(self._model.graphs.weights[name], self._recipes[name].info)

    def replace(self, given: Mapping[str, np.ndarray] | PathLike) -> None:
        from pipelines.bundle import repack
        from pipelines.bundle.build import fingerprint

        model, bundle = self._model, self._model.bundle
        may_repack = bundle.source is not None and not all(WEIGHT_TYPES[each].writable for each in self._types)
        if isinstance(given, Mapping):
            for name in given:
                check_kind("weights", name, str, "keyed by names", optional=False)
            arrays = {name: np.array(array, copy=may_repack or None) for name, array in given.items()}
            tensors = repack.named_arrays(bundle.plan, self._recipes, arrays)
        else:
            checked_path("weights", given)
            tensors = repack.matching_checkpoint(bundle.plan, os.fspath(given))
        current, all_new = model.graphs.weights, tensors
        if may_repack and not repack.can_write(self._recipes, tensors):
            bundle = with_writable_types(bundle)
            current, all_new = bundle.weights.map_weights(), {**self._replaced, **tensors}
        recipes = bundle.weights.recipes
        if isinstance(given, Mapping):
            touched = {name: each for name, each in recipes.items() if each.spec.sources.keys() & all_new.keys()}
            packed = {**current, **repack.repack(touched, all_new, current)}
        else:
            packed = repack.repack(recipes, tensors, None)
        origin = fingerprint(bundle.plan.config, self._recipes, tensors)  # Packing has checked them.
        if isinstance(given, Mapping):
            origin = hashlib.sha256((self._origin + origin).encode()).hexdigest()
        if bundle is not model.bundle:
            model.change_bundle(bundle)
        model.graphs.bind(packed)
        self._origin = origin
        self._replaced = {**self._replaced, **tensors} if may_repack else {}

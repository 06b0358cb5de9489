"""Reads and replaces the weights of a running model."""

import hashlib
import os
from collections.abc import Iterable, Mapping

import numpy as np

from architectures.backends.backend import CPU
from architectures.weights.recipes import Recipe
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
        self.head = "head" if "head" in self._recipes else "embeddings"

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
        backend = "" if self._model.bundle.plan.backend == CPU else ":portable"  # Which rounds otherwise
        return f"{self._origin}:{'+'.join(sorted(types))}{rope}{backend}"

    def source_name(self, name: str) -> str:
        return next(iter(self._recipes[name].spec.sources))

    def read(self, name: str) -> np.ndarray:
        from architectures.weights.quantize import widen

        return widen(self._model.graphs.weights[name], self._recipes[name].info)

    def replace(self, given: Mapping[str, np.ndarray] | PathLike) -> None:
        from pipelines.bundle import repack
        from pipelines.bundle.build import fingerprint

        model, bundle = self._model, self._model.bundle
        if isinstance(given, Mapping):
            for name in given:
                check_kind("weights", name, str, "keyed by names", optional=False)
            tensors = repack.named_arrays(bundle.plan, self._recipes, given)
        else:
            checked_path("weights", given)
            tensors = repack.matching_checkpoint(bundle.plan, os.fspath(given))
        if bundle.source and not repack.can_write(self._recipes, tensors):
            bundle = with_writable_types(bundle)
        config, recipes = bundle.plan.config, bundle.weights.recipes
        if isinstance(given, Mapping):
            current = model.graphs.weights if bundle is model.bundle else bundle.weights.map_weights()
            touched = {name: each for name, each in recipes.items() if each.spec.sources.keys() & tensors.keys()}
            packed = {**current, **repack.repack(touched, tensors, current)}
            origin = hashlib.sha256((self._origin + fingerprint(config, touched, tensors)).encode()).hexdigest()
        else:
            packed, origin = repack.repack(recipes, tensors, None), fingerprint(config, recipes, tensors)
        if bundle is not model.bundle:
            model.change_bundle(bundle)
        model.graphs.bind(packed)
        self._origin = origin

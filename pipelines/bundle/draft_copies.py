"""Builds a quantized copy of a bundle, as an entry of the cache."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import msgspec

from architectures.weights.recipes import Recipe
from architectures.weights.specs import Matrix
from pipelines.bundle import cache
from pipelines.bundle.folder import ALIGNMENT, Folder, lay_out
from pipelines.bundle.graphs import find_graphs
from pipelines.bundle.manifest import TOKENIZER, WEIGHTS, FileRecord
from pipelines.bundle.resolve import Bundle
from pipelines.options import LoadOptions
from pipelines.system.atomic import check_space
from pipelines.system.progress import working

_ROUNDING_VERSION = 1
"""Raised when a copy would be rounded differently."""


class QuantizedCopy:
    """Its size is known at once; its weights and graphs are made by `build`."""

    def __init__(self, original: Bundle, weight_type: str, head_type: str = "q4_0") -> None:
        """The head is up to a third of a small model. It may be coarse where the model's own corrects it."""
        self._original = original
        old = original.weights
        recipes = {name: _shrunk(recipe, weight_type, head_type) for name, recipe in old.recipes.items()}
        tensors = {name: recipe.info for name, recipe in recipes.items()}
        changed = [recipes[name].spec for name in tensors if tensors[name] != old.recipes[name].info]
        self.shrinks_layers = any(isinstance(spec, Matrix) and spec.role == "layer" for spec in changed)
        offsets, self.weight_bytes = lay_out(tensors)
        manifest = msgspec.structs.replace(
            old.manifest,
            encoding=f"{weight_type}/{head_type} draft from {old.manifest.encoding}",
            tensors=tensors,
            offsets=offsets,
            graphs=None,
        )
        # The original's entry is named after its source, so each state of that has a copy of its own.
        identity = old.path.name, old.manifest.files[WEIGHTS].sha256, manifest.encoding, _ROUNDING_VERSION
        self._planned = Folder(cache.entry_path("weights", *identity), manifest, old.config, recipes)

    def build(self, beside: Bundle, options: LoadOptions) -> Bundle:
        """The compiler uses one core, so the copy is made while the graphs of the model that it serves compile."""
        planned = self._planned
        plan = replace(planned.plan(), model=beside.plan if self._original is beside else self._original.plan.model)
        is_new = not planned.path.exists()
        with ThreadPoolExecutor() as threads:
            graphs = threads.submit(find_graphs, planned, plan, planned, None, "the draft from ")
            weights = threads.submit(
                cache.fetch, planned.path, self._write, verify=options.verify, rebuild=options.force_download
            )
            beside.find_graphs()
        folder = weights.result()
        if is_new:
            cache.remove_outdated(folder)
        return Bundle(self._original.name, folder, plan, graphs.result(), None)

    def _write(self, target: Path) -> None:
        from architectures.weights.requantize import requantize

        old, manifest = self._original.weights, self._planned.manifest
        check_space(target, self.weight_bytes)
        stored = old.map_weights()
        with working(f"Quantizing a draft from {manifest.source} (once)"), (target / WEIGHTS).open("wb") as file:
            for name, info in manifest.tensors.items():
                old_info = old.manifest.tensors[name]
                pieces = [stored[name]] if info == old_info else requantize(stored[name], old_info, info.dtype)
                file.writelines(piece.data for piece in pieces)
                file.write(bytes(-info.size % ALIGNMENT))
        shutil.copyfile(old.path / TOKENIZER, target / TOKENIZER)
        files = {name: FileRecord.of(target / name) for name in (WEIGHTS, TOKENIZER)}
        msgspec.structs.replace(manifest, files=files).write(target)
        cache.record_origin(target, cache.read_origin(old.path))


def _shrunk(recipe: Recipe, weight_type: str, head_type: str) -> Recipe:
    """What is small enough already stays as it is. So does a router, where a small error changes much."""
    if not isinstance(recipe.spec, Matrix) or recipe.spec.role == "router":
        return recipe
    info = replace(recipe.info, dtype=weight_type if recipe.spec.role == "layer" else head_type)
    return Recipe(recipe.spec, info) if info.size < recipe.info.size else recipe

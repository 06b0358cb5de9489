"""Opens a bundle's folder. MAX checks nothing about weights but their names, so every check is here."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from architectures.backends.backend import Backend, default_backend
from architectures.config import ModelConfig
from architectures.errors import CheckpointError
from architectures.plan import Device, GraphPlan
from architectures.registry import ARCHITECTURES
from architectures.weights.recipes import Recipe, recover_recipes
from architectures.weights.specs import HOST_PREFIX, Spec, TensorInfo, host_linear
from pipelines.bundle.manifest import MANIFEST, MEF, TOKENIZER, WEIGHTS, FileRecord, Manifest
from pipelines.checkpoints.contents import Embedding
from pipelines.errors import PipelinesError
from pipelines.system.mapping import map_unchanging

ALIGNMENT = 64


def lay_out(tensors: Mapping[str, TensorInfo]) -> tuple[dict[str, int], int]:
    """Where each tensor starts in a weights file that holds them in this order, and the file's size."""
    starts, end = {}, 0
    for name, info in tensors.items():
        starts[name] = end
        end += -(-info.size // ALIGNMENT) * ALIGNMENT
    return starts, end


def weight_specs(family: str, config: ModelConfig, embedding: Embedding | None) -> dict[str, Spec]:
    specs = ARCHITECTURES[family].weights(config)
    for number, step in enumerate(embedding.steps if embedding else ()):
        if step.kind == "dense":
            specs |= host_linear(f"step.{number}.linear", step.outputs, step.inputs, bias=step.bias)
    return specs


@dataclass(frozen=True)
class Folder:
    """A checked folder with a checkpoint's contents, compiled graphs, or both."""

    path: Path
    manifest: Manifest
    config: ModelConfig
    recipes: dict[str, Recipe]

    @classmethod
    def open(cls, path: Path, *, verify: bool = False) -> "Folder":
        manifest = Manifest.read(path)
        try:
            config, recipes = _check_description(manifest)
            _check_files(path, manifest, verify)
        except (CheckpointError, msgspec.ValidationError) as error:
            raise PipelinesError(f"the bundle {path} is damaged: {error}; copy or export it again") from error
        return cls(path, manifest, config, recipes)

    def plan(self, backend: Backend | None = None, device: Device = "cpu") -> GraphPlan:
        tensors = {name: recipe.info for name, recipe in self.recipes.items()}
        return GraphPlan(self.manifest.family, self.config, tensors, backend or default_backend(device), device)

    def without_contents(self) -> Manifest:
        """What a folder of graphs alone says of them. Dense layers after pooling belong to the checkpoint."""
        tensors = {k: info for k, info in self.manifest.tensors.items() if not k.startswith(f"{HOST_PREFIX}step.")}
        return msgspec.structs.replace(
            self.manifest, tensors=tensors, offsets={}, files={}, contents=None, has_draft=False
        )

    def map_weights(self) -> dict[str, np.ndarray]:
        """Each tensor's bytes, read from disk only as they are used."""
        memory = map_unchanging(self.path / WEIGHTS, self.manifest.files[WEIGHTS].size)
        return {
            name: np.frombuffer(memory, np.uint8, info.size, self.manifest.offsets[name]).reshape(info.stored_shape)
            for name, info in self.manifest.tensors.items()
        }


def _check_description(manifest: Manifest) -> tuple[ModelConfig, dict[str, Recipe]]:
    if manifest.family not in ARCHITECTURES:
        raise CheckpointError(f"{MANIFEST} names the architecture {manifest.family!r}, which this release lacks")
    config = msgspec.convert(manifest.config, ARCHITECTURES[manifest.family].config_type)
    specs = weight_specs(manifest.family, config, manifest.contents.embedding if manifest.contents else None)
    return config, recover_recipes(specs, manifest.tensors)


def _check_files(path: Path, manifest: Manifest, verify: bool) -> None:
    needed = [WEIGHTS, TOKENIZER] if manifest.contents else []
    if manifest.graphs:
        needed.append(MEF)
    if not needed or set(needed) != manifest.files.keys():
        raise CheckpointError(f"{MANIFEST} lists {sorted(manifest.files)}, not {sorted(needed)}")
    if manifest.contents:
        in_order = dict(sorted(manifest.tensors.items(), key=lambda item: manifest.offsets.get(item[0], -1)))
        if lay_out(in_order) != (manifest.offsets, manifest.files[WEIGHTS].size):
            raise CheckpointError(f"the tensors in {MANIFEST} do not fill {WEIGHTS} exactly")
    for name, record in manifest.files.items():
        if not (path / name).is_file():
            raise CheckpointError(f"{name} is missing")
        if (found := (path / name).stat().st_size) != record.size:
            raise CheckpointError(f"{name} has {found} bytes, not {record.size}")
        if (verify or name != WEIGHTS) and FileRecord.of(path / name) != record:
            raise CheckpointError(f"{name} does not match its checksum")

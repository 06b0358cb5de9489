"""From a model's name and the user's options to a bundle that is ready to run."""

import functools
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from architectures.config import ModelConfig
from architectures.errors import CheckpointError
from architectures.plan import Device, GraphPlan
from architectures.strategies.base import Strategy
from architectures.strategies.table import STRATEGIES, usual_strategy
from architectures.weights.types import FIRST_TYPES, WEIGHT_TYPES
from pipelines.bundle import cache
from pipelines.bundle.adapter_files import AdapterFiles, adapter_in, find_adapter, may_be_adapter
from pipelines.bundle.folder import Folder
from pipelines.bundle.graphs import check_same_shape, find_graphs
from pipelines.bundle.manifest import FORMAT_VERSION, MANIFEST, WEIGHTS, Contents
from pipelines.bundle.source import Source
from pipelines.bundle.uses import Use, check_use
from pipelines.errors import OptionError, PipelinesError
from pipelines.options import DEFAULT_MODEL, LoadOptions

if TYPE_CHECKING:
    from pipelines.bundle.download import Repository

Task = Literal["generate", "embed", "rerank"]
PACKING_VERSION = 2
"""Raised when a checkpoint would be packed differently, so that cached entries are built again."""
_log = logging.getLogger("pipelines")


@dataclass(frozen=True)
class Bundle:
    """Checked weights, and graphs that fit them. The graphs are compiled when they are first asked for."""

    name: str
    weights: Folder
    plan: GraphPlan
    offered: Folder
    gpu_target: str | None
    source: Source | None = None
    """The checkpoint, unless the weights came as a bundle."""
    adapter: AdapterFiles | None = None
    """If the model's name was an adapter's. The rest is its base."""

    @property
    def contents(self) -> Contents:
        assert self.weights.manifest.contents is not None
        return self.weights.manifest.contents

    @property
    def weight_bytes(self) -> int:
        return self.weights.manifest.files[WEIGHTS].size

    @property
    def task(self) -> Task:
        """Which head follows the body. The checkpoint decides that, and not its family."""
        embedding = self.contents.embedding
        if "head" in self.plan.graphs and (embedding is None or embedding.generates):
            return "generate"
        return "rerank" if self.reranks else "embed"

    @property
    def pools(self) -> bool:
        """Whether it reduces a text to a vector or to scores, perhaps besides generating."""
        return self.task != "generate" or self.contents.embedding is not None

    @property
    def reranks(self) -> bool:
        """Whether it gives a pair one score. Some models that generate do that too."""
        config, embedding = self.plan.config, self.contents.embedding
        return bool(config.score_head and len(config.labels) <= 1) or bool(embedding and embedding.scores)

    @functools.cached_property
    def graphs(self) -> Folder:
        return find_graphs(self.weights, self.plan, self.offered, self.gpu_target)


@dataclass(frozen=True)
class _Purpose:
    gpu_target: str | None = None
    runs: bool = True
    use: Use | None = None


def is_bundle(path: Path) -> bool:
    return (path / MANIFEST).is_file() and not (path / "config.json").exists()


def resolve(
    model: str | None, options: LoadOptions, gpu_target: str | None = None, *, runs: bool = True, use: Use | None = None
) -> Bundle:
    """`gpu_target` names a GPU to compile for, in place of this machine's. An export need not run here."""
    if options.gpu is not None:
        gpu_target = gpu_target or _local_gpu(options.gpu)
    _check_before_download(options, gpu_target)
    purpose = _Purpose(gpu_target, runs, use)
    if model is None or is_bundle(Path(model).expanduser()):
        return _resolve(model, options, purpose)
    source = Source.parse(model, options.revision, options.weight_paths)
    if not (may_be_adapter(source) or options.force_download):
        # Building downloads the small files first, which may show it to be one after all.
        try:
            bundle = _resolve(model, options, purpose)
            if not may_be_adapter(source):
                return bundle
        except CheckpointError:
            if not may_be_adapter(source):
                raise
    adapter = adapter_in(source, force=options.force_download)
    if adapter is None:
        return _resolve(model, options, purpose)
    return replace(_resolve_base(adapter, options, purpose), adapter=adapter)


def _resolve_base(adapter: AdapterFiles, options: LoadOptions, purpose: _Purpose) -> Bundle:
    if options.adapter is not None:
        raise OptionError("adapter", f"does not go with {adapter.name}, which is an adapter itself")
    if (base := adapter.base()) is None:
        return _resolve(adapter.name, options, purpose)
    name, revision = base
    try:
        return _resolve(name, replace(options, revision=revision), purpose)
    except OptionError:
        raise
    except PipelinesError as error:
        raise PipelinesError(f"{adapter.name} is an adapter for {name}, but {error}; or {adapter.remedy}") from error


def _check_before_download(options: LoadOptions, gpu_target: str | None) -> None:
    """Where the options settle the strategy, a misfit is known already."""
    if options.cache_strategy or gpu_target:
        strategy = STRATEGIES[options.cache_strategy] if options.cache_strategy else usual_strategy("gpu")
        _check_strategy(strategy, options, [options.quantization_encoding or "auto"])


def _resolve(model: str | None, options: LoadOptions, purpose: _Purpose) -> Bundle:
    device: Device = "gpu" if purpose.gpu_target else "cpu"
    chosen = STRATEGIES[options.cache_strategy] if options.cache_strategy else None
    offered = source = None
    if options.serialized_model_path is not None:
        offered = Folder.open(Path(options.serialized_model_path).expanduser(), verify=options.verify)

    if model is None and offered:
        model, weights = str(options.serialized_model_path), _whole(offered, options)
    elif model and is_bundle(path := Path(model).expanduser()):
        weights = _whole(Folder.open(path, verify=options.verify), options)
    else:
        model = DEFAULT_MODEL if model is None else model
        encoding = options.quantization_encoding or (offered.manifest.encoding if offered else "auto")
        source = Source.parse(model, options.revision, options.weight_paths)
        strategy = chosen or _compiled_for(offered, device) or usual_strategy(device)
        widen = source.is_gguf and _needs_floats(strategy, offered)
        weights = _cached_contents(source, encoding, options, strategy, purpose, widen=widen)
    if offered:
        check_same_shape(weights, offered)
    offered = offered or weights

    plan = weights.plan(chosen or _compiled_for(offered, device), device)
    _check_layers(plan.strategy, plan.config, model)
    _check_strategy(plan.strategy, options, [info.dtype for info in plan.tensors.values()])
    bundle = Bundle(model, weights, plan, offered, purpose.gpu_target, source)
    classifies = plan.config.score_head is not None
    check_use(model, purpose.use, generates=bundle.task == "generate", pools=bundle.pools, classifies=classifies)
    for notice in bundle.contents.notices:
        _log.warning("%s %s.", model, notice)
    return bundle


def chosen_adapter(bundle: Bundle, options: LoadOptions) -> AdapterFiles | None:
    """The one that the options name, or that was named as the model."""
    if options.adapter is None:
        return bundle.adapter
    return find_adapter(os.fspath(options.adapter), force=options.force_download)


def for_new_weights(bundle: Bundle) -> Bundle:
    """We cannot quantize to most GGUF types, so a file is packed again with float32 for all but the first types."""
    types = {info.dtype for info in bundle.plan.tensors.values()}
    if bundle.source is None or types <= FIRST_TYPES:
        return bundle
    _log.warning("To take new weights, %s is packed again, with float32 for most quantized types.", bundle.name)
    encoding, strategy = bundle.weights.manifest.encoding, bundle.plan.strategy
    weights = _cached_contents(bundle.source, encoding, LoadOptions(), strategy, _Purpose(), widen=True)
    return replace(bundle, weights=weights, plan=weights.plan(strategy), offered=weights)


def _compiled_for(offered: Folder | None, device: Device) -> Strategy | None:
    graphs = offered.manifest.graphs if offered else None
    return STRATEGIES[graphs.strategy] if graphs and graphs.device == device else None


def _needs_floats(strategy: Strategy, offered: Folder | None) -> bool:
    """Whether the graphs take float32 for the GGUF types that came with format 3."""
    return not strategy.uses_kernels or (offered is not None and offered.manifest.format_version < 3)


def _local_gpu(number: int) -> str:
    from max import driver

    if number >= (count := driver.accelerator_count()):
        found = f"MAX finds {count or 'no'} GPUs on this machine"
        raise OptionError("devices", f"asks for GPU {number}, but {found}; use cpu, or export with a target")
    return str(driver.accelerator_architecture_name())


def _check_layers(strategy: Strategy, config: ModelConfig, name: str) -> None:
    if config.needs_kernels and not strategy.uses_kernels:
        raise OptionError(
            "cache_strategy",
            f"{strategy.name} cannot run {name}, which has {config.needs_kernels}; use continuous, on the CPU",
        )


def _check_strategy(strategy: Strategy, options: LoadOptions, dtypes: Iterable[str]) -> None:
    quantized = [dtype for dtype in dtypes if dtype != "auto" and WEIGHT_TYPES[dtype].quantized]
    if quantized and not strategy.uses_kernels:
        raise OptionError("quantization_encoding", f"{quantized[0]} needs the continuous cache strategy, on the CPU")
    for name, reason in strategy.refused_options.items():
        if getattr(options, name) != getattr(LoadOptions, name):
            raise OptionError(name, reason)


def _whole(folder: Folder, options: LoadOptions) -> Folder:
    if folder.manifest.contents is None:
        raise PipelinesError(
            f"{folder.path} holds graphs without weights; give it as --serialized-model-path, "
            "and a checkpoint as --model"
        )
    for name in ("revision", "weight_path", "force_download"):
        if getattr(options, name):
            raise OptionError(name, f"does not apply to the bundle {folder.path}")
    if options.quantization_encoding not in (None, "auto", folder.manifest.encoding):
        raise OptionError(
            "quantization_encoding", f"is fixed at export, and {folder.path} has {folder.manifest.encoding}"
        )
    return folder


def open_repository(source: Source, *, force: bool = False) -> "Repository | None":
    if source.local is not None:
        return None
    from pipelines.bundle.download import Repository

    return Repository(source, force=force)


def _cached_contents(
    source: Source, encoding: str, options: LoadOptions, strategy: Strategy, purpose: _Purpose, *, widen: bool
) -> Folder:
    """Imports the hub client and transformers only if there is something to build."""
    force = options.force_download
    if force and source.local is not None:
        raise OptionError("force_download", f"applies to a model on the hub, but {source.name} is on this machine")
    connect = functools.cache(lambda: open_repository(source, force=force))

    def entry(commit: str | None) -> Path:
        return cache.entry_path("weights", FORMAT_VERSION, PACKING_VERSION, source.identity(commit), encoding, widen)

    def fill(target: Path) -> None:
        from pipelines.bundle.build import write_contents
        from pipelines.bundle.checkpoint import read_checkpoint

        checkpoint = read_checkpoint(source, connect(), purpose.use)
        _check_layers(strategy, checkpoint.config, source.name)
        write_contents(checkpoint, source.name, encoding, target, widen=widen, runs=purpose.runs)
        cache.record_origin(target, source.origin())

    path = entry(None if source.local else source.known_commit())
    is_new = not path.exists()
    if (force or is_new) and (repository := connect()):
        path = entry(repository.commit)
    folder = cache.fetch(path, fill, verify=options.verify, rebuild=force)
    if is_new:
        cache.remove_outdated(folder)
    return folder

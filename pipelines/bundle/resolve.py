"""From a model's name and the user's options to a bundle that is ready to run."""

import functools
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from architectures.backends.backend import BACKENDS, CPU, Backend, default_backend
from architectures.config import ModelConfig
from architectures.errors import CheckpointError
from architectures.plan import Device, GraphPlan
from architectures.registry import is_built_in_draft
from pipelines.bundle import cache
from pipelines.bundle.folder import Folder
from pipelines.bundle.graphs import check_same_shape, find_graphs
from pipelines.bundle.manifest import FORMAT_VERSION, MANIFEST, WEIGHTS
from pipelines.checkpoints.adapter_files import AdapterFiles, adapter_in, find_adapter, may_be_adapter
from pipelines.checkpoints.contents import Contents
from pipelines.checkpoints.source import Source
from pipelines.checkpoints.uses import Use, check_use
from pipelines.errors import OptionError, PipelinesError
from pipelines.options import DEFAULT_MODEL, LoadOptions

if TYPE_CHECKING:
    from pipelines.checkpoints.hub import Repository

Task = Literal["generate", "embed", "rerank"]
PACKING_VERSION = 3
"""Raised when a checkpoint would be packed differently, so that cached entries are built again."""
_log = logging.getLogger("pipelines")


@dataclass(frozen=True)
class Bundle:
    """Checked weights, and the plan of their graphs."""

    name: str
    weights: Folder
    plan: GraphPlan
    precompiled: Folder
    """The folder whose graphs are used, if it has any that fit this machine."""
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

    def guessing_for(self, model: "Bundle") -> "Bundle":
        """For a draft that reads some of that model's weights."""
        return replace(self, plan=replace(self.plan, model=model.plan))

    def find_graphs(self) -> Folder:
        """Compiles them, unless they came with the bundle or are in the cache."""
        return self._graphs

    @functools.cached_property
    def _graphs(self) -> Folder:
        return find_graphs(self.weights, self.plan, self.precompiled, self.gpu_target)


@dataclass(frozen=True)
class _Purpose:
    gpu_target: str | None = None
    runs: bool = True
    use: Use | None = None
    as_draft: bool = False
    draft_layers: bool = False
    """Only the checkpoint's built-in draft is wanted."""
    owner: str | None = None
    """The model under whose name a draft is cached, so that the two are cleared together."""


def is_bundle(path: Path) -> bool:
    return (path / MANIFEST).is_file() and not (path / "config.json").exists()


def resolve(
    model: str | None, options: LoadOptions, gpu_target: str | None = None, *, runs: bool = True, use: Use | None = None
) -> Bundle:
    """`gpu_target` names a GPU to compile for, in place of this machine's. An export need not run here."""
    if options.gpu is not None:
        gpu_target = gpu_target or _local_gpu(options.gpu)
    _check_before_download(options, gpu_target)
    return _resolve_named(model, options, _Purpose(gpu_target, runs, use))


def resolve_draft(name: str, *, verify: bool) -> Bundle:
    """As `resolve`, but it may be one that cannot run alone."""
    return _resolve_named(name, LoadOptions(verify=verify), _Purpose(as_draft=True))


def resolve_built_in(source: Source, model: Bundle, options: LoadOptions, *, is_within: bool) -> Bundle:
    """That model's built-in draft. If it `is_within` the model's own files, those have been downloaded already."""
    force = options.force_download and source.local is None and not is_within
    purpose = _Purpose(draft_layers=is_within, owner=None if source.local else model.name)
    weights = _cached_contents(source, "auto", LoadOptions(verify=options.verify, force_download=force), CPU, purpose)
    return Bundle(source.name, weights, weights.plan(), weights, None, source)


def _resolve_named(model: str | None, options: LoadOptions, purpose: _Purpose) -> Bundle:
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
    """Where the options settle the backend, a misfit is known already."""
    if options.cache_strategy or gpu_target:
        backend = BACKENDS[options.cache_strategy] if options.cache_strategy else default_backend("gpu")
        _check_options(backend, options)


def _resolve(model: str | None, options: LoadOptions, purpose: _Purpose) -> Bundle:
    device: Device = "gpu" if purpose.gpu_target else "cpu"
    chosen = BACKENDS[options.cache_strategy] if options.cache_strategy else None
    precompiled = source = None
    if options.serialized_model_path is not None:
        precompiled = Folder.open(Path(options.serialized_model_path).expanduser(), verify=options.verify)

    if model is None and precompiled:
        model, weights = str(options.serialized_model_path), _whole(precompiled, options)
    elif model and is_bundle(path := Path(model).expanduser()):
        weights = _whole(Folder.open(path, verify=options.verify), options)
    else:
        model = DEFAULT_MODEL if model is None else model
        encoding = options.quantization_encoding or (precompiled.manifest.encoding if precompiled else "auto")
        source = Source.parse(model, options.revision, options.weight_paths)
        backend = chosen or _compiled_for(precompiled, device) or default_backend(device)
        weights = _cached_contents(source, encoding, options, backend, purpose)
    if is_built_in_draft(weights.manifest.family) and not purpose.as_draft:
        raise PipelinesError(f"{model} only guesses ahead for another model; give it as that one's --draft")
    if precompiled:
        check_same_shape(weights, precompiled)
    precompiled = precompiled or weights

    plan = weights.plan(chosen or _compiled_for(precompiled, device), device)
    _check_layers(plan.backend, plan.config, model)
    _check_options(plan.backend, options)
    bundle = Bundle(model, weights, plan, precompiled, purpose.gpu_target, source)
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


def with_writable_types(bundle: Bundle) -> Bundle:
    """The same checkpoint, with float32 in place of the GGUF types that we cannot quantize to."""
    assert bundle.source is not None
    _log.warning("To take new weights, %s is packed again, with float32 for most quantized types.", bundle.name)
    encoding, backend = bundle.weights.manifest.encoding, bundle.plan.backend
    weights = _cached_contents(bundle.source, encoding, LoadOptions(), backend, _Purpose(), widen=True)
    return replace(bundle, weights=weights, plan=weights.plan(backend), precompiled=weights)


def _compiled_for(precompiled: Folder | None, device: Device) -> Backend | None:
    graphs = precompiled.manifest.graphs if precompiled else None
    return BACKENDS[graphs.strategy] if graphs and graphs.device == device else None


def _local_gpu(number: int) -> str:
    from max import driver

    if number >= (count := driver.accelerator_count()):
        found = f"MAX finds {count or 'no'} GPUs on this machine"
        raise OptionError("devices", f"asks for GPU {number}, but {found}; use cpu, or export with a target")
    return str(driver.accelerator_architecture_name())


def _check_layers(backend: Backend, config: ModelConfig, name: str) -> None:
    for feature in config.features:
        if feature in backend.lacks:
            problem = f"{backend.name} cannot run {name}, which has {feature}; use continuous, on the CPU"
            raise OptionError("cache_strategy", problem)


def _check_options(backend: Backend, options: LoadOptions) -> None:
    for name, reason in backend.refused_options.items():
        if getattr(options, name) not in (getattr(LoadOptions, name), backend.fixed_options.get(name)):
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
    from pipelines.checkpoints.hub import Repository

    return Repository(source, force=force)


def _cached_contents(
    source: Source, encoding: str, options: LoadOptions, backend: Backend, purpose: _Purpose, *, widen: bool = False
) -> Folder:
    """Imports the hub client and transformers only if there is something to build."""
    force = options.force_download
    if force and source.local is not None:
        raise OptionError("force_download", f"applies to a model on the hub, but {source.name} is on this machine")
    connect = functools.cache(lambda: open_repository(source, force=force))

    def entry(commit: str | None) -> Path:
        how = encoding, widen, purpose.draft_layers
        return cache.entry_path("weights", FORMAT_VERSION, PACKING_VERSION, source.identity(commit), *how)

    def fill(target: Path) -> None:
        from pipelines.bundle.build import write_contents
        from pipelines.checkpoints.reading import read_checkpoint

        checkpoint = read_checkpoint(source, connect(), purpose.use)
        if purpose.draft_layers:
            checkpoint = checkpoint.built_in_draft(source.name)
        _check_layers(backend, checkpoint.config, source.name)
        write_contents(checkpoint, purpose.owner or source.name, encoding, target, widen=widen, runs=purpose.runs)
        cache.record_origin(target, source.origin())

    path = entry(None if source.local else source.known_commit())
    is_new = not path.exists()
    if (force or is_new) and (repository := connect()):
        path = entry(repository.commit)
    folder = cache.fetch(path, fill, verify=options.verify, rebuild=force)
    if is_new:
        cache.remove_outdated(folder)
    return folder

"""Finds compiled graphs that fit a plan and this machine, and compiles them where there are none."""

import logging
from pathlib import Path

import msgspec

from architectures.backends.backend import BACKENDS
from architectures.fingerprint import source_fingerprint
from architectures.plan import GraphPlan
from pipelines.bundle import cache
from pipelines.bundle.folder import Folder
from pipelines.bundle.manifest import MEF, FileRecord, Graphs
from pipelines.errors import PipelinesError
from pipelines.system.processor import allowed_features, processor
from pipelines.system.progress import working

_log = logging.getLogger("pipelines")


def _fingerprint() -> str:
    return source_fingerprint(Path(__file__).with_name("compiler.py"))


def _wanted(plan: GraphPlan, gpu_target: str | None) -> Graphs:
    from max.driver import __version__

    platform, _ = processor()
    return Graphs(
        signature=plan.signature(),
        strategy=plan.backend.name,
        device=plan.device,
        max_version=__version__,
        kernel_fingerprint=_fingerprint(),
        platform=platform,
        cpu_features=sorted(allowed_features()),
        gpu_target=gpu_target,
        model=plan.model_traits(),
    )


def _misfit(found: Graphs, wanted: Graphs) -> str | None:
    if found.max_version != wanted.max_version:
        return f"by MAX {found.max_version}, and this is {wanted.max_version}"
    if found.kernel_fingerprint != wanted.kernel_fingerprint:
        return "from the kernels of another release"
    if found.platform != wanted.platform:
        return f"for {found.platform}, and this is {wanted.platform}"
    if lacking := sorted(set(found.cpu_features) - set(wanted.cpu_features)):
        return f"for a processor with {', '.join(lacking)}, which this one lacks"
    if (found.strategy, found.gpu_target) != (wanted.strategy, wanted.gpu_target):
        return f"for the {found.strategy} strategy on {found.gpu_target or 'the CPU'}"
    if found.model != wanted.model:
        return "as the draft of another model"
    return None


def would_run(graphs: Graphs, contents: Folder) -> bool:
    """Whether these weights would start on these cached graphs, with the same strategy and device."""
    plan = contents.plan(BACKENDS[graphs.strategy], graphs.device)
    return graphs.signature == plan.signature() and graphs == _wanted(plan, graphs.gpu_target)


def check_same_shape(contents: Folder, precompiled: Folder) -> None:
    """Graphs that must be compiled again anyway need not have had the same weight types."""
    ours, theirs = contents.plan().traits(), precompiled.plan().traits()
    graphs = precompiled.manifest.graphs
    if graphs and _misfit(
        graphs, _wanted(precompiled.plan(BACKENDS[graphs.strategy], graphs.device), graphs.gpu_target)
    ):
        ours, theirs = contents.plan().config_traits(), precompiled.plan().config_traits()
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name):
            raise PipelinesError(
                f"{contents.manifest.source} does not fit the graphs in {precompiled.path}: "
                f"its {name} is {ours.get(name)}, and theirs is {theirs.get(name)}"
            )


def find_graphs(
    contents: Folder, plan: GraphPlan, precompiled: Folder, gpu_target: str | None, role: str = ""
) -> Folder:
    wanted = _wanted(plan, gpu_target)
    if precompiled.manifest.graphs:
        reason = _misfit(precompiled.manifest.graphs, wanted)
        if reason is None:
            if precompiled.manifest.graphs.signature != wanted.signature:
                raise PipelinesError(f"the bundle {precompiled.path} is damaged: its config is not that of its graphs")
            return precompiled
        _log.warning(
            "The graphs in %s were compiled %s; using ones recompiled into the cache.", precompiled.path, reason
        )

    def fill(target: Path) -> None:
        from pipelines.bundle.compiler import compile_plan

        with working(f"Compiling the graphs of {role}{contents.manifest.source} (once)"):
            compile_plan(plan, gpu_target, target / MEF)
        files = {MEF: FileRecord.of(target / MEF)}
        msgspec.structs.replace(contents.without_contents(), files=files, graphs=wanted).write(target)

    return cache.fetch(cache.entry_path("graphs", msgspec.to_builtins(wanted)), fill)

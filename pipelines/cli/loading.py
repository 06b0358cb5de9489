"""Loads the model of a command. The runtime is imported only then, so that `--help` does without it."""

import functools
import gc
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from pipelines.checkpoints.uses import Use
from pipelines.cli.terminal import note
from pipelines.options import LoadOptions

if TYPE_CHECKING:
    from pipelines.runtime.generator import HostedGenerator
    from pipelines.runtime.hosted import HostedModel


@functools.cache
def _import_runtime() -> None:
    """What modules make lives as long as the process, so the garbage collector would search it in vain."""
    gc.disable()
    try:
        importlib.import_module("pipelines.runtime.host")
        gc.freeze()
    finally:
        gc.enable()


def load_model(model: str | None, options: LoadOptions, use: Use) -> "HostedModel":
    _import_runtime()
    from pipelines.runtime.host import HOST, find

    return HOST.load(find(model, options, use), options)


def load_generator(model: str | None, options: LoadOptions) -> "HostedGenerator":
    return cast("HostedGenerator", load_model(model, options, "generate"))


def prepare_snapshots(
    hosted: "HostedGenerator", load: Path | None, save: Path | None, *, served_to: Sequence[bytes] = ()
) -> None:
    if save:
        hosted.check_snapshot_target(save)
    if load:
        hosted.load_snapshot(load, hosted.model.adapter, served_to=served_to)


def save_snapshot(hosted: "HostedGenerator", path: Path | None) -> None:
    if path:
        note(f"Saved {hosted.save_snapshot(path, hosted.model.adapter)} tokens to {path}.")

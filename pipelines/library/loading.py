"""`pipelines.load` and `pipelines.export`."""

import os
import re
from pathlib import Path
from typing import Any

from pipelines.bundle.drafts import find_draft
from pipelines.bundle.export import check_target, export_bundle
from pipelines.bundle.resolve import resolve
from pipelines.checks import PathLike, check_kind, check_switch, checked_path
from pipelines.errors import OptionError, user_errors
from pipelines.library.embedding_model import EmbeddingModel
from pipelines.library.language_model import LanguageModel
from pipelines.options import LoadOptions
from pipelines.runtime.generator import HostedGenerator
from pipelines.runtime.host import HOST, find


def load(model: PathLike | None = None, **options: Any) -> Any:
    """Loads a hub id, a checkpoint folder, a GGUF file or a bundle. The first use of a model compiles it.

    A hub id with a tag, such as `owner/name:Q4_K_M`, means that GGUF file of the repository.

    Returns a `LanguageModel` for a model that generates, and an `EmbeddingModel` for any other.
    The options are the command line's model options, such as `quantization_encoding="q8_0"` or `max_length=2048`.
    """
    settings = LoadOptions.from_keywords(options)
    hosted = HOST.load(find(_name(model), settings), settings)
    if isinstance(hosted, HostedGenerator):
        return LanguageModel(hosted, hosted.model.adapter)
    return EmbeddingModel(hosted, hosted.model.adapter)


def _name(model: PathLike | None) -> str | None:
    if model is None:
        return None
    checked_path("model", model)
    return os.fspath(model)


@user_errors()
def export(
    model: PathLike | None, output: PathLike, *, weights: bool = True, target: str | None = None, **options: Any
) -> None:
    """Writes a bundle: a folder that `load` opens without compiling, offline and anywhere.

    Without `weights` it holds only the graphs, for any checkpoint of the same shape. With `devices="gpu"`,
    a `target` such as "sm_90a" compiles for that GPU on a machine without one.
    It holds the model's built-in draft, if there is one, and any other only if it is named.
    """
    settings = LoadOptions.from_keywords(options)
    for name, option in LoadOptions.declared():
        if not option.in_bundle and options.get(name) is not None:
            raise OptionError(name, "is not stored in a bundle; give it when the bundle is loaded")
    check_switch("weights", weights)
    check_kind("target", target, str, "text")
    if target is not None and (settings.gpu is None or not re.fullmatch(r"sm_\d+[a-z]?|gfx[0-9a-f]+", target)):
        raise OptionError("target", "names a GPU, such as sm_90a or gfx942, and needs the device to be gpu")
    check_target(checked_path("output", output).expanduser())
    if not weights and settings.draft not in ("auto", "none"):
        raise OptionError("draft", "has weights, so it cannot go into a bundle without them")
    bundle = resolve(_name(model), settings, target, runs=False)
    export_bundle(bundle, Path(output), find_draft(bundle, settings) if weights else None, weights=weights)

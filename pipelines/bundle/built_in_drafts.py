"""Finds the layers that were published with a model for guessing ahead."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path

from architectures.errors import CheckpointError
from architectures.registry import has_built_in_drafts
from architectures.weights.gguf.file_names import all_parts
from pipelines.bundle.resolve import Bundle, resolve_built_in
from pipelines.checkpoints.gguf_tags import draft_file_for
from pipelines.checkpoints.source import Source
from pipelines.errors import OptionError, PipelinesError
from pipelines.options import LoadOptions

_WITH_ASSISTANT = re.compile(r"google/gemma-4-[\w.-]+-it", re.IGNORECASE)
"""On the hub, only these are known to have one. Asking about any other would slow each start, and fail offline."""
_ASSISTANT = "-assistant"
_FAILURE = "draft-failure.txt"


def built_in_source(bundle: Bundle) -> Source | None:
    """The checkpoint itself, an `mtp-` file beside its GGUF file, or its assistant. Asks no server."""
    source, contents = bundle.source, bundle.contents
    if source is None or not has_built_in_drafts(bundle.plan.family):
        return None
    if source.local is None:  # A newer commit's draft would not be this model's, and fetching it would move the branch.
        source = replace(source, revision=source.known_commit() or source.revision)
    if contents.has_draft_layers:
        return source
    if contents.draft_file:
        return replace(
            source, name=source.repository, tag=None, weight_paths=tuple(all_parts(Path(contents.draft_file)))
        )
    if source.is_gguf:
        return _file_beside(source.weight_paths[0]) if source.weight_paths else None
    if source.local is None:
        return Source.parse(source.name + _ASSISTANT, None, ()) if _WITH_ASSISTANT.fullmatch(source.name) else None
    assistant = f"{source.local}{_ASSISTANT}"
    return Source.parse(assistant, None, ()) if Path(assistant, "config.json").is_file() else None


def _file_beside(model: Path) -> Source | None:
    if not model.is_absolute():  # It is on the hub.
        return None
    found = draft_file_for(model, [*model.parent.glob("mtp-*.gguf"), *model.parent.glob("MTP/mtp-*.gguf")])
    return Source.parse(str(found), None, ()) if found else None


def fetch_built_in(source: Source, bundle: Bundle, options: LoadOptions) -> Bundle:
    """A failure with the hub is noted beside the model's weights, since a cached start must not ask again."""
    note = bundle.weights.path / _FAILURE
    try:
        draft = resolve_built_in(source, bundle, options, is_within=bundle.contents.has_draft_layers)
    except (PipelinesError, CheckpointError) as error:
        if source.local is None:
            with contextlib.suppress(OSError):
                note.write_text(str(error), "utf-8")
        raise
    with contextlib.suppress(OSError):
        note.unlink()
    return fitted(draft, bundle)


def earlier_failure(bundle: Bundle) -> str | None:
    """Why its built-in draft could not be had from the hub."""
    note = bundle.weights.path / _FAILURE
    return note.read_text("utf-8") if note.is_file() else None


def fitted(draft: Bundle, bundle: Bundle) -> Bundle:
    """Refuses a built-in draft of another shape of model, whose weights and cache it would misread."""
    ours, theirs = draft.plan.config, bundle.plan.config
    misfit = f"{draft.name} was made for another model than {bundle.name}"
    if bundle.plan.family not in draft.plan.architecture.guesses_for:
        raise OptionError("draft", f"{misfit}, of another family")
    if ours.vocab_size != theirs.vocab_size:
        raise OptionError("draft", f"{misfit}, with {ours.vocab_size} tokens and not {theirs.vocab_size}")
    if ours.states_size != theirs.hidden_size:
        raise OptionError("draft", f"{misfit}, of width {ours.states_size} and not {theirs.hidden_size}")
    draft = draft.guessing_for(bundle)
    try:
        draft.plan.model_traits()
    except CheckpointError as error:
        raise OptionError("draft", f"{misfit}: {error}") from error
    return draft

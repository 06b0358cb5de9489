"""Chooses the bundle that guesses ahead for a model: a built-in draft, a quantized copy, or a smaller model."""

import json
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from architectures.errors import CheckpointError
from pipelines.bundle.built_in_drafts import built_in_source, earlier_failure, fetch_built_in, fitted
from pipelines.bundle.draft_copies import QuantizedCopy
from pipelines.bundle.folder import Folder
from pipelines.bundle.manifest import DRAFT, TOKENIZER
from pipelines.bundle.resolve import Bundle, is_bundle, resolve_draft
from pipelines.errors import OptionError, PipelinesError
from pipelines.options import DRAFT_TYPES, ENCODINGS, LoadOptions
from pipelines.system.cores import most_threads
from pipelines.system.memory import human_size

_SMALLEST_MODEL = 500 * 10**6
"""Bytes of weights. Below that, the fixed cost of each pass takes what a copy would gain."""
_LARGEST_SHARE = 0.35
"""Of the model's weights, that the default draft may add."""
_AMPLE_MEMORY = 3 * 2**30
"""Beside the default draft. Two compilers run at once."""
_log = logging.getLogger("pipelines")


def find_draft(bundle: Bundle, options: LoadOptions, spare_memory: int | None = None) -> Bundle | None:
    """Builds it, if need be. Without a figure for the spare memory, as for an export, no copy is made unasked."""
    choice = os.fspath(options.draft)
    if choice == "none":
        return None
    if reason := _cannot_draft(bundle):
        if choice == "auto":
            return None
        raise OptionError("draft", f"does not apply to {bundle.name}, which {reason}")
    if choice == "auto":
        return _default(bundle, options, spare_memory)
    if choice == "built-in":
        draft = _built_in(bundle, options)
    else:
        draft = _copy(bundle, choice, options) if choice in DRAFT_TYPES else _named(bundle, choice, options)
    size = draft.weight_bytes
    if size >= bundle.weight_bytes:
        raise OptionError("draft", f"{choice} is no smaller than {bundle.name}")
    if spare_memory is not None and size > spare_memory:
        raise OptionError("draft", f"{choice} needs {human_size(size)}, but {human_size(spare_memory)} is available")
    return _built(draft, bundle, options)


def is_copy(draft: Bundle, bundle: Bundle) -> bool:
    """Whether it can read the model's own keys and values."""
    return draft.contents.fingerprint == bundle.contents.fingerprint and draft.plan.config == bundle.plan.config


def _cannot_draft(bundle: Bundle) -> str | None:
    if bundle.task != "generate":
        return "does not generate"
    if bundle.plan.architecture.kind != "decoder":
        return "is an encoder-decoder"
    if "drafts" in bundle.plan.backend.lacks:
        return "does not run on the continuous cache strategy"
    return None


def _default(bundle: Bundle, options: LoadOptions, spare_memory: int | None) -> Bundle | None:
    if exported := _exported(bundle, options):
        return exported if _is_affordable(exported, bundle, spare_memory) else None
    if bundle.source is None or options.serialized_model_path is not None or bundle.pools:
        return None
    try:
        draft = _default_built_in(bundle, options, spare_memory) or _default_copy(bundle, spare_memory or 0)
        return _built(draft, bundle, options) if draft else None
    except (PipelinesError, OSError) as error:
        bundle.find_graphs()  # The fault may have been the model's own.
        _log.warning("%s runs without a draft: %s.", bundle.name, error)
        return None


def _default_built_in(bundle: Bundle, options: LoadOptions, spare_memory: int | None) -> Bundle | QuantizedCopy | None:
    if not built_in_source(bundle):
        return None
    if (failure := earlier_failure(bundle)) is None:
        try:
            draft = _built_in(bundle, options)
            return draft if _is_affordable(draft, bundle, spare_memory) else None
        except (PipelinesError, CheckpointError) as error:
            failure = str(error)
    _log.warning("%s runs without its built-in draft (%s); `--draft built-in` tries again.", bundle.name, failure)
    return None


def _default_copy(bundle: Bundle, spare_memory: int) -> QuantizedCopy | None:
    if bundle.weight_bytes < _SMALLEST_MODEL or most_threads() < 2:
        return None
    copy = QuantizedCopy(bundle, "q4_0")
    size = copy.weight_bytes
    return copy if size <= _LARGEST_SHARE * bundle.weight_bytes and size + _AMPLE_MEMORY <= spare_memory else None


def _built(draft: Bundle | QuantizedCopy, bundle: Bundle, options: LoadOptions) -> Bundle:
    """The compiler uses one core, so the model's graphs compile meanwhile."""
    if isinstance(draft, QuantizedCopy):
        return draft.build(bundle, options)
    with ThreadPoolExecutor() as threads:
        graphs = threads.submit(draft.find_graphs)
        bundle.find_graphs()
    graphs.result()
    return draft


def _is_affordable(draft: Bundle | QuantizedCopy, bundle: Bundle, spare_memory: int | None) -> bool:
    """It may need room for a cache too."""
    if spare_memory is None or 2 * draft.weight_bytes <= spare_memory:
        return True
    _log.warning("Memory is short, so the draft of %s is not used.", bundle.name)
    return False


def _built_in(bundle: Bundle, options: LoadOptions) -> Bundle | QuantizedCopy:
    if bundle.source is None:
        draft = _exported(bundle, options)
        if draft and draft.plan.architecture.guesses_for:
            return draft
        raise OptionError("draft", f"built-in was not exported with {bundle.name}; export it again with that")
    if (source := built_in_source(bundle)) is None:
        remedy = "if it has an mtp- file or an assistant elsewhere, name that"
        raise OptionError("draft", f"built-in does not apply to {bundle.name}, which has no such layers; {remedy}")
    return _in_eight_bits(fetch_built_in(source, bundle, options))


def _exported(bundle: Bundle, options: LoadOptions) -> Bundle | None:
    if not bundle.weights.manifest.has_draft:
        return None
    path = bundle.weights.path / DRAFT
    if not path.is_dir():
        raise PipelinesError(f"the bundle {bundle.weights.path} lacks its folder {DRAFT}; copy or export it again")
    return _checked(resolve_draft(str(path), verify=options.verify), bundle)


def _copy(bundle: Bundle, weight_type: str, options: LoadOptions) -> Bundle | QuantizedCopy:
    if bundle.source is None:
        draft = _exported(bundle, options)
        if draft and is_copy(draft, bundle) and draft.weights.manifest.encoding.startswith(f"{weight_type}/"):
            return draft
        raise OptionError("draft", f"{weight_type} was not exported with {bundle.name}; export it again with that")
    copy = QuantizedCopy(bundle, weight_type)
    if not copy.shrinks_layers:
        raise OptionError("draft", f"{weight_type} is no smaller than the weights of {bundle.name}")
    return copy


def _named(bundle: Bundle, name: str, options: LoadOptions) -> Bundle | QuantizedCopy:
    if bundle.source is None and not is_bundle(Path(name).expanduser()):
        raise OptionError("draft", f"{name} must be exported too, since the bundle {bundle.name} compiles nothing")
    try:
        draft = resolve_draft(name, verify=options.verify)
    except PipelinesError as error:
        raise OptionError(
            "draft", f"is auto, none, built-in, {', '.join(DRAFT_TYPES)} or a model, but {error}"
        ) from error
    return _in_eight_bits(_checked(draft, bundle))


def _in_eight_bits(draft: Bundle) -> Bundle | QuantizedCopy:
    """Unless it is smaller already, or is a bundle."""
    if draft.source is None:
        return draft
    copy = QuantizedCopy(draft, "q8_0", head_type="q8_0")
    return copy if copy.shrinks_layers else draft


def _checked(draft: Bundle, bundle: Bundle) -> Bundle:
    if draft.adapter:
        raise OptionError("draft", f"cannot be {draft.adapter.name}, which is an adapter")
    if reason := _cannot_draft(draft):
        raise OptionError("draft", f"cannot be {draft.name}, which {reason}")
    if draft.plan.architecture.guesses_for:
        return fitted(draft, bundle)
    if is_copy(draft, bundle):
        was_exported_as_model = draft.source is None and draft.weights.manifest.encoding in ENCODINGS
        return draft if was_exported_as_model else draft.guessing_for(bundle)  # The first has its graphs already.
    if not _share_vocabulary(draft.weights, bundle.weights):
        raise OptionError("draft", f"{draft.name} has another vocabulary than {bundle.name}")
    return draft


def _share_vocabulary(first: Folder, second: Folder) -> bool:
    """Sizes of one family may differ in their added tokens, and a GGUF file lists its padding as tokens."""
    if first.manifest.files[TOKENIZER] == second.manifest.files[TOKENIZER]:
        return True
    shorter, longer = sorted((_pieces(first.path), _pieces(second.path)), key=len)
    return len(shorter.items() & longer.items()) >= 0.99 * len(longer)


def _pieces(folder: Path) -> dict[str, int]:
    """Each token's id."""
    vocabulary = json.loads((folder / TOKENIZER).read_bytes())["model"]["vocab"]
    return vocabulary if isinstance(vocabulary, dict) else {piece: id for id, (piece, _) in enumerate(vocabulary)}

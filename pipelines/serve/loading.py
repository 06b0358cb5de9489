"""Loads the models and adapters that a server starts with, each with the options that are meant for it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from pipelines.bundle.lora import MisfitError
from pipelines.bundle.resolve import Bundle
from pipelines.checkpoints.adapter_files import AdapterFiles, find_adapter
from pipelines.checkpoints.unsupported_settings import settings_of
from pipelines.checks import as_tuple
from pipelines.errors import OptionError, PipelinesError, user_errors
from pipelines.options import LoadOptions
from pipelines.serve.service import Service

_log = logging.getLogger("pipelines")


def _generates(bundle: Bundle) -> bool:
    return bundle.task == "generate"


def is_decoder(bundle: Bundle) -> bool:
    return _generates(bundle) and bundle.plan.architecture.kind == "decoder"


def _has_template(bundle: Bundle) -> bool:
    return _generates(bundle) and bundle.contents.chat_template is not None


_MEANT_FOR: dict[str, Callable[[Bundle], bool]] = {
    **dict.fromkeys(("max_length", "max_num_steps", "speculate", "ignore_setting"), _generates),
    **dict.fromkeys(("kv_cache_tokens", "kv_cache_dtype", "prefix_cache"), _generates),
    **dict.fromkeys(("disk_cache", "disk_cache_size"), _generates),
    **dict.fromkeys(("draft", "chat_template"), is_decoder),
    "chat_template_kwargs": _has_template,
    "max_source_length": lambda bundle: _generates(bundle) and not is_decoder(bundle),
}
"""Options that only some models get. If no model is of that kind, all do, and so can refuse it."""


@user_errors()
def load_models(service: Service, bundles: Mapping[str, Bundle], options: LoadOptions) -> None:
    """The models under their names, and then the adapters."""
    settings, found = service.settings, list(bundles.values())
    if settings.defaults and not any(map(_generates, found)):
        raise OptionError("default", "is for generating, which no model of this server does")
    paths = settings.adapters or {}
    adapters = {name: find_adapter(str(path), force=options.force_download) for name, path in paths.items()}
    if taken := adapters.keys() & bundles.keys():
        raise OptionError("adapter", f"is named {min(taken)}, as a model is; give it as NAME=PATH")
    loaded = service.host.load_together([(bundle, _options_for(bundle, found, options)) for bundle in found])
    for name, hosted in zip(bundles, loaded, strict=True):
        service.add(name, hosted, hosted.model.adapter)
    for name, files in adapters.items():
        _add_adapter(service, name, files)


def _options_for(bundle: Bundle, bundles: Sequence[Bundle], options: LoadOptions) -> LoadOptions:
    rules = _MEANT_FOR | ({"chat_template_kwargs": is_decoder} if options.chat_template else {})
    if len(bundles) > 1:  # Each model gets those that it has, and any that none has, to refuse.
        others = set().union(*(settings_of(each.contents) for each in bundles)) - settings_of(bundle.contents)
        options = replace(options, ignore_setting=tuple(set(as_tuple(options.ignore_setting)) - others))
    unmeant = {}
    for name, is_meant in rules.items():
        if not is_meant(bundle) and any(map(is_meant, bundles)):
            unmeant[name] = getattr(LoadOptions, name)
    return replace(options, **unmeant)


def _add_adapter(service: Service, name: str, files: AdapterFiles) -> None:
    """On the model that it was trained on; if that goes by another name here, on the last one that it fits."""
    trained_on = files.read().get("base_model_name_or_path")
    bases = service.bases
    named = [base for base in bases if base.model.bundle.name == trained_on and not base.adapter]
    misfits = []
    for base in reversed(named or bases):
        try:
            adapter = base.model.load_adapter(files)
        except MisfitError as error:
            misfits.append(str(error))
        else:
            _log.info("The adapter %s runs on %s.", name, base.name)
            service.add(name, base.hosted, adapter, base.name)
            return
    raise PipelinesError("; ".join(misfits))

"""`pipelines serve`"""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from pipelines.cli import flags as shared
from pipelines.cli.environment import from_environment
from pipelines.cli.flags import flag, flags, option_flag, take
from pipelines.cli.loading import prepare_snapshots, save_snapshot
from pipelines.errors import PipelinesError
from pipelines.options import DEFAULT_MODEL, LoadOptions
from pipelines.serve.settings import ServerSettings
from pipelines.system.atomic import workspace
from pipelines.system.memory import available_memory

if TYPE_CHECKING:
    from pipelines.bundle.resolve import Bundle
    from pipelines.runtime.generator import HostedGenerator

_FOR_ONE_MODEL = ("revision", "weight_path", "serialized_model_path", "save_to_serialized_model_path")
_FLAGS = (
    flag(f"{shared.MODEL_FLAGS} models", str, f"{shared.MODEL_HELP} Repeatable.", metavar="MODEL", multiple=True),
    flag("--model-name names", str, "What clients call it; one for each --model.", multiple=True),
    flag("--host", str, "[default: 127.0.0.1]", default="127.0.0.1"),
    flag("--port", click.IntRange(0, 65535), "0 takes a free one. [default: 8000]", default=8000, metavar="PORT"),
    *(option_flag(name, option) for name, option in ServerSettings.declared() if name != "model_name"),
    flag("--no-api-key", bool, "Serve beyond this machine without a key."),
    flag("--replicas", click.IntRange(1), "Serve from this many replicas on Ray Serve.", metavar="N"),
    flag("--ray-address", str, "Put the replicas on this Ray cluster, rather than start one here."),
    *shared.SNAPSHOTS,
    *(option_flag(name, option) for name, option in LoadOptions.declared() if name != "adapter"),
    shared.ENABLE_ECHO,
)


@click.command("serve")
@flags(*map(from_environment, _FLAGS))
def command(
    models: tuple[str, ...],
    names: tuple[str, ...],
    host: str,
    port: int,
    no_api_key: bool,
    replicas: int | None,
    ray_address: str | None,
    load_cache: Path | None,
    save_cache: Path | None,
    **given: Any,
) -> None:
    """Serves OpenAI's and Anthropic's APIs, and a page at /.

    Each flag is also read from the environment: --api-key from PIPELINES_API_KEY, and so on.

    \b
    Examples:
      pipelines serve
      pipelines serve -m sentence-transformers/all-MiniLM-L6-v2 -m HuggingFaceTB/SmolLM2-360M-Instruct
      pipelines serve --adapter support=./support-lora --default temperature=0
      pipelines serve --model smol --replicas 2
    """
    options = take(LoadOptions, given)
    wanted = _by_name(models, names, options)
    settings = take(ServerSettings, given | {"model_name": next(iter(wanted))})
    if no_api_key and settings.keys:
        raise click.UsageError("--no-api-key does not go with --api-key")
    settings = replace(settings, allowed_hosts=(host, *settings.allowed_hosts))
    logging.getLogger("pipelines").setLevel(settings.log_level.upper())
    on_ray = replicas is not None or ray_address is not None
    if on_ray:
        from pipelines.serve.ray.replicas import import_ray

        if save_cache:
            raise click.UsageError("--save-cache does not go with replicas, each of which has a cache of its own")
        if len(wanted) > 1:
            raise click.UsageError("replicas serve one --model, with any number of adapters")
        import_ray(starts_cluster=ray_address is None)

    from pipelines.runtime.host import HOST, find
    from pipelines.serve import listener
    from pipelines.serve.http.access import snapshot_scopes
    from pipelines.serve.http.background_log import stderr_in_background
    from pipelines.serve.loading import is_decoder, load_models
    from pipelines.serve.service import Service

    with listener.bind(host, port, only_loopback=not (settings.keys or no_api_key)) as bound, stderr_in_background():
        with listener.loading(bound, settings):
            bundles = {name: find(model, options) for name, model in wanted.items()}
            decoders = [name for name, bundle in bundles.items() if is_decoder(bundle)]
            if (load_cache or save_cache) and len(decoders) != 1:
                raise PipelinesError(f"cache snapshots need a decoder, and only one; this server has {len(decoders)}")
            service = Service(HOST, settings)
            if not on_ray:
                load_models(service, bundles, options)
            cached = [cast("HostedGenerator", each.hosted) for each in service.bases if each.name in decoders]
            for hosted in cached:
                prepare_snapshots(hosted, load_cache, save_cache, served_to=snapshot_scopes(settings))
        if on_ray:
            listen = bound.getsockname()[:2]
            bound.close()
            (bundle,) = bundles.values()
            _serve_replicas(bundle, replicas or 1, options, settings, ray_address, listen, load_cache)
            return
        listener.run(service, bound)
    for hosted in cached:
        save_snapshot(hosted, save_cache)


def _by_name(models: Sequence[str], names: Sequence[str], options: LoadOptions) -> dict[str, str | None]:
    """The models, under the names that clients use."""
    if len(models) < 2:
        model = models[0] if models else None
        name = names[-1] if names else None
        return {name or model or str(options.serialized_model_path or DEFAULT_MODEL): model}
    for option in _FOR_ONE_MODEL:
        if getattr(options, option):
            raise click.UsageError(f"--{option.replace('_', '-')} needs a single --model")
    names = names or models
    if len(set(names)) != len(models) or len(names) != len(models):
        raise click.UsageError("each --model needs a name of its own; give one --model-name for each")
    return dict(zip(names, models, strict=True))


def _serve_replicas(
    bundle: "Bundle",
    replicas: int,
    options: LoadOptions,
    settings: ServerSettings,
    address: str | None,
    listen: tuple[str, int],
    snapshot: Path | None,
) -> None:
    """Every replica opens one exported bundle, so none compiles."""
    from pipelines.bundle.cache import cache_root
    from pipelines.bundle.drafts import find_draft
    from pipelines.bundle.export import export_bundle
    from pipelines.checkpoints.adapter_files import find_adapter
    from pipelines.serve.ray.replicas import run_replicas

    # The replicas may start in another folder. A bundle holds no adapter, so each loads that itself.
    if settings.adapters and not address:
        found = {name: str(find_adapter(path).folder.absolute()) for name, path in settings.adapters.items()}
        settings = replace(settings, adapters=found)
    if options.disk_cache and not address:
        options = replace(options, disk_cache=Path(options.disk_cache).expanduser().absolute())
    if bundle.adapter:
        options, bundle = replace(options, adapter=bundle.adapter.folder.absolute()), replace(bundle, adapter=None)
    with contextlib.ExitStack() as stack:
        path = options.save_to_serialized_model_path
        if path is None and bundle.find_graphs().path != bundle.weights.path:
            if address:
                raise PipelinesError(
                    "a cluster needs a bundle that every node can read; give --model one that is exported"
                )
            path = stack.enter_context(workspace(cache_root() / "replicas")) / "bundle"
        if path is not None:
            # Replicas on one machine share the memory of the weights. A bundle that is kept gets no copy unasked.
            spare = available_memory() - bundle.weight_bytes
            draft = find_draft(bundle, options, None if options.save_to_serialized_model_path else spare)
            export_bundle(bundle, Path(path), draft)
            options = replace(options, draft="auto")
        running = replace(
            options,
            revision=None,
            weight_path=(),
            quantization_encoding=None,
            force_download=False,
            serialized_model_path=None,
            save_to_serialized_model_path=None,
        )
        folder = Path(path or bundle.weights.path)
        run_replicas(folder, replicas, running, settings, address=address, listen=listen, snapshot=snapshot)

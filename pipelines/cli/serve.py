"""`pipelines serve`"""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipelines.cli import flags as shared
from pipelines.cli.flags import flag, flags, option_flags, take
from pipelines.cli.loading import prepare_snapshots, save_snapshot
from pipelines.errors import PipelinesError
from pipelines.options import DEFAULT_MODEL, LoadOptions
from pipelines.serve.settings import ServerSettings

if TYPE_CHECKING:
    from pipelines.bundle.resolve import Bundle


@click.command("serve")
@flags(
    flag("--host", str, "[default: 127.0.0.1]", default="127.0.0.1"),
    flag("--port", click.IntRange(0, 65535), "0 takes a free one. [default: 8000]", default=8000, metavar="PORT"),
    *option_flags(ServerSettings),
    flag("--replicas", click.IntRange(1), "Serve from this many replicas on Ray Serve.", metavar="N"),
    flag("--ray-address", str, "Put the replicas on this Ray cluster, rather than start one here."),
    *shared.SNAPSHOTS,
    *shared.MODEL,
)
def command(
    model: str | None,
    host: str,
    port: int,
    replicas: int | None,
    ray_address: str | None,
    load_cache: Path | None,
    save_cache: Path | None,
    **given: Any,
) -> None:
    """Serves OpenAI's and Anthropic's APIs, and a page at /.

    \b
    Examples:
      pipelines serve
      pipelines serve --model sentence-transformers/all-MiniLM-L6-v2 --port 8001
      pipelines serve --model smol --replicas 2
    """
    options = take(LoadOptions, given)
    given["model_name"] = given["model_name"] or model or str(options.serialized_model_path or DEFAULT_MODEL)
    settings = take(ServerSettings, given)
    on_ray = replicas is not None or ray_address is not None
    if on_ray:
        from pipelines.serve.replicas import import_ray

        if save_cache:
            raise click.UsageError("--save-cache does not go with replicas, each of which has a cache of its own")
        import_ray()

    from pipelines.runtime.generator import HostedGenerator
    from pipelines.runtime.host import HOST, find
    from pipelines.serve import server
    from pipelines.serve.service import Service

    with server.bind(host, port, has_key=settings.api_key is not None) as bound:
        bundle = find(model, options)
        keeps_prefixes = bundle.task == "generate" and bundle.plan.architecture.kind == "decoder"
        if (load_cache or save_cache) and not keeps_prefixes:
            raise PipelinesError(f"cache snapshots need a decoder, which {bundle.name} is not")
        if on_ray:
            listen = bound.getsockname()[:2]
            bound.close()
            _serve_replicas(bundle, replicas or 1, options, settings, ray_address, listen, load_cache)
            return
        hosted = HOST.load(bundle, options)
        if isinstance(hosted, HostedGenerator):
            prepare_snapshots(hosted, load_cache, save_cache)
        server.run(Service(HOST, hosted, settings), bound)
    if isinstance(hosted, HostedGenerator):
        save_snapshot(hosted, save_cache)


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
    from pipelines.atomic import workspace
    from pipelines.bundle.cache import cache_root
    from pipelines.bundle.drafts import find_draft
    from pipelines.bundle.export import export_bundle
    from pipelines.machine import available_memory
    from pipelines.serve.replicas import run_replicas

    with contextlib.ExitStack() as stack:
        path = options.save_to_serialized_model_path
        if path is None and bundle.graphs.path != bundle.weights.path:
            if address:
                raise PipelinesError(
                    "a cluster needs a bundle that every node can read; give --model one that is exported"
                )
            path = stack.enter_context(workspace(cache_root() / "replicas")) / "bundle"
        if path is not None:
            # Replicas on one machine share the memory of the weights. A bundle that is kept gets no draft unasked.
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

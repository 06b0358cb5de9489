"""Several replicas on Ray Serve. Ray is imported only when one of these functions runs."""

import importlib.util
import logging
import os
import secrets
import signal
import threading
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from pipelines.checks import check_number
from pipelines.errors import OptionError, PipelinesError
from pipelines.options import LoadOptions
from pipelines.serve.settings import API_KEY_VARIABLE, ServerSettings
from pipelines.system.cores import usual_threads

_APPLICATION = "pipelines"


def import_ray(*, starts_cluster: bool = False) -> Any:
    if importlib.util.find_spec("ray") is None:
        raise PipelinesError('replicas need Ray; in the checkout of max-pipelines, run: pip install ".[ray]"')
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # It would take all requests' lines for repeats of one.
    if starts_cluster:  # Ray reads these as it is imported, and its processes inherit them.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On Linux too, this keeps its ports on loopback.
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    import ray
    import ray.serve

    return ray


def ray_application(arguments: Mapping[str, Any]) -> Any:
    """Builds the application for a Ray Serve config file: `import_path: pipelines:ray_application`.

    `bundle` is the path of an exported bundle on every node. The other arguments are `replicas`, `threads` for each,
    `model_name`, `adapters`, `defaults`, `log_level`, `api_key`, `allowed_hosts`, `cors_origins`, `max_queue`,
    `shutdown_timeout`, `load_cache`, and the options of `load`.
    """
    given = dict(arguments)
    if not isinstance(bundle := given.pop("bundle", None), str):
        raise OptionError("bundle", "must be the path of a folder that `pipelines export` wrote")
    replicas, snapshot = given.pop("replicas", 1), given.pop("load_cache", None)
    serving = {field.name: given.pop(field.name) for field in fields(ServerSettings) if field.name in given}
    keys = os.environ[API_KEY_VARIABLE].strip("\r\n").split("\n") if API_KEY_VARIABLE in os.environ else ()
    serving = {"model_name": bundle, "api_key": keys, **serving}
    return _application(Path(bundle), replicas, LoadOptions.from_keywords(given), ServerSettings(**serving), snapshot)


def _application(
    bundle: Path, replicas: int, options: LoadOptions, settings: ServerSettings, snapshot: str | None
) -> Any:
    check_number("replicas", replicas, 1, whole=True)
    serve = import_ray().serve
    from pipelines.bundle.folder import Folder
    from pipelines.serve.ray import deployments

    path = str(Folder.open(bundle.absolute()).path)
    threads = options.threads or 1
    common = {
        # Ray's default of 5 would keep requests from ever meeting in a batch.
        "max_ongoing_requests": 2 * settings.max_queue * replicas,
        "graceful_shutdown_timeout_s": max(settings.shutdown_timeout, 1),
        "graceful_shutdown_wait_loop_s": 0.2,
        "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
    }
    replica = serve.deployment(
        deployments.Replica,
        num_replicas=replicas,
        max_queued_requests=settings.max_queue,
        ray_actor_options={"num_cpus": threads, **({} if options.gpu is None else {"num_gpus": 1})},
        request_router_config=serve.config.RequestRouterConfig(request_router_class=deployments.PrefixRouter),
        health_check_period_s=2,
        **common,
    )
    gateway = serve.deployment(deployments.Gateway, ray_actor_options={"num_cpus": 0}, **common)
    return gateway.bind(replica.bind(path, replace(options, threads=None), settings, snapshot), path, settings)


def run_replicas(
    bundle: Path,
    replicas: int,
    options: LoadOptions,
    settings: ServerSettings,
    *,
    address: str | None,
    listen: tuple[str, int],
    snapshot: Path | None,
) -> None:
    """Serves until a signal comes. Without an address, starts Ray on this machine, on loopback."""
    from pipelines.serve.listener import announce

    ray = import_ray()
    stopping = threading.Event()
    quiet = {"logging_level": logging.ERROR}
    try:
        if address:
            ray.init(address=address, **quiet)
        else:
            threads = options.threads or max(usual_threads() // replicas, 1)
            options = replace(options, threads=threads)
            local = {"num_cpus": replicas * threads, "_node_ip_address": "127.0.0.1"}
            ray.init(address="local", include_dashboard=False, object_store_memory=256 * 2**20, **local, **quiet)
    except ConnectionError as error:
        raise PipelinesError(f"cannot reach Ray at {address}: {error}") from error
    try:
        ray.serve.start(http_options={"host": listen[0], "port": listen[1]}, logging_config={"log_level": "WARNING"})
        snapshot_path = str(snapshot.absolute()) if snapshot else None
        application = _application(bundle, replicas, options, settings, snapshot_path)
        try:
            ray.serve.run(application, name=_APPLICATION, route_prefix="/")
        except RuntimeError as error:
            raise PipelinesError(f"the replicas could not start: {str(error).strip().splitlines()[-1]}") from error
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stopping.set())
        announce(settings.model_name, *listen)
        stopping.wait()
    finally:
        ray.serve.delete(_APPLICATION)
        ray.shutdown()

"""Who may use the server, and whose cached prefixes a request may meet."""

import hmac
import ipaddress
import json
from collections.abc import Sequence

from starlette.datastructures import Headers

from kvcache.prefix import scope_of
from pipelines.checks import as_tuple
from pipelines.serve.http.errors import ApiError
from pipelines.serve.settings import ServerSettings


def checked_key(headers: Headers, keys: Sequence[str]) -> str | None:
    """The one that the request has, if the server needs any."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    for given in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
        for key in keys:
            if hmac.compare_digest(given.strip().encode("latin-1"), key.encode()):
                return key
    if keys:
        message = "send the server's API key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        raise ApiError(401, message, code="invalid_api_key")
    return None


def check_host(headers: Headers, settings: ServerSettings) -> None:
    """A web page can point a name of its own at this server, and then read its answers. It has no key, though."""
    name = _without_port(headers.get("host", "localhost"))
    allowed = {"localhost", *map(_without_port, as_tuple(settings.allowed_hosts))}
    if not (settings.keys or allowed & {name, "*"} or name.endswith(".localhost") or _is_address(name)):
        message = f"this server has no API key, so it answers another name only with --allowed-host: {name}"
        raise ApiError(403, message, code="host_not_allowed")


def cache_scope(key: str | None, *labels: str | None, salt: str | None = None) -> bytes:
    """Requests share prefixes only if they agree in their key, their salt and every label, such as `user`."""
    parts = [key, salt, *labels]
    while parts and not parts[-1]:
        parts.pop()
    return scope_of(json.dumps(parts) if key or any(labels) else salt)


def snapshot_scopes(settings: ServerSettings) -> list[bytes]:
    """Those that get what a snapshot holds for nobody in particular."""
    return [cache_scope(key) for key in settings.keys or [None]]


def _without_port(host: str) -> str:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True

"""Runs one service on a socket, until a signal or its worker's death."""

import errno
import ipaddress
import logging
import signal
import socket
import sys
import threading
from types import FrameType

import uvicorn

from pipelines.errors import PipelinesError
from pipelines.serve.app import create_app
from pipelines.serve.service import Service
from pipelines.serve.settings import API_KEY_VARIABLE

_LAST_WORDS = 3
"""Seconds in which requests that were cut off can still be told so."""
_log = logging.getLogger("pipelines")


def bind(host: str, port: int, *, has_key: bool) -> socket.socket:
    """Takes the port before the model loads, but accepts nothing yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        remedy = "--port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--host"
        raise PipelinesError(f"cannot listen on {host}:{port} ({error.strerror}); choose another {remedy}") from error
    warn_if_exposed(str(address[0]), has_key=has_key)
    return bound


def warn_if_exposed(address: str, *, has_key: bool) -> None:
    if not has_key and not ipaddress.ip_address(address).is_loopback:
        _log.warning("Anyone who can reach %s can use this server; set --api-key or %s.", address, API_KEY_VARIABLE)


def announce(name: str, host: str, port: int) -> None:
    _log.info("Serving %s at http://%s:%d", name, f"[{host}]" if ":" in host else host, port)


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        patience = service.settings.shutdown_timeout
        config = uvicorn.Config(
            create_app(service),
            interface="asgi3",
            lifespan="off",
            log_level="warning",
            access_log=False,
            timeout_keep_alive=75,  # Longer than clients keep an idle connection, so that none is closed under them.
            timeout_graceful_shutdown=int(patience) + _LAST_WORDS,
        )
        super().__init__(config)
        self._deadline = threading.Timer(patience, service.stop)
        self._deadline.daemon = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self.should_exit:
            self._deadline.start()
        super().handle_exit(sig, frame)


def run(service: Service, bound: socket.socket) -> None:
    server = _Server(service)
    service.on_crash = lambda: setattr(server, "should_exit", True)
    # uvicorn raises a signal again once it has shut down; the caller still has a snapshot to write.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    sys.setswitchinterval(0.001)  # The worker needs the interpreter back after each kernel run.
    bound.listen(2048)
    announce(service.name, *bound.getsockname()[:2])
    server.run([bound])
    service.stop()
    if service.crashed:
        raise PipelinesError("the worker died, so the server has stopped")

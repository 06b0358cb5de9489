"""Runs one service on a socket, until a signal or its worker's death."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from pipelines.errors import PipelinesError
from pipelines.serve import protocols
from pipelines.serve.app import create_app
from pipelines.serve.http.connections import Backlog
from pipelines.serve.http.errors import ApiError
from pipelines.serve.http.guard import guarded
from pipelines.serve.http.request_log import logged
from pipelines.serve.service import Service
from pipelines.serve.settings import API_KEY_VARIABLE, ServerSettings

_BACKLOG = 2048
_LAST_WORDS = 3
"""Seconds in which requests that were cut off can still be told so."""
_log = logging.getLogger("pipelines")


def bind(host: str, port: int, *, only_loopback: bool) -> socket.socket:
    """Takes the port before the models load."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if only_loopback and not ipaddress.ip_address(address[0]).is_loopback:
            raise PipelinesError(
                f"anyone who can reach {address[0]} could use this server; "
                f"set --api-key or {API_KEY_VARIABLE}, or allow that with --no-api-key"
            )
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
        bound.listen(_BACKLOG)
    except OSError as error:
        remedy = "--port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--host"
        raise PipelinesError(f"cannot listen on {host}:{port} ({error.strerror}); choose another {remedy}") from error
    return bound


def announce(name: str, host: str, port: int) -> None:
    _log.info("Serving %s at http://%s:%d", name, f"[{host}]" if ":" in host else host, port)


def _config(app: ASGIApp, patience: float, **settings: Any) -> uvicorn.Config:
    quiet: dict[str, Any] = {"lifespan": "off", "log_level": "warning", "access_log": False}
    return uvicorn.Config(app, interface="asgi3", timeout_graceful_shutdown=int(patience), **quiet, **settings)


@contextlib.contextmanager
def loading(bound: socket.socket, settings: ServerSettings) -> Iterator[None]:
    """Meanwhile a thread answers every request with 503. The socket stays open, so none is lost in the handover."""

    protocols.routers()  # Each module says how its errors look.

    async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
        await ApiError(503, "the server is loading its models; try again shortly")(scope, receive, send)

    server = uvicorn.Server(_config(logged(guarded(refuse, settings)), 1, headers=[("connection", "close")]))
    thread = threading.Thread(target=server.run, args=[[bound.dup()]], name="pipelines-loading", daemon=True)
    thread.start()
    try:
        yield
    finally:
        while thread.is_alive() and not server.started:  # Told to exit before that, it would leave its socket open.
            thread.join(0.01)
        server.should_exit = True
        thread.join()


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        patience = service.settings.shutdown_timeout
        self._backlog = Backlog()
        # Connections are kept for longer than clients keep an idle one, so that none is closed under them.
        connections = {"timeout_keep_alive": 75, "http": self._backlog.protocol()}
        super().__init__(_config(create_app(service), patience + _LAST_WORDS, **connections))
        self._deadline = threading.Timer(patience, service.stop)
        self._deadline.daemon = True

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        watcher = asyncio.create_task(self._watch_readers())
        await super().serve(sockets)
        watcher.cancel()

    async def _watch_readers(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            if self.should_exit:
                self._backlog.patience = min(self._backlog.patience, _LAST_WORDS - 1)
            self._backlog.drop_stalled()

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
    service.start()
    announce(", ".join(service.served), *bound.getsockname()[:2])
    server.run([bound])
    service.stop()
    if service.crashed:
        raise PipelinesError("the worker died, so the server has stopped")

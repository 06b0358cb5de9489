"""Bounds what clients that do not read their replies can cost.

A reply never waits for its reader: its events would pile up as objects, at several times their size. It is written to
its connection's buffer, and a connection whose buffer stands still, or does not fit the budget, is cut.
"""

import asyncio
import logging
import time
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

from pipelines.serve import settings as limits

_log = logging.getLogger("pipelines")


class _MeteredTransport:
    """Knows when its client last took something."""

    def __init__(self, transport: asyncio.Transport, backlog: "Backlog") -> None:
        self._transport, self._backlog = transport, backlog
        self.unsent = 0
        self.last_read = time.monotonic()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        self.measure()
        self._transport.write(data)
        self.unsent = self._transport.get_write_buffer_size()
        if self.unsent:
            self._backlog.add(self)

    def measure(self) -> None:
        unsent = self._transport.get_write_buffer_size()
        if unsent < self.unsent or not unsent:
            self.last_read = time.monotonic()
        self.unsent = unsent


class Backlog:
    """The connections with output that their clients have not taken. For one event loop."""

    def __init__(self) -> None:
        self._behind: set[_MeteredTransport] = set()
        self.patience: float = limits.READER_PATIENCE

    def protocol(self) -> type[asyncio.Protocol]:
        backlog = self

        class Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
            def connection_made(self, transport: asyncio.Transport) -> None:
                super().connection_made(_MeteredTransport(transport, backlog))

            def pause_writing(self) -> None:
                pass

        return Protocol

    def add(self, connection: _MeteredTransport) -> None:
        self._behind.add(connection)
        if sum(each.unsent for each in self._behind) > limits.MAX_UNSENT_BYTES:
            self.drop_stalled()

    def drop_stalled(self) -> None:
        """Those that have stood still for longest go first."""
        for connection in self._behind:
            connection.measure()
        self._behind = {connection for connection in self._behind if connection.unsent}
        total = sum(connection.unsent for connection in self._behind)
        for connection in sorted(self._behind, key=lambda each: each.last_read):
            is_crowded = total > limits.MAX_UNSENT_BYTES and len(self._behind) > 1
            if is_crowded or time.monotonic() - connection.last_read > self.patience:
                _log.warning("A client was dropped with %d bytes of its reply unread.", connection.unsent)
                total -= connection.unsent
                self._behind.remove(connection)
                connection.abort()

"""Bounding how many connections a server holds, and how long it waits for each client."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from onward.inference.batcher import Limits

GRACE_SECONDS = 1  # so that a late body is answered with 408 before its connection is cut


class Connections:
    """uvicorn's `http=`. By itself, uvicorn waits for a request's headers for ever."""

    def __init__(self, http: Callable[..., asyncio.Protocol], limits: Limits) -> None:
        self.http, self.limits = http, limits
        self.open: dict[Connection, None] = {}  # the one that has been silent longest is first

    def __call__(self, **arguments: Any) -> "Connection":
        return Connection(self, **arguments)


class Connection(asyncio.Protocol):
    """Wraps uvicorn's protocol. A request finds it as `request.state.connection`."""

    def __init__(self, pool: Connections, app_state: dict[str, Any], **arguments: Any) -> None:
        self.pool = pool
        self.deadline: asyncio.TimerHandle | None = None
        self.http = pool.http(app_state=app_state | {"connection": self}, **arguments)

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.http.connection_made(transport)
        self.pool.open[self] = None
        self.restart_clock()
        if len(self.pool.open) > self.pool.limits.connections:
            next(other for other in self.pool.open if other.deadline).cut()

    def data_received(self, data: bytes) -> None:
        self.pool.open[self] = self.pool.open.pop(self)
        self.http.data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.pool.open.pop(self, None)
        self._stop_clock()
        self.http.connection_lost(error)

    def pause_writing(self) -> None:
        self.http.pause_writing()

    def resume_writing(self) -> None:
        self.http.resume_writing()

    def restart_clock(self) -> None:
        """The client has `upload_seconds` for what it must do next."""
        self._stop_clock()
        if self in self.pool.open:
            seconds = self.pool.limits.upload_seconds + GRACE_SECONDS
            self.deadline = asyncio.get_running_loop().call_later(seconds, self.cut)

    @contextmanager
    def waiting_for_server(self) -> Iterator[None]:
        """Meanwhile the client's silence is no reason to cut it off."""
        self._stop_clock()
        try:
            yield
        finally:
            self.restart_clock()

    def cut(self) -> None:
        self.pool.open.pop(self, None)
        self.transport.abort()  # `close` would wait for a client that does not read

    def _stop_clock(self) -> None:
        if self.deadline:
            self.deadline.cancel()
        self.deadline = None

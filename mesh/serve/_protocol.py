"""uvicorn's HTTP protocol, with the limits that it lacks, and news of a client that has left."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from mesh.serve._limits import HEAD_BYTES, STALLED_CLIENT_S

_TOO_LARGE = f"The request's line and headers exceed {HEAD_BYTES} bytes.".encode()


class Cork:
    """Stands in for a response's transport, so that head and body leave in one system call."""

    __slots__ = ("_cycle", "_pieces", "_transport", "write")

    def __init__(self, send: Any) -> None:
        self._cycle = send.__self__
        self._transport, self._cycle.transport = self._cycle.transport, self
        self._pieces: list[bytes] = []
        self.write = self._pieces.append

    def pull(self) -> None:
        self._cycle.transport = self._transport
        if self._pieces and not self._transport.is_closing():
            self._transport.write(b"".join(self._pieces))
        self._pieces.clear()

    def close(self) -> None:
        self.pull()
        self._transport.close()


class Connection(HttpToolsProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.app_state = {"connection": self}  # Each request's scope gets a copy.
        self.handler: asyncio.Task[Any] | None = None  # Cancelled if the client leaves.
        self._unparsed_bytes = 0  # Received since the last whole head or piece of body.
        self._stalled: tuple[Any, float] = (None, 0.0)

    def data_received(self, data: bytes) -> None:
        self._unparsed_bytes += len(data)
        super().data_received(data)
        if self._unparsed_bytes > HEAD_BYTES and not self.transport.is_closing():
            self._refuse_head()

    def on_headers_complete(self) -> None:
        if self._unparsed_bytes > HEAD_BYTES:
            size = len(self.url) + sum(len(name) + len(text) + 4 for name, text in self.headers)
            if size > HEAD_BYTES:
                self._refuse_head()
                raise ValueError("the head is too large")  # Stops the parser.
        self._unparsed_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        if not self.transport.is_closing():
            super().send_400_response(msg)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.handler is not None:
            self.handler.cancel()

    def close_if_stalled(self, now: float) -> None:
        """Called now and then. Between requests, uvicorn's own keep-alive timer applies."""
        unsent = self.transport.get_write_buffer_size()
        between = self.cycle is None or self.cycle.response_complete
        waits = unsent or (between and self.timeout_keep_alive_task is None)
        state = (self.cycle, unsent) if waits else None
        if state is None or state != self._stalled[0]:
            self._stalled = state, now
        elif now - self._stalled[1] > STALLED_CLIENT_S:
            self.transport.abort()

    def _refuse_head(self) -> None:
        self.transport.write(
            b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: text/plain\r\n"
            b"content-length: %d\r\nconnection: close\r\n\r\n%s" % (len(_TOO_LARGE), _TOO_LARGE)
        )
        self.transport.close()

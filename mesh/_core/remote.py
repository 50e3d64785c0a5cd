"""A driver on another machine: one link to one node manager's port, which carries everything.

A thread moves messages between that link and two socket pairs, so the rest of the session is the
same as for a local driver. Large values go through the node to its store, in chunks.
"""

import contextlib
import mmap
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import zmq

from mesh._core.connection import Connection
from mesh._core.session import Attachment
from mesh._wire.channel import READ_BYTES, Reassembler, framed
from mesh._wire.client import Client
from mesh._wire.codec import Encoder
from mesh._wire.events import Lost
from mesh._wire.limits import CHUNK_BYTES, LINK_CREDIT_BYTES
from mesh._wire.peers import Ping
from mesh._wire.session import ASIDE, Refused
from mesh._wire.store import Chunk, ReadChunk, WriteChunk

SILENT_S = 60.0  # A disconnect that is shorter is ridden out. The node waits as long.
CHUNKS_IN_FLIGHT = 8


class _Pipe:
    """The bridge's end of a socket pair. It never blocks: the session may not be reading."""

    def __init__(self) -> None:
        self.theirs, self.ours = socket.socketpair()
        self.theirs.setblocking(True)
        self.ours.setblocking(False)
        self.unsent = bytearray()

    def write(self, data: bytes = b"") -> None:
        self.unsent += data
        with contextlib.suppress(BlockingIOError):
            if self.unsent:
                del self.unsent[: self.ours.send(self.unsent)]


class Bridge:
    def __init__(self, client: Client) -> None:
        self._client, self._encoder = client, Encoder()
        self._main, self._side = _Pipe(), _Pipe()
        self.attachment = Attachment(self._main.theirs, self._side.theirs, "")
        self._thread = threading.Thread(target=self._run, name="mesh-link", daemon=True)
        self._thread.start()

    def join(self) -> None:
        self._thread.join(5)

    def _run(self) -> None:
        try:
            self._pump()
        except ConnectionError as error:
            with contextlib.suppress(OSError):
                self._main.write(framed(self._encoder.encode([Refused(str(error))])))
        finally:
            self._client.close()
            self._main.ours.close()
            self._side.ours.close()

    def _pump(self) -> None:
        client, reassembler, pinged_at = self._client, Reassembler(), 0.0
        while True:
            has_credit = client.backlog_bytes() < LINK_CREDIT_BYTES
            poller = zmq.Poller()
            poller.register(client.socket, zmq.POLLIN)
            for pipe, reading in ((self._main, has_credit), (self._side, False)):
                poller.register(pipe.ours, zmq.POLLIN * reading | zmq.POLLOUT * bool(pipe.unsent))
            poller.poll(100)
            with contextlib.suppress(BlockingIOError):
                if has_credit and not (data := self._main.ours.recv(8 * READ_BYTES)):
                    return
                if has_credit and (messages := reassembler.feed(data)):
                    client.send(messages)
            self._pass_on(client.receive(0))
            if client.silent_s() > SILENT_S:
                raise ConnectionError(f"{client.address} has been silent for {SILENT_S:g} s")
            if time.monotonic() - pinged_at > 1 and not client.backlog_bytes():
                pinged_at = time.monotonic()
                client.send([Ping()])

    def _pass_on(self, messages: list[Any]) -> None:
        for pipe, aside in ((self._main, False), (self._side, True)):
            chosen = [
                m for m in messages if (type(m) in ASIDE) == aside and type(m) not in (Ping, Lost)
            ]
            pipe.write(b"".join(map(framed, self._encoder.split(chosen))))
        for message in messages:
            if type(message) is Lost:
                raise ConnectionError(message.reason)


class RemoteStore:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        connection.handlers[Chunk] = connection.on_reply

    def write(
        self, copy: bytes, size: int, parts: Sequence[tuple[int, memoryview | bytes]]
    ) -> None:
        def requests() -> Iterator[WriteChunk]:
            for offset in range(0, size, CHUNK_BYTES):
                chunk = bytearray(min(CHUNK_BYTES, size - offset))
                for start, part in parts:
                    low, high = max(start, offset), min(start + len(part), offset + len(chunk))
                    if low < high:
                        chunk[low - offset : high - offset] = part[low - start : high - start]
                yield WriteChunk(b"", 0, copy, size, offset, bytes(chunk))

        chunks = requests()
        for batch in ([next(chunks)], chunks):  # The first allocates, which may take a while.
            deque(self._exchange(iter(batch)), maxlen=0)

    def read(self, copies: Mapping[bytes, int]) -> list[tuple[memoryview, None]]:
        views = []
        for copy, size in copies.items():
            pages, starts = mmap.mmap(-1, size), range(0, size, CHUNK_BYTES)
            requests = (ReadChunk(b"", 0, copy, at, min(CHUNK_BYTES, size - at)) for at in starts)
            for chunk in self._exchange(requests):
                pages.write(chunk.data)
            views.append((memoryview(pages).toreadonly(), None))
        return views

    def _exchange(self, requests: Iterator[WriteChunk | ReadChunk]) -> Iterator[Chunk]:
        connection, numbers = self._connection, deque[int]()
        try:
            for request in requests:
                numbers.append(connection.expect())
                connection.send(request._replace(request=numbers[-1]))
                if len(numbers) == CHUNKS_IN_FLIGHT:
                    yield connection.collect(numbers.popleft())
            while numbers:
                yield connection.collect(numbers.popleft())
        finally:
            connection.give_up(numbers)

    def abandon(self, copy: bytes) -> None:
        """An unsealed copy goes with the session."""

    def flush(self) -> bool:
        return False

    def close(self) -> None:
        """It has nothing but the connection."""

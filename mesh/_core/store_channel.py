"""A session's socket to its store, shared by its threads.

An exception can arrive between any two bytecodes. So each system call's result is recorded by the
same C call that makes it (`list.extend` over a `map`), and the work on that record can be repeated:
the stream stays whole, whoever is interrupted. Of the threads that wait, one reads for all.
"""

import contextlib
import socket
import struct
import threading
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from typing import Any

from mesh._wire import channel
from mesh._wire.arena import Granted
from mesh._wire.codec import Encoder, decode

_LOOK_UP_S = 0.1  # A waiting thread runs this often, so that an async exception can reach it.
_RECEIVE_TIMEOUT = struct.pack("ll", 0, int(_LOOK_UP_S * 1e6))


class _Call:
    __slots__ = ("answer", "bell")

    def __init__(self) -> None:
        self.answer: Granted | None = None
        self.bell: SimpleQueue[None] = SimpleQueue()


class StoreChannel:
    """Raises OSError if the store has gone."""

    def __init__(self, path: str) -> None:
        self._socket = channel.connect(path)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _RECEIVE_TIMEOUT)
        self._encoder = Encoder()
        self.sending = threading.Lock()
        self._outgoing: tuple[bytes, list[int]] = (b"", [])  # And how much each send took.
        self._received: list[bytes] = []
        self._calls: dict[int, _Call] = {}
        self._reader: dict[None, int] = {}  # The thread that reads, if one does.

    def receive_arena(self) -> int:
        """The descriptor with which the store answers a greeting."""
        while True:
            with contextlib.suppress(BlockingIOError):
                data, descriptors, _, _ = socket.recv_fds(self._socket, 1 << 12, 1)
                break
        if descriptors:
            return descriptors[0]
        if data == b"\0":
            raise ConnectionError("this process is out of file descriptors: raise `ulimit -n`")
        refusals = channel.Reassembler().feed(data)
        if refusals:
            raise ConnectionError(refusals[0].reason)
        raise ConnectionResetError("it hung up")

    def send(self, messages: Sequence[Any]) -> None:
        with self.sending:
            self._finish_sending()
            self._outgoing = channel.framed(self._encoder.encode(messages)), []
            self._finish_sending()

    def call(self, number: int, messages: Sequence[Any]) -> Granted:
        call, thread = _Call(), threading.get_ident()
        try:
            self._calls[number] = call
            self.send(messages)
            while call.answer is None:
                if self._reader.setdefault(None, thread) == thread:
                    self._read(call)
                else:
                    with contextlib.suppress(Empty):
                        call.bell.get(timeout=_LOOK_UP_S)
            return call.answer
        finally:
            if self._reader.get(None) == thread:
                del self._reader[None]
            self._calls.pop(number, None)
            for other in list(self._calls.values()):
                other.bell.put(None)

    def close(self) -> None:
        self._socket.close()

    def __del__(self) -> None:
        if hasattr(self, "_socket"):
            self._socket.close()

    def _finish_sending(self) -> None:
        data, counts = self._outgoing
        while (done := sum(counts)) < len(data):
            counts.extend(map(self._socket.send, (data[done:],), (socket.MSG_NOSIGNAL,)))

    def _read(self, call: _Call) -> None:
        if self._received:
            self._hand_out()
        if call.answer is None:
            try:
                self._received.extend(map(self._socket.recv, (channel.READ_BYTES,)))
            except BlockingIOError:
                return
            if not self._received[-1]:
                raise ConnectionResetError("it hung up")
            self._hand_out()

    def _hand_out(self) -> None:
        data, at = b"".join(self._received), 0
        while len(data) >= (start := at + channel.LENGTH.size):
            end = start + channel.LENGTH.unpack_from(data, at)[0]
            if end > len(data):
                break
            for message in decode(data[start:end]):
                if type(message) is not Granted:
                    raise ConnectionError(message.reason)
                if (call := self._calls.get(message.pin)) is not None:
                    call.answer = message
                    call.bell.put(None)
            at = end
        self._received = [data[at:]] if at < len(data) else []

"""The descriptors at the two ends of a shortcut. Linux only. They close with their last user."""

import contextlib
import os
import select
import socket
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from mesh._wire.channel import READ_BYTES

_LARGEST_PIPE_BYTES = 1 << 20  # About 8,000 small calls. A longer backlog is handed over.


class _End:
    def __init__(self, descriptors: Sequence[int]) -> None:
        self._reader, *_, answers = self._descriptors = list(descriptors)
        self._answers = socket.socket(fileno=answers)
        self._answers.setblocking(False)

    def close(self) -> None:
        self._answers.detach()
        while self._descriptors:
            os.close(self._descriptors.pop())

    __del__ = close


class CallerEnd(_End):
    def __init__(self, descriptors: Sequence[int]) -> None:
        super().__init__(descriptors)
        self.descriptor = self._answers.fileno()
        self.write = partial(os.write, descriptors[1])
        self.receive = self._answers.recv

    def grow(self) -> bool:
        import fcntl

        with contextlib.suppress(OSError):  # The user's pipes have reached their quota.
            if fcntl.fcntl(self._reader, fcntl.F_GETPIPE_SZ) < _LARGEST_PIPE_BYTES:
                return bool(fcntl.fcntl(self._reader, fcntl.F_SETPIPE_SZ, _LARGEST_PIPE_BYTES))
        return False

    def cut(self) -> tuple[int, bytes]:
        """Gives the number of bytes that the actor had not read, and its last answers."""
        unread, answers = 0, []
        with contextlib.suppress(BlockingIOError):
            unread = len(os.read(self._reader, _LARGEST_PIPE_BYTES))
        with contextlib.suppress(OSError):
            self._answers.shutdown(socket.SHUT_RD)  # From now on the actor's writes fail.
            while data := self.receive(READ_BYTES):
                answers.append(data)
        return unread, b"".join(answers)


class ActorEnd(_End):
    def __init__(self, descriptors: Sequence[int]) -> None:
        import fcntl
        import termios

        super().__init__(descriptors)
        self.descriptor = self._reader
        self.read = partial(os.read, self._reader)
        self._count: Any = partial(fcntl.ioctl, self._reader, termios.FIONREAD, bytes(4))

    def answer(self, frame: bytes) -> None:
        self._answers.send(frame, socket.MSG_NOSIGNAL)

    def unread(self) -> int:
        return int.from_bytes(self._count(), sys.byteorder)

    def has_run_dry(self) -> bool:
        poll = select.poll()
        poll.register(self._reader, select.POLLIN)
        return poll.poll(0) == [(self._reader, select.POLLHUP)]

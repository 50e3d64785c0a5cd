"""The pipes that hold workers' tickets. `workers` says what they are for."""

import contextlib
import fcntl
import os
import termios
from array import array

from mesh_daemons.shell.local import LocalServer

_TICKET_BYTES = 8
_LARGEST_PIPE_BYTES = 1 << 20


class TicketPipes:
    def __init__(self) -> None:
        self.server: LocalServer
        self._pipes: dict[bytes, int] = {}

    def open(self, session: bytes) -> None:
        self._pipes[session] = self.server.channels[session].descriptors.pop()

    def issue(self, session: bytes, first: int, count: int) -> None:
        pipe = self._pipes[session]
        tickets = array("Q", range(first, first + count)).tobytes()
        try:
            written = os.write(pipe, tickets)
        except BlockingIOError:
            written = 0
        if written < len(tickets):  # Thousands of calls at once, to an actor that allows them.
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _LARGEST_PIPE_BYTES)
            os.write(pipe, tickets[written:])

    def recall(self, session: bytes) -> int:
        with contextlib.suppress(BlockingIOError):
            return len(os.read(self._pipes[session], _LARGEST_PIPE_BYTES)) // _TICKET_BYTES
        return 0

    def unread(self, session: bytes) -> int:
        count = array("i", [0])
        fcntl.ioctl(self._pipes[session], termios.FIONREAD, count)
        return count[0] // _TICKET_BYTES

    def close(self, session: bytes) -> None:
        os.close(self._pipes.pop(session))

    def close_all(self) -> None:
        for session in list(self._pipes):
            self.close(session)

"""Sleeping until one of some sockets can be read: with epoll, or where there is none, its like."""

import os
import select
import socket
from typing import Any


class Fixed:
    """For sockets that never change, on any system. It needs no descriptor of its own."""

    def __init__(self, *streams: socket.socket) -> None:
        self._streams = streams

    def poll(self, timeout_s: float | None, _: int = 0) -> list[tuple[int, int]]:
        if not hasattr(select, "poll"):  # Windows, where `select` has no limit on descriptors.
            return [(s.fileno(), 0) for s in select.select(self._streams, [], [], timeout_s)[0]]
        poll = select.poll()
        for stream in self._streams:
            poll.register(stream, select.POLLIN)
        return poll.poll(timeout_s and timeout_s * 1000)

    def fileno(self) -> int:
        return self._streams[0].fileno()

    def close(self) -> None:
        pass


def listen_to(stream: socket.socket) -> Any:
    if not hasattr(select, "epoll"):
        return Fixed(stream)
    epoll = select.epoll()
    epoll.register(stream, select.EPOLLIN)
    return epoll


def twin_of(ears: Any) -> Any:
    """Something with a descriptor of its own, which can be read whenever `ears` would wake."""
    if type(ears) is Fixed:
        return socket.socket(fileno=socket.dup(ears.fileno()))
    return select.epoll.fromfd(os.dup(ears.fileno()))

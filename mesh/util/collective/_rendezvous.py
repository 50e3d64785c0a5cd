"""How the members of a group find each other, and end with one socket for each pair.

1. Rank 0 listens, and publishes its address and a fresh secret in the key-value store.
2. The others poll that key and connect. What an earlier group of the same name left there leads to
   no listener that knows its secret, so they poll on.
3. Once all have come, rank 0 sends everyone's address. If time runs out, it says who is missing.
4. Each member connects to the lower ranks, and accepts the higher ones.
"""

import contextlib
import hmac
import secrets
import select
import socket
import struct
import time
from typing import Any

import msgpack

from mesh import _lowlevel
from mesh.util.collective.types import CollectiveError, CollectiveTimeoutError

KV_NAMESPACE = "collective"
VERSION = 1  # Of the published records, and of all that members send each other.
GREETING_TIMEOUT_S = 10.0  # A connection that has not shown the secret by then is dropped.
LONGEST_POLL_S = 0.2  # Between looks for rank 0. The first looks are quicker.

_SECRET_BYTES = 32
_LENGTH = struct.Struct("!I")


class Rendezvous:
    def __init__(self, key: str, name: str, size: int, rank: int, timeout_s: float) -> None:
        self._key = f"leader/{key}".encode()
        self._name, self._size, self._rank, self._timeout_s = name, size, rank, timeout_s
        self._deadline = time.monotonic() + timeout_s
        self._secret = secrets.token_bytes(_SECRET_BYTES)
        self._sockets: dict[int, socket.socket] = {}

    def connect(self) -> dict[int, socket.socket]:
        """Return a connected socket for each other rank."""
        if self._size == 1:
            return {}
        host = _lowlevel.node_ip()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            with socket.create_server((host, 0), family=family, backlog=self._size) as listener:
                (self._follow if self._rank else self._lead)(listener)
        except BaseException as error:
            for link in self._sockets.values():
                link.close()
            if isinstance(error, OSError) and not isinstance(error, CollectiveError):
                message = f"Rank {self._rank} lost a member while group {self._name!r} formed"
                raise CollectiveError(f"{message}: {error}") from error
            raise
        return self._sockets

    def _lead(self, listener: socket.socket) -> None:
        record = {"version": VERSION, "address": listener.getsockname()[:2], "secret": self._secret}
        _lowlevel.kv_put(self._key, msgpack.packb(record), namespace=KV_NAMESPACE)
        try:
            addresses = self._admit(listener)
        except CollectiveError as error:
            self._tell_all({"error": str(error), "late": isinstance(error, TimeoutError)})
            raise
        finally:
            _lowlevel.kv_delete(self._key, namespace=KV_NAMESPACE)
        self._tell_all({"addresses": [addresses.get(rank) for rank in range(self._size)]})

    def _tell_all(self, verdict: dict[str, Any]) -> None:
        for link in self._sockets.values():
            with contextlib.suppress(OSError):  # The first operation that needs it will say so.
                _send(link, verdict)

    def _follow(self, listener: socket.socket) -> None:
        greeting = {"rank": self._rank, "size": self._size, "address": listener.getsockname()[:2]}
        leader = self._sockets[0] = self._find_leader(greeting)
        leader.settimeout(self._timeout_s + GREETING_TIMEOUT_S)  # Rank 0's own time ends sooner.
        verdict = _receive(leader)
        if "error" in verdict:
            raise (CollectiveTimeoutError if verdict["late"] else CollectiveError)(verdict["error"])
        self._deadline = time.monotonic() + self._timeout_s
        for rank in range(1, self._rank):
            self._sockets[rank] = self._greet(verdict["addresses"][rank], greeting)
        self._admit(listener)

    def _find_leader(self, greeting: dict[str, Any]) -> socket.socket:
        pause_s = 0.002
        while time.monotonic() < self._deadline:
            if (published := _lowlevel.kv_get(self._key, namespace=KV_NAMESPACE)) is not None:
                record = unpack_record(published)
                self._secret = record["secret"]
                with contextlib.suppress(OSError):
                    link = self._greet(record["address"], greeting)
                    with contextlib.ExitStack() as closing:
                        closing.enter_context(link)
                        if hmac.compare_digest(_read(link, _SECRET_BYTES), self._secret[::-1]):
                            closing.pop_all()
                            return link
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, LONGEST_POLL_S)
        raise self._missing([0])

    def _greet(self, address: list[Any], greeting: dict[str, Any]) -> socket.socket:
        link = socket.create_connection((address[0], address[1]), GREETING_TIMEOUT_S)
        link.sendall(self._secret)
        _send(link, greeting)
        return link

    def _admit(self, listener: socket.socket) -> dict[int, Any]:
        """Accept every higher rank, and return their addresses."""
        addresses: dict[int, Any] = {}
        expected = range(self._rank + 1, self._size)
        while len(addresses) < len(expected):
            listener.settimeout(max(self._deadline - time.monotonic(), 1e-3))
            try:
                link, _ = listener.accept()
            except TimeoutError:
                raise self._missing([r for r in expected if r not in addresses]) from None
            if (greeting := self._hear(link)) is None:
                link.close()
                continue
            rank = greeting["rank"]
            earlier = self._sockets.get(rank)
            if greeting["size"] != self._size:
                self._refuse(link, f"rank {rank} gave the size {greeting['size']}, and rank 0 gave "
                             f"{self._size}")  # fmt: skip
            if earlier is not None and not _has_closed(earlier):
                self._refuse(link, f"two processes both gave the rank {rank}")
            if earlier is not None:
                earlier.close()
            self._sockets[rank], addresses[rank] = link, greeting["address"]
        return addresses

    def _hear(self, link: socket.socket) -> Any:
        """Return a member's greeting, or None for a stranger."""
        link.settimeout(GREETING_TIMEOUT_S)
        with contextlib.suppress(OSError):
            if hmac.compare_digest(_read(link, _SECRET_BYTES), self._secret):
                greeting = _receive(link)
                if self._rank == 0:
                    link.sendall(self._secret[::-1])
                return greeting
        return None

    def _refuse(self, link: socket.socket, reason: str) -> None:
        self._sockets[-1] = link  # So that it hears the reason too, and is closed.
        raise CollectiveError(f"Group {self._name!r} cannot form: {reason}.")

    def _missing(self, ranks: list[int]) -> CollectiveTimeoutError:
        return CollectiveTimeoutError(
            f"Group {self._name!r} did not form in {self._timeout_s:g} s: of its {self._size} "
            f"members, rank {', '.join(map(str, ranks))} did not join. All members must join at "
            "the same time, and in the same namespace. `gloo_timeout` gives them longer."
        )


def unpack_record(published: bytes) -> Any:
    record = msgpack.unpackb(published)
    if record["version"] != VERSION:
        raise CollectiveError(
            f"The group was made by a mesh whose groups have version {record['version']}, and "
            f"this one has {VERSION}. Install the same mesh for every member."
        )
    return record


def _has_closed(link: socket.socket) -> bool:
    """Whether a member that waits for the verdict, and so sends nothing, has gone."""
    poller = select.poll()
    poller.register(link, select.POLLIN)
    return bool(poller.poll(0))


def _send(link: socket.socket, value: object) -> None:
    body = msgpack.packb(value)
    link.sendall(_LENGTH.pack(len(body)) + body)


def _receive(link: socket.socket) -> Any:
    return msgpack.unpackb(_read(link, *_LENGTH.unpack(_read(link, _LENGTH.size))))


def _read(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := link.recv(size - len(data))):
            raise ConnectionResetError("its connection closed")
        data += more
    return data

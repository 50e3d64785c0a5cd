"""Ordered, exactly-once delivery between two live incarnations, over sockets that may lose frames.

`Links` is one endpoint's side of all its links. It has no socket and no clock: frames and ticks go
in, frames and messages come out.

Each frame with a body is numbered, and kept until it is acknowledged. The receiver takes only the
next number. A sender that hears no acknowledgement does not resend blindly, which would flood a
slow link: it sends a PROBE with its last number. The probe travels behind the frames, so a receiver
that lacks any knows them to be lost, and answers GAP. Only then does the sender go back.
"""

import struct
from collections import deque
from collections.abc import Sequence
from typing import Any

from mesh._wire.codec import Encoder, MalformedError, decode
from mesh._wire.events import Congested, Lost, Reachable, Restarted
from mesh._wire.limits import CONGESTED_BYTES, LINK_CREDIT_BYTES, LINK_GRACE_S, PROTOCOL_VERSION

# Version, kind, the sender's name and incarnation, the receiver's (empty and 0 if unknown), number,
# last received. Its size, the first three, and a REFUSED frame's text must stay in every version.
_HEADER = struct.Struct("<HB17pQ17pQQQ")
_DATA, _ACK, _PROBE, _GAP, _REFUSED = range(5)

_PROBE_AFTER_S = 0.5  # Without an acknowledgement; and then again at this interval.
_ACK_AFTER_BYTES = 256 << 10  # Less is acknowledged with the next frame or tick.
_REFUSALS_KEPT = 100_000  # Names of forgotten peers. The oldest are forgotten in turn.


class _Link:
    __slots__ = (
        "acked", "congested", "flight_bytes", "gap_at", "heard_at", "in_flight", "incarnation",
        "owed_bytes", "probed_at", "reachable", "received", "waiting", "waiting_bytes",
    )  # fmt: skip

    def __init__(self) -> None:
        self.incarnation = self.acked = self.received = self.owed_bytes = 0
        self.in_flight: deque[bytes] = deque()  # Numbered from `acked + 1`.
        self.waiting: deque[bytes] = deque()  # For credit.
        self.flight_bytes = self.waiting_bytes = 0
        self.heard_at = self.probed_at = 0.0
        self.gap_at = -1
        self.reachable, self.congested = True, False


class Links:
    """After each call, send `frames` to the peers named and give `events` to the state machine."""

    def __init__(self, name: bytes, incarnation: int, grace_s: float = LINK_GRACE_S) -> None:
        self.name, self._incarnation, self._grace_s = name, incarnation, grace_s
        self.frames: list[tuple[bytes, bytes]] = []
        self.events: list[tuple[bytes, Any]] = []
        self._links: dict[bytes, _Link] = {}
        self._active: dict[bytes, _Link] = {}  # Those that a tick has to look at.
        self._refused: dict[bytes, str] = {}
        self._encoder = Encoder()
        self._ticked_at: float | None = None

    def send(self, peer: bytes, messages: Sequence[Any], now: float) -> None:
        link = self._link(peer)
        if link is None:
            return
        if not link.in_flight:
            link.heard_at = link.probed_at = now
        for body in self._encoder.split(messages):
            link.waiting.append(body)
            link.waiting_bytes += len(body)
        self._active[peer] = link
        self._transmit(peer, link)

    def receive(self, frame: bytes, now: float) -> tuple[bytes, list[Any]]:
        """The sender and its messages. Raises MalformedError if it does not even name one."""
        if len(frame) < _HEADER.size:
            raise MalformedError("a frame without a header")
        version, kind, peer, incarnation, to, mine, number, acked = _HEADER.unpack_from(frame)
        if kind == _REFUSED:
            if peer in self._links and (to == self.name or version != PROTOCOL_VERSION):
                self.fail(peer, frame[_HEADER.size :].decode(errors="replace"))
            return peer, []
        if version != PROTOCOL_VERSION:
            self._refuse(peer, f"it speaks protocol version {PROTOCOL_VERSION}, not {version}")
            return peer, []
        if to not in (self.name, b""):  # Meant for another that had this address.
            self.frames.append((peer, self.introduction()))
            return peer, []
        link = self._link(peer)
        if link is None:
            self._refuse(peer, self._refused[peer])
            return peer, []
        if incarnation < link.incarnation:
            return peer, []
        if incarnation > link.incarnation:
            self._meet(peer, link, incarnation)
        link.heard_at = now
        if not link.reachable:
            link.reachable = True
            self.events.append((peer, Reachable(True)))
        if mine not in (0, self._incarnation):  # Meant for a predecessor: say who is here now.
            self._signal(peer, link, _ACK)
            return peer, []
        try:
            self._acknowledge(peer, link, acked, now)
            return peer, self._take(peer, link, kind, number, frame)
        except MalformedError as error:
            self.fail(peer, str(error))
            return peer, []

    def tick(self, now: float) -> None:
        # Time in which this process did not run is nobody else's silence.
        paused = self._ticked_at is not None and now - self._ticked_at > self._grace_s / 4
        self._ticked_at = now
        for peer, link in list(self._active.items()):
            if paused:
                link.heard_at = now
            if link.in_flight and now - link.probed_at >= _PROBE_AFTER_S:
                link.probed_at = now
                self._signal(peer, link, _PROBE)
                if link.reachable and now - link.heard_at > self._grace_s:
                    link.reachable = False
                    self.events.append((peer, Reachable(False)))
            elif link.owed_bytes:
                self._signal(peer, link, _ACK)
            if not link.in_flight:
                del self._active[peer]

    def forget(self, peer: bytes, reason: str) -> None:
        if self._links.pop(peer, None) is not None:
            self._refuse(peer, reason)
        self._active.pop(peer, None)
        self._refused[peer] = reason
        if len(self._refused) > _REFUSALS_KEPT:
            del self._refused[next(iter(self._refused))]

    def fail(self, peer: bytes, reason: str) -> None:
        """Forgets the peer, and tells the state machine."""
        self.forget(peer, reason)
        self.events.append((peer, Lost(reason)))

    def introduction(self) -> bytes:
        """A frame that only names this endpoint: the answer to an empty one."""
        return _HEADER.pack(PROTOCOL_VERSION, _ACK, self.name, self._incarnation, b"", 0, 0, 0)

    def silent_s(self, peer: bytes, now: float) -> float:
        """How long the peer has left frames unacknowledged without a word."""
        link = self._links.get(peer)
        return now - link.heard_at if link and link.in_flight else 0.0

    def backlog_bytes(self, peer: bytes) -> int:
        link = self._links.get(peer)
        return link.flight_bytes + link.waiting_bytes if link else 0

    def _link(self, peer: bytes) -> _Link | None:
        link = self._links.get(peer)
        if link is None and peer not in self._refused:
            link = self._links[peer] = _Link()
        return link

    def _meet(self, peer: bytes, link: _Link, incarnation: int) -> None:
        restarted, link.incarnation = link.incarnation != 0, incarnation
        if restarted:
            link.acked = link.received = link.owed_bytes = 0
            link.gap_at = -1
            self.events.append((peer, Restarted()))
            self._resend(peer, link)

    def _acknowledge(self, peer: bytes, link: _Link, acked: int, now: float) -> None:
        if acked <= link.acked:
            return
        if acked - link.acked > len(link.in_flight):
            raise MalformedError("it acknowledged a frame that was never sent")
        for _ in range(acked - link.acked):
            link.flight_bytes -= len(link.in_flight.popleft())
        link.acked, link.probed_at = acked, now
        self._transmit(peer, link)

    def _take(self, peer: bytes, link: _Link, kind: int, number: int, frame: bytes) -> list[Any]:
        if kind == _DATA and number == link.received + 1:
            messages = decode(memoryview(frame)[_HEADER.size :])
            link.received = number
            link.owed_bytes += len(frame)
            self._active[peer] = link
            return messages
        if kind == _PROBE:
            self._signal(peer, link, _GAP if number > link.received else _ACK)
        elif kind == _DATA and number > link.received != link.gap_at:
            link.gap_at = link.received  # Once for all the frames behind one gap.
            self._signal(peer, link, _GAP)
        elif kind == _GAP:
            self._resend(peer, link)
        return []

    def return_credit(self, peer: bytes) -> None:
        """Acknowledges now if the peer may be short of credit. Call it once a step is persisted."""
        link = self._links.get(peer)
        if link is not None and link.owed_bytes >= _ACK_AFTER_BYTES:
            self._signal(peer, link, _ACK)

    def _transmit(self, peer: bytes, link: _Link) -> None:
        while link.waiting and link.flight_bytes < LINK_CREDIT_BYTES:
            body = link.waiting.popleft()
            link.waiting_bytes -= len(body)
            link.flight_bytes += len(body)
            link.in_flight.append(body)
            self._frame(peer, link, _DATA, link.acked + len(link.in_flight), body)
        if (link.flight_bytes + link.waiting_bytes > CONGESTED_BYTES) != link.congested:
            link.congested = not link.congested
            self.events.append((peer, Congested(link.congested)))

    def _resend(self, peer: bytes, link: _Link) -> None:
        for number, body in enumerate(link.in_flight, link.acked + 1):
            self._frame(peer, link, _DATA, number, body)

    def _signal(self, peer: bytes, link: _Link, kind: int) -> None:
        self._frame(peer, link, kind, link.acked + len(link.in_flight), b"")

    def _frame(self, peer: bytes, link: _Link, kind: int, number: int, body: bytes) -> None:
        link.owed_bytes = 0
        header = _HEADER.pack(
            PROTOCOL_VERSION, kind, self.name, self._incarnation, peer, link.incarnation, number,
            link.received,
        )  # fmt: skip
        self.frames.append((peer, header + body))

    def _refuse(self, peer: bytes, reason: str) -> None:
        header = _HEADER.pack(
            PROTOCOL_VERSION, _REFUSED, self.name, self._incarnation, peer, 0, 0, 0
        )
        self.frames.append((peer, header + reason.encode(errors="replace")))


def sender_of(frame: bytes) -> bytes:
    name: bytes = _HEADER.unpack_from(frame)[2] if len(frame) >= _HEADER.size else b""
    return name

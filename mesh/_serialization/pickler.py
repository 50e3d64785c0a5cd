"""The one pickler, and the record of the refs and handles that it meets.

The C pickler writes plain values (None, numbers, text, bytes and the built-in containers) without
calling back. So all other set-up waits for the first callback, and plain values never pay for it.
"""

from __future__ import annotations

import pickle
import threading
from collections.abc import Sequence
from typing import Any

from mesh._serialization.layout import Layout, lay_out
from mesh._serialization.reducers import choose_reducer, chosen_reducers
from mesh._serialization.trip import Trip

PROTOCOL = 5


class _Current(threading.local):
    trip: Trip | None = None


_current = _Current()


def note(holder: object) -> bool:
    """Record that the value being serialized on this thread holds `holder`, if there is one."""
    trip = _current.trip
    if trip is None:
        return False
    trip.holders.append(holder)
    return True


class _Sink:
    """A file that keeps what it is given. pickle hands over large bytes without copying them."""

    __slots__ = ("write",)

    def __init__(self, chunks: list[bytes]) -> None:
        self.write = chunks.append


class Pickler(pickle.Pickler):
    """After `dump`, call `finish` or `abandon` on the same thread, unless `trip` is None."""

    __slots__ = ("buffers", "chunks", "trip")

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self.buffers: list[pickle.PickleBuffer] = []
        self.trip: Trip | None = None
        super().__init__(_Sink(self.chunks), PROTOCOL, buffer_callback=self.buffers.append)

    def reducer_override(self, value: Any) -> Any:
        trip = self.trip
        if trip is None:
            trip = self.trip = Trip(_current.trip)
            _current.trip = trip
        try:
            reducer = chosen_reducers[type(value)]
        except KeyError:
            reducer = choose_reducer(type(value))
        return NotImplemented if reducer is None else reducer(value, trip)

    def abandon(self) -> None:
        if self.trip is not None:
            _current.trip = self.trip.outer
            self.trip = None

    def finish(self, all_private: bool) -> tuple[bytes | Layout, Sequence[Any]]:
        """Return what was dumped and the holders in it."""
        trip, chunks = self.trip, self.chunks
        self.abandon()
        holders = (trip and trip.holders) or ()
        if len(chunks) == 1 and not self.buffers:
            return chunks[0], holders
        private = trip.private if trip else ()
        buffers = [(buffer.raw(), all_private or id(buffer) in private) for buffer in self.buffers]
        return lay_out(chunks, buffers), holders

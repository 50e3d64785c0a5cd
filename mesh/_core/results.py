"""The values that have reached this process, and waiting for those that have not."""

import contextlib
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from time import monotonic

from mesh._core.blocking import Blocking
from mesh._core.connection import Connection
from mesh._core.context import Context
from mesh._core.holds import Holds, in_parts
from mesh._wire.session import Ready, Watch
from mesh._wire.values import ELSEWHERE, FAULT, RAISED, Value, fault_in

# An actor that has waited this long in `get` tells its node for what, so that deadlocks are found.
ACTOR_PATIENCE_S = 1.0
OBJECTS_NAMED = 8
LAST_LOOK_S = 2.0  # A wait overruns its timeout by this much at most, if the node is silent.
# Faults of a fetch, which the next `get` may not meet.
_PASSING = ("PeerUnreachableError", "ObjectStoreFullError", "OutOfDiskError")


class _Listener:
    """Counts down as objects arrive. At 0 or less, its thread has what it came for."""

    __slots__ = ("fetch", "left", "pending", "stop_at_error")

    def __init__(self, pending: set[bytes], left: int, fetch: bool, stop_at_error: bool) -> None:
        self.pending, self.left, self.fetch, self.stop_at_error = (
            pending,
            left,
            fetch,
            stop_at_error,
        )

    def is_done(self) -> bool:
        return self.left <= 0


class Results:
    """At most one Watch is outstanding for an object. `asked` says if it should end in a fetch."""

    def __init__(self, connection: Connection, holds: Holds, context: Context) -> None:
        self._connection, self._lock, self._context = connection, holds.lock, context
        self.values: dict[bytes, Value] = {}  # Readable here.
        self.elsewhere: dict[bytes, None] = {}  # Made, but stored on another node.
        self.asked: dict[bytes, bool] = {}
        self._private = holds.private
        self._blocking = Blocking(connection, context)
        self._listeners: list[_Listener] = []
        self._callbacks: dict[bytes, list[Callable[[], None]]] = {}
        self._main_thread = threading.main_thread().ident
        holds.caches += [self.values, self.elsewhere, self.asked, self._callbacks]
        connection.handlers[Ready] = self._on_ready
        connection.on_failure.append(self._on_failure)

    def _on_ready(self, ready: Ready) -> None:
        object_id, value = ready
        with self._lock:
            if (fetch := self.asked.get(object_id)) is None:
                return
            if (kind := value.kind) != ELSEWHERE:
                self.values[object_id] = value
                for listener in self._listeners:
                    if object_id in listener.pending:
                        failed = kind >= RAISED and listener.stop_at_error
                        listener.left = 0 if failed else listener.left - 1
                        listener.pending.remove(object_id)
                del self.asked[object_id]
                if not (callbacks := self._callbacks.pop(object_id, None)):
                    return
            else:
                callbacks = self._on_elsewhere(object_id, fetch)
        for callback in callbacks:
            callback()

    def _on_elsewhere(self, object_id: bytes, fetch: bool) -> list[Callable[[], None]]:
        """Returns what is left to do without the lock."""
        self.elsewhere[object_id] = None
        for listener in self._listeners:
            if object_id in listener.pending and not listener.fetch:
                listener.left -= 1
                listener.pending.remove(object_id)
        if fetch:
            return [lambda: self._connection.send(Watch((object_id,), True))]
        del self.asked[object_id]
        return []

    def _on_failure(self) -> None:
        while self._callbacks:
            for callback in self._callbacks.popitem()[1]:
                callback()

    def watch_early(self, object_id: bytes) -> Watch:
        """For an object that nobody else can be waiting for. The caller sends the message."""
        self.asked[object_id] = False
        return Watch((object_id,), False)

    def when_readable(self, object_id: bytes, callback: Callable[[], None]) -> None:
        """Calls back, from any thread, once the value is here or the session has failed."""
        callbacks = [callback]
        if self._context.sole and not self._context.creation and object_id not in self.values:
            callbacks.insert(0, self._blocking.begin())
        with self._lock:
            waiting = object_id not in self.values and self._connection.failure is None
            if waiting:
                self._callbacks.setdefault(object_id, []).extend(callbacks)
                unasked, self.asked[object_id] = object_id not in self.asked, True
        if not waiting:
            for each in callbacks:
                each()
        elif unasked:
            self._connection.send(Watch((object_id,), True))

    def wait_for(self, object_id: bytes, deadline: float | None) -> bool:
        """As `wait`, for one object. Most often it has been asked for, and no CPU is at stake."""
        if self._context.sole is None:
            with self._lock:
                if is_coming := object_id in self.asked:
                    self.asked[object_id] = True
            if is_coming and self._connection.wait(lambda: object_id not in self.asked, deadline):
                return True
        return self.wait((object_id,), None, deadline)

    def wait(
        self,
        ids: Sequence[bytes],
        count: int | None,
        deadline: float | None,
        fetch: bool = True,
        lend: bool = True,
    ) -> bool:
        """Waits for `count` of the objects; with None, for all or the first error."""
        asked, values = self.asked, self.values
        watches, listener = list[Watch](), None
        try:
            with self._lock:
                known, pending = len(values), set(ids).difference(values)
                if not fetch:
                    pending = pending.difference(self.elsewhere)
                left = len(pending) if count is None else count - (len(ids) - len(pending))
                if count is None and len(pending) < len(ids) and self._has_error(ids):
                    return True
                unasked = pending.difference(asked)
                watches = self._watches(ids, unasked, fetch) if unasked else []
                if fetch or unasked:
                    asked.update(dict.fromkeys(pending if fetch else unasked, fetch))
                listener = _Listener(pending, left, fetch, count is None)
                self._listeners.append(listener)
                if len(values) != known:  # A signal handler has been reading meanwhile.
                    watches = self._catch_up(pending, watches)
            return self._sit_out(listener, watches, deadline, lend)
        except BaseException:
            if watches and self._connection.failure is None:  # They may not have gone.
                self._connection.send(*watches)
            raise
        finally:
            with self._lock:
                if listener in self._listeners:
                    self._listeners.remove(listener)

    def _catch_up(self, pending: set[bytes], watches: list[Watch]) -> list[Watch]:
        arrived = pending.intersection(self.values)
        for object_id in arrived:
            self.asked[object_id] = True
            self._on_ready(Ready(object_id, self.values[object_id]))
        return [Watch(tuple(set(each.objects) - arrived), each.fetch) for each in watches]

    def first_ready(self, ids: Sequence[bytes], count: int, fetch: bool) -> list[int]:
        """The positions of the first `count` objects that are known to be ready."""
        flags: Iterable[bool] = map(self.values.__contains__, ids)
        if not fetch and self.elsewhere:
            flags = map(operator.or_, flags, map(self.elsewhere.__contains__, ids))
        return list(itertools.islice(itertools.compress(itertools.count(), flags), count))

    def _has_error(self, ids: Iterable[bytes]) -> bool:
        return any(value.kind >= RAISED for value in map(self.values.get, ids) if value)

    @staticmethod
    def _watches(ids: Sequence[bytes], unasked: set[bytes], fetch: bool) -> list[Watch]:
        in_order = tuple(dict.fromkeys(filter(unasked.__contains__, ids)))
        return [Watch(some, fetch) for some in in_parts(in_order)]

    def _sit_out(
        self, listener: _Listener, watches: list[Watch], deadline: float | None, lend: bool
    ) -> bool:
        connection, context = self._connection, self._context
        if watches:
            connection.send(*watches)
        if listener.left <= 0:
            return True
        if context.sole is None or not lend:
            done = connection.wait(listener.is_done, deadline)
        else:
            done = self._block(listener, deadline)
        if not done and deadline is not None:  # What was ready in time may be on its way.
            with contextlib.suppress(TimeoutError):
                connection.ask(b"", "ping", monotonic() + LAST_LOOK_S)
        return listener.is_done()

    def _block(self, listener: _Listener, deadline: float | None) -> bool:
        """A task lends out its CPU while it waits."""
        connection, now = self._connection, monotonic()
        if deadline is not None and deadline <= now:
            return False
        if self._context.creation is not None:
            patience = now + ACTOR_PATIENCE_S if deadline is None else deadline
            if connection.wait(listener.is_done, patience) or deadline is not None:
                return listener.is_done()
        with self._lock:
            is_stuck = deadline is None and listener.left == len(listener.pending)
            is_stuck = is_stuck and threading.get_ident() == self._main_thread
            awaited = tuple(itertools.islice(listener.pending, OBJECTS_NAMED if is_stuck else 0))
        end = self._blocking.begin(awaited)
        try:
            return connection.wait(listener.is_done, deadline)
        finally:
            end()

    def take(self, ids: Sequence[bytes]) -> list[Value]:
        """After `wait`: all the values, or else just the first error."""
        values = list(map(self.values.get, ids))
        for object_id, value in zip(ids, values, strict=True):
            if value is not None and value.kind >= RAISED:
                if value.kind == FAULT and fault_in(value).kind in _PASSING:
                    self.forget((object_id,))
                return [value]
        return values  # type: ignore[return-value]

    def forget(self, ids: Iterable[bytes]) -> None:
        for object_id in ids:
            if object_id not in self._private:
                self.values.pop(object_id, None)

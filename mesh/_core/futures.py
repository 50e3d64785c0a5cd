"""Waiting for objects without blocking: on an event loop, or through a concurrent future.

A loop that awaits a ref reads the session's socket itself from then on, so a result wakes it with
no thread in between. Concurrent futures share one thread, started on first use.
"""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from typing import TYPE_CHECKING, Any

from mesh._core.connection import Connection
from mesh._core.getter import Getter
from mesh._core.polling import twin_of
from mesh._core.refs import ObjectRef
from mesh._core.results import Results
from mesh._core.vigil import Vigil
from mesh._wire.values import STORED
from mesh.exceptions import TaskError

if TYPE_CHECKING:
    import asyncio
    import concurrent.futures


class Futures:
    def __init__(self, connection: Connection, results: Results, getter: Getter) -> None:
        self._connection, self._results, self._getter = connection, results, getter
        self._readers: weakref.WeakKeyDictionary[Any, Vigil | None] = weakref.WeakKeyDictionary()
        self._due: deque[Callable[[], None]] = deque()
        self._outstanding: set[object] = set()
        self._has_work = threading.Event()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        connection.on_failure.append(self._has_work.set)

    def read_on(self, loop: "asyncio.AbstractEventLoop") -> Vigil | None:
        """Has the loop read for the session from now on. None if it cannot."""
        if loop in self._readers:
            return self._readers[loop]
        self._connection.check()
        # A descriptor of its own, since the session may close while the loop is not running.
        twin, vigil = twin_of(self._connection.ears), Vigil()
        weakref.finalize(loop, twin.close).atexit = False
        try:
            loop.add_reader(twin.fileno(), self._on_readable, weakref.ref(loop), twin, vigil)
        except NotImplementedError:  # Windows's default loop.
            self._readers[loop] = None
        self._connection.socket.setblocking(True)  # uvloop undoes that for a socket's twin.
        return self._readers.setdefault(loop, vigil)

    def _on_readable(self, loop: Callable[[], Any], twin: Any, vigil: Vigil) -> None:
        self._connection.poll()
        vigil.note(loop(), sent=False)
        if self._connection.failure is not None:
            loop().remove_reader(twin.fileno())
            twin.close()

    def notifier(self) -> Callable[[ObjectRef[Any], Callable[[], object]], None]:
        """Gives a function that has the running loop call back once a ref's value can be read."""
        import asyncio

        loop, thread = asyncio.get_running_loop(), threading.get_ident()
        due: deque[Callable[[], object]] = deque()  # One step of the loop makes all these calls.

        def call_back() -> None:
            try:
                while due:
                    due.popleft()()
            finally:
                if due:
                    loop.call_soon(call_back)

        def arrived(_: ObjectRef[Any], callback: Callable[[], object]) -> None:
            try:
                if threading.get_ident() != thread:
                    loop.call_soon_threadsafe(callback)
                    return
                if not due:
                    loop.call_soon(call_back)
                due.append(callback)
            except RuntimeError:  # The loop has closed.
                pass

        if (vigil := self.read_on(loop)) is None:
            return lambda ref, callback: self._on_thread(ref, partial(arrived, ref, callback))

        def on_ready(ref: ObjectRef[Any], callback: Callable[[], object]) -> None:
            self._results.when_readable(ref._id, partial(arrived, ref, callback))
            vigil.note(loop, sent=True)

        return on_ready

    def readable(self, ref: ObjectRef[Any]) -> Generator[Any, None, None]:
        if ref._id in self._results.values:
            return
        import asyncio

        loop, thread = asyncio.get_running_loop(), threading.get_ident()
        future = loop.create_future()

        def arrived() -> None:
            if threading.get_ident() == thread:
                _complete(future)
            else:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(_complete, future)

        if vigil := self.read_on(loop):
            self._results.when_readable(ref._id, arrived)
            vigil.note(loop, sent=True)
        else:
            self._on_thread(ref, arrived)
        yield from future.__await__()

    def awaited(self, ref: ObjectRef[Any]) -> Generator[Any, None, Any]:
        yield from self.readable(ref)
        try:
            return self._getter.one(ref._id)
        except StopIteration as error:  # Raised from here, it would be taken for a return.
            raise _plain(error) from None

    def concurrent(self, ref: ObjectRef[Any]) -> "concurrent.futures.Future[Any]":
        from concurrent.futures import Future

        future: Future[Any] = Future()
        future.object_ref = ref  # type: ignore[attr-defined]

        def complete() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    value = self._getter.one(ref._id)
                except BaseException as error:
                    future.set_exception(_plain(error))
                else:
                    future.set_result(value)

        value = self._results.values.get(ref._id)
        if value is not None and value.kind != STORED:
            complete()
        else:
            self._on_thread(ref, complete)
        return future

    def _on_thread(self, ref: ObjectRef[Any], callback: Callable[[], None]) -> None:
        self._connection.check()

        token = object()

        def run(_: object = ref) -> None:
            self._outstanding.discard(token)
            callback()

        caller, at_once = threading.get_ident(), True

        def arrived() -> None:
            self._due.append(run)
            if self._connection.failure is not None:
                self._has_work.set()
            elif at_once and threading.get_ident() == caller:
                self._connection.nudge()  # The thread may be asleep in a read.

        with self._starting:
            self._outstanding.add(token)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._serve, name="mesh-futures", daemon=True
                )
                self._thread.start()
        self._results.when_readable(ref._id, arrived)
        at_once = False
        self._has_work.set()

    def _serve(self) -> None:
        while self._connection.failure is None or self._outstanding:
            self._has_work.wait()
            self._has_work.clear()
            while self._outstanding and (self._connection.failure is None or self._due):
                with contextlib.suppress(Exception):  # A failure makes every callback due.
                    self._connection.wait(self._due.__len__)
                while self._due:
                    self._due.popleft()()


def _complete(future: "asyncio.Future[None]") -> None:
    if not future.done() and not future.get_loop().is_closed():
        future.set_result(None)


def _plain(error: BaseException) -> BaseException:
    if isinstance(error, StopIteration) and isinstance(error, TaskError):
        return TaskError(error.function_name, error.traceback_str, error.cause)
    return error

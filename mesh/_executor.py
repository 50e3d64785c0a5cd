"""`concurrent.futures` on mesh."""

import concurrent.futures
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import lru_cache
from itertools import chain, islice
from queue import SimpleQueue
from typing import Any, NamedTuple, ParamSpec, TypeVar

import mesh

_P = ParamSpec("_P")
_T = TypeVar("_T")

# Without `max_workers`: the calls handed to the cluster at once, for each of its CPUs. One runs and
# one is ready to. The rest wait in the executor, where they can still be cancelled.
CALLS_PER_CPU = 2
CPU_COUNT_LIFE_S = 1.0  # The cluster's CPUs are counted again after this long, as it may grow.


class _Call(NamedTuple):
    future: Future[Any]
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Executor(concurrent.futures.Executor):
    """Runs each call as a task, with the task `options` given here, such as `num_gpus=1`.

    At most `max_workers` calls run at once; by default, as many as the cluster has room for. As in
    `ProcessPoolExecutor`, a future can be cancelled until it is handed over to be run.
    """

    def __init__(self, max_workers: int | None = None, **options: Any) -> None:
        if max_workers is not None and max_workers < 1:
            raise ValueError(f"max_workers must be at least 1, not {max_workers}.")
        if options.get("num_returns", 1) != 1:
            raise ValueError("A future has one result, so an Executor takes no num_returns.")
        task: Any = mesh.remote(_call).options(**options)
        # Tasks are named after the functions that they call, unless the options name them.
        self._task_named = lru_cache(lambda name: task.options(name=options.get("name") or name))
        self._max_workers = max_workers
        self._cpus_per_call = options.get("num_cpus") or 1
        self._limit = max_workers or 1
        self._counted_at = float("-inf")
        self._lock = threading.Lock()
        self._waiting: deque[_Call] = deque()
        self._running = 0
        self._is_shut_down = False
        # One thread settles the futures, so that their callbacks may block. It ends when idle.
        self._finished: SimpleQueue[tuple[Future[Any], Future[Any]]] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        """Run `fn(*args, **kwargs)` as a task. A ref among the arguments arrives as its value."""
        if not callable(fn) or hasattr(type(fn), "remote"):
            raise TypeError(f"An Executor runs plain functions, and {fn!r} is not one.")
        future: Future[_T] = Future()
        if not self._is_shut_down:
            self._count_cpus()
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._waiting.append(_Call(future, fn, args, kwargs))
        self._start_waiting()
        return future

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **kwargs: Any,
    ) -> Iterator[_T]:
        """Do as the built-in `map` does, with `chunksize` calls to a task."""
        if chunksize < 1:
            raise ValueError(f"chunksize must be at least 1, not {chunksize}.")
        if chunksize == 1:
            return super().map(fn, *iterables, timeout=timeout, **kwargs)
        calls = zip(*iterables, strict=False)
        chunks = ((fn, chunk) for chunk in iter(lambda: list(islice(calls, chunksize)), []))
        return chain.from_iterable(super().map(_call_each, chunks, timeout=timeout, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. mesh itself keeps running."""
        with self._lock:
            self._is_shut_down = True
            waiting = list(self._waiting)
        if cancel_futures:
            for call in waiting:
                call.future.cancel()
        self._start_waiting()
        thread = self._thread
        if wait and thread is not None and thread is not threading.current_thread():
            thread.join()

    def _count_cpus(self) -> None:
        if self._max_workers is None and time.monotonic() - self._counted_at > CPU_COUNT_LIFE_S:
            room = mesh.cluster_resources().get("CPU", 0) / self._cpus_per_call
            self._limit = CALLS_PER_CPU * max(1, int(room))
            self._counted_at = time.monotonic()

    def _start_waiting(self) -> None:
        while (call := self._take_waiting()) is not None:
            self._start(call)

    def _take_waiting(self) -> _Call | None:
        with self._lock:
            while self._waiting and self._running < self._limit:
                call = self._waiting.popleft()
                if call.future.set_running_or_notify_cancel():
                    self._running += 1
                    if self._thread is None:
                        self._thread = threading.Thread(target=self._settle, name="mesh-executor")
                        self._thread.start()
                    return call
        return None

    def _start(self, call: _Call) -> None:
        outcome: Future[Any] = Future()
        try:
            if threading.current_thread() is self._thread and not mesh.is_initialized():
                raise RuntimeError("mesh was shut down before this call had started.")
            task = self._task_named(getattr(call.function, "__name__", None))
            outcome = task.remote(call.function, *call.args, **call.kwargs).future()
        except BaseException as error:
            outcome.set_exception(error)
            if not isinstance(error, Exception):
                raise
        finally:
            future = call.future
            outcome.add_done_callback(lambda done: self._finished.put((future, done)))

    def _settle(self) -> None:
        while True:
            future, outcome = self._finished.get()
            with self._lock:
                self._running -= 1
            if self._waiting and mesh.is_initialized():
                self._count_cpus()
            self._start_waiting()
            if (error := outcome.exception()) is None:
                future.set_result(outcome.result())
            else:
                future.set_exception(error)
            del future, outcome, error
            self._start_waiting()
            with self._lock:
                if not self._running:
                    self._thread = None
                    return


def _call(function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    return function(*args, **kwargs)


def _call_each(chunk: tuple[Callable[..., _T], list[tuple[Any, ...]]]) -> list[_T]:
    function, calls = chunk
    return [function(*args) for args in calls]

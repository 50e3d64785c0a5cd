"""The pool itself."""

import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

import mesh
from mesh.util.multiprocessing._dispatcher import Dispatcher, PoolActor
from mesh.util.multiprocessing._jobs import AsyncResult, Callback, IMapIterator

__all__ = ["AsyncResult", "IMapIterator", "Pool"]

_CHUNKS_PER_PROCESS = 4  # How finely `map` divides its input when no chunksize is given.


class Pool:
    """Works like `multiprocessing.Pool`. Its processes are actors, by default one for each CPU.

    They are made with the options in `ray_remote_args`, and reserve no CPU unless those say so. If
    mesh is not running, the pool connects to `ray_address` or starts mesh. `context` chooses how
    `multiprocessing` starts a process, and means nothing here.

    If a process dies, the call that it ran raises `ActorDiedError`, and another takes its place.
    """

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] | None = None,
        maxtasksperchild: int | None = None,
        context: object = None,
        ray_address: str | None = None,
        ray_remote_args: dict[str, Any] | None = None,
    ) -> None:
        if processes is not None and processes < 1:
            raise ValueError(f"processes must be at least 1, not {processes}.")
        if maxtasksperchild is not None and maxtasksperchild < 1:
            raise ValueError(f"maxtasksperchild must be at least 1, not {maxtasksperchild}.")
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be callable, not {type(initializer).__name__}.")
        if not mesh.is_initialized():
            if ray_address or os.environ.get("MESH_ADDRESS") or os.environ.get("RAY_ADDRESS"):
                mesh.init(ray_address)
            else:
                mesh.init(num_cpus=processes)
        self._processes = processes or max(1, int(mesh.cluster_resources().get("CPU", 0)))
        options = {"num_cpus": 0, **(ray_remote_args or {})}
        actor_class = mesh.remote(PoolActor).options(**options)
        arguments = [] if initargs is None else list(initargs)
        self._dispatcher = Dispatcher(
            self._processes, lambda: actor_class.remote(initializer, arguments), maxtasksperchild
        )
        weakref.finalize(self, self._dispatcher.close)

    def apply(
        self,
        func: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwargs: dict[str, Any] | None = None,
        *,
        kwds: dict[str, Any] | None = None,
    ) -> Any:
        """Return `func(*args, **kwargs)`. `kwds` is the standard library's name for `kwargs`."""
        return self.apply_async(func, args, kwargs, kwds=kwds).get()

    def apply_async(
        self,
        func: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwargs: dict[str, Any] | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
        *,
        kwds: dict[str, Any] | None = None,
    ) -> AsyncResult:
        """Start `apply`. The callbacks get its result or its exception, on the pool's thread."""
        job = func, [() if args is None else tuple(args)], 1, {**(kwargs or {}), **(kwds or {})}
        result = AsyncResult(*job, single=True, callback=callback, error_callback=error_callback)
        self._dispatcher.add(result)
        return result

    def map(
        self, func: Callable[[Any], Any], iterable: Iterable[Any], chunksize: int | None = None
    ) -> list[Any]:
        """Return `[func(item) for item in iterable]`, sending `chunksize` items at a time."""
        return self.starmap(func, zip(iterable), chunksize)

    def map_async(
        self,
        func: Callable[[Any], Any],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult:
        """Start `map`, with callbacks as in `apply_async`."""
        return self.starmap_async(func, zip(iterable), chunksize, callback, error_callback)

    def starmap(
        self,
        func: Callable[..., Any],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
    ) -> list[Any]:
        """Return `[func(*item) for item in iterable]`."""
        values: list[Any] = self.starmap_async(func, iterable, chunksize).get()
        return values

    def starmap_async(
        self,
        func: Callable[..., Any],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | Callback = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult:
        """Start `starmap`, with callbacks as in `apply_async`."""
        if callable(chunksize):  # Ray's has no chunksize, so its callbacks come one place sooner.
            chunksize, callback, error_callback = None, chunksize, error_callback or callback
        calls = list(iterable)
        if chunksize is None:
            chunksize = max(1, -(-len(calls) // (self._processes * _CHUNKS_PER_PROCESS)))
        job = func, calls, chunksize
        result = AsyncResult(*job, callback=callback, error_callback=error_callback)
        self._dispatcher.add(result)
        return result

    def imap(
        self, func: Callable[[Any], Any], iterable: Iterable[Any], chunksize: int | None = 1
    ) -> IMapIterator:
        """Do as `map` does, but read the input and give the results bit by bit."""
        return self._imap(func, iterable, chunksize, ordered=True)

    def imap_unordered(
        self, func: Callable[[Any], Any], iterable: Iterable[Any], chunksize: int | None = 1
    ) -> IMapIterator:
        """Do as `imap` does, but give the results as they finish."""
        return self._imap(func, iterable, chunksize, ordered=False)

    def close(self) -> None:
        """Take no more work. The processes end when what was submitted is done."""
        self._dispatcher.close()

    def terminate(self) -> None:
        """Kill the processes now. Unfinished results raise."""
        self._dispatcher.terminate()

    def join(self) -> None:
        """Wait for all work to end. `close` or `terminate` must come first."""
        if not self._dispatcher.closed:
            raise ValueError("Pool is still running")
        self._dispatcher.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("A Pool cannot be passed to another process.")

    def _imap(
        self,
        func: Callable[[Any], Any],
        iterable: Iterable[Any],
        chunksize: int | None,
        ordered: bool,
    ) -> IMapIterator:
        job = func, zip(iterable), 1 if chunksize is None else chunksize
        results = IMapIterator(*job, ordered=ordered, on_room=self._dispatcher.wake)
        self._dispatcher.add(results)
        return results

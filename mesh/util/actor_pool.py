"""Shares work among a set of actors."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import mesh

__all__ = ["ActorPool"]

_V = TypeVar("_V")


class ActorPool:
    """Gives each value to an idle actor. An actor is idle again once its result is taken.

    >>> pool = ActorPool([Doubler.remote(), Doubler.remote()])
    >>> list(pool.map(lambda actor, value: actor.double.remote(value), [1, 2, 3]))
    [2, 4, 6]
    """

    def __init__(self, actors: Iterable[Any]) -> None:
        self._idle_actors = list(actors)
        self._pending_submits: deque[tuple[Callable[[Any, Any], Any], Any]] = deque()
        # By the ref to wait for, oldest first: the actor, and all that the call returned.
        self._running: OrderedDict[Any, tuple[Any, Any]] = OrderedDict()

    def map(self, fn: Callable[[Any, _V], Any], values: Iterable[_V]) -> Iterator[Any]:
        """Submit `fn(actor, value)` for each value, and iterate over the results in order.

        The results of earlier submissions that were not taken are dropped.
        """
        return self._map(fn, values, self.get_next)

    def map_unordered(self, fn: Callable[[Any, _V], Any], values: Iterable[_V]) -> Iterator[Any]:
        """Do as `map` does, but give the results as they finish, which keeps the actors busier."""
        return self._map(fn, values, self.get_next_unordered)

    def submit(self, fn: Callable[[Any, _V], Any], value: _V) -> None:
        """Call `fn(actor, value)`, which returns a ref, as soon as an actor is idle."""
        if not self._idle_actors:
            self._pending_submits.append((fn, value))
            return
        returned = fn(self._idle_actors[-1], value)
        ref = returned[0] if isinstance(returned, list) and returned else returned
        if not isinstance(ref, mesh.ObjectRef | mesh.ObjectRefGenerator):
            raise TypeError(
                f"The function given to an ActorPool returned {type(returned).__name__}, not a "
                "ref. Write it as `lambda actor, value: actor.method.remote(value)`."
            )
        self._running[ref] = self._idle_actors.pop(), returned

    def has_next(self) -> bool:
        """Whether a result is still to be taken."""
        return bool(self._running)

    def get_next(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        """Return the oldest result. Raise StopIteration if there is none.

        After `timeout` seconds raise TimeoutError, and with `ignore_if_timedout` drop that result.
        """
        if not self._running:
            raise StopIteration("The pool has no more results.")
        return self._take([next(iter(self._running))], timeout, ignore_if_timedout)

    def get_next_unordered(
        self, timeout: float | None = None, ignore_if_timedout: bool = False
    ) -> Any:
        """Do as `get_next` does, but return whichever result is ready first."""
        if not self._running:
            raise StopIteration("The pool has no more results.")
        return self._take(list(self._running), timeout, ignore_if_timedout)

    def has_free(self) -> bool:
        """Whether a submission would start at once."""
        return bool(self._idle_actors)

    def pop_idle(self) -> Any:
        """Remove an idle actor from the pool and return it, or return None."""
        return self._idle_actors.pop() if self._idle_actors else None

    def push(self, actor: Any) -> None:
        """Add an actor to the pool."""
        if actor in self._idle_actors or any(actor == busy for busy, _ in self._running.values()):
            raise ValueError(f"{actor} is already in this pool.")
        self._release(actor)

    def _map(
        self, fn: Callable[[Any, _V], Any], values: Iterable[_V], take: Callable[[], Any]
    ) -> Iterator[Any]:
        while self._running:
            self._release(self._running.popitem(last=False)[1][0])
        for value in values:
            self.submit(fn, value)

        def results() -> Iterator[Any]:
            while self._running:
                yield take()

        return results()

    def _take(self, refs: list[Any], timeout: float | None, drop_if_late: bool) -> Any:
        ready, _ = mesh.wait(refs, timeout=timeout)
        if not ready:
            if drop_if_late:
                self._release(self._running.pop(refs[0])[0])
            fate = " The oldest call was dropped." if drop_if_late else ""
            raise TimeoutError(f"No result was ready within {timeout} s.{fate}")
        actor, returned = self._running.pop(ready[0])
        self._release(actor)
        return mesh.get(returned)

    def _release(self, actor: Any) -> None:
        self._idle_actors.append(actor)
        if self._pending_submits:
            self.submit(*self._pending_submits.popleft())

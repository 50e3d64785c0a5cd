"""A first-in, first-out queue that any task or actor can use."""

import asyncio
import queue
from collections.abc import Iterable
from typing import Any

import mesh

__all__ = ["Empty", "Full", "Queue"]

# Calls that may block in one queue at once. Further calls wait their turn, even one that would
# unblock the others, so this is far above the number of workers in any cluster.
_MAX_BLOCKED_CALLS = 1_000_000


class Empty(queue.Empty):
    """The queue had too few items, for as long as the call could wait."""


class Full(queue.Full):
    """The queue had too little room, for as long as the call could wait."""


class Queue:
    """Works like `queue.Queue`, and can be passed to tasks and actors.

    The items live in an actor, which is made with `actor_options`. A `maxsize` of 0 is no limit.
    """

    def __init__(self, maxsize: int = 0, actor_options: dict[str, Any] | None = None) -> None:
        if not isinstance(maxsize, int):
            raise TypeError(f"maxsize must be an int, not {type(maxsize).__name__}.")
        options = {"max_concurrency": _MAX_BLOCKED_CALLS, **(actor_options or {})}
        self.maxsize = maxsize
        self.actor: Any = mesh.remote(_QueueActor).options(**options).remote(maxsize)

    def __len__(self) -> int:
        return self.qsize()

    def qsize(self) -> int:
        """Return the number of items."""
        size: int = mesh.get(self._live_actor().qsize.remote())
        return size

    size = qsize

    def empty(self) -> bool:
        """Whether there is no item."""
        return self.qsize() == 0

    def full(self) -> bool:
        """Whether there is no room."""
        return 0 < self.maxsize <= self.qsize()

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Add an item, waiting for room if `block`, for `timeout` seconds at most. Raises Full."""
        if not mesh.get(self._live_actor().put.remote(item, _patience(block, timeout))):
            raise Full

    async def put_async(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Do as `put` does, without blocking the event loop."""
        if not await self._live_actor().put.remote(item, _patience(block, timeout)):
            raise Full

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Take an item, waiting for one if `block`, for `timeout` seconds at most. Raises Empty."""
        return _only(mesh.get(self._live_actor().get.remote(_patience(block, timeout))))

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        """Do as `get` does, without blocking the event loop."""
        return _only(await self._live_actor().get.remote(_patience(block, timeout)))

    def put_nowait(self, item: Any) -> None:
        """Add an item now, or raise Full."""
        self.put(item, block=False)

    def get_nowait(self) -> Any:
        """Take an item now, or raise Empty."""
        return self.get(block=False)

    def put_nowait_batch(self, items: Iterable[Any]) -> None:
        """Add all the items now, or add none and raise Full."""
        items = list(items)
        if not mesh.get(self._live_actor().put_batch.remote(items)):
            raise Full(f"A queue of at most {self.maxsize} has no room for {len(items)} more.")

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        """Take `num_items` items now, or take none and raise Empty."""
        if not isinstance(num_items, int):
            raise TypeError(f"num_items must be an int, not {type(num_items).__name__}.")
        if num_items < 0:
            raise ValueError(f"num_items cannot be negative, and is {num_items}.")
        items: list[Any] = mesh.get(self._live_actor().get_batch.remote(num_items))
        if len(items) < num_items:
            raise Empty(f"The queue has fewer than {num_items} items.")
        return items

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        """End the actor and drop the items: at once if `force`, else after calls in progress.

        Those are given `grace_period_s` seconds.
        """
        actor, self.actor = self.actor, None
        if actor is not None:
            if not force:
                mesh.wait([actor.__ray_terminate__.remote()], timeout=grace_period_s)
            mesh.kill(actor)

    def _live_actor(self) -> Any:
        if self.actor is None:
            raise ValueError("This queue has been shut down.")
        return self.actor


def _patience(block: bool, timeout: float | None) -> float | None:
    if block and timeout is not None and timeout < 0:
        raise ValueError(f"timeout must be a non-negative number, not {timeout}.")
    return timeout if block else 0


def _only(items: list[Any]) -> Any:
    if not items:
        raise Empty
    return items[0]


class _QueueActor:
    """Reports "full" and "empty" by its return values: they are routine, and errors cost more."""

    def __init__(self, maxsize: int) -> None:
        self._items: asyncio.Queue[Any] = asyncio.Queue(maxsize)

    async def qsize(self) -> int:
        return self._items.qsize()

    async def put(self, item: Any, timeout: float | None) -> bool:
        try:
            async with asyncio.timeout(timeout):
                await self._items.put(item)
        except TimeoutError:
            return False
        return True

    async def get(self, timeout: float | None) -> list[Any]:
        try:
            async with asyncio.timeout(timeout):
                return [await self._items.get()]
        except TimeoutError:
            return []

    async def put_batch(self, items: list[Any]) -> bool:
        if 0 < self._items.maxsize < self._items.qsize() + len(items):
            return False
        for item in items:
            self._items.put_nowait(item)
        return True

    async def get_batch(self, count: int) -> list[Any]:
        if self._items.qsize() < count:
            return []
        return [self._items.get_nowait() for _ in range(count)]

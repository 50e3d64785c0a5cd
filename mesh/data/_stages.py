"""The stages that run on the cluster: generators from bundles to bundles, in order.

A stage starts work only when it is pulled, and keeps a fixed number of inputs in flight, so
memory does not depend on the size of the data. Closing it stops what it started.
"""

from __future__ import annotations

import secrets
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeAlias

import mesh
from mesh.data import _limits, _parts, _workers
from mesh.data._parts import Bundle, Part
from mesh.data._placement import Placement, reserves
from mesh.data._plan import ActorPoolStrategy, Map, Read, Reader, Shuffle

Stream: TypeAlias = Generator[Bundle, None, None]

_PAUSE = {"_generator_backpressure_num_objects": 2 * _limits.UNREAD_BLOCKS}


@cache
def _remote(target: Callable[..., Any]) -> Any:
    return mesh.remote(target)


def _start(task: Callable[..., Any], name: str, options: Mapping[str, Any], *args: Any) -> Any:
    # A paused task that held resources could starve the stage that it waits for.
    pause = {} if reserves(options) else _PAUSE
    return _remote(task).options(name=name, **options, **pause).remote(*args)


def _outputs(running: Any) -> Iterator[Bundle]:
    for block in running:
        description: Any = next(running, None)
        if description is None:
            mesh.get(block)  # The task failed, and this is its error.
        yield [Part(block, 0, *mesh.get(description))]


def _in_order(started: Iterable[Any], width: int) -> Stream:
    running: deque[Any] = deque()
    try:
        for task in started:
            running.append(task)
            if len(running) >= width:
                yield from _outputs(running[0])
                running.popleft()
        while running:
            yield from _outputs(running[0])
            running.popleft()
    finally:
        if mesh.is_initialized():
            for task in running:
                with suppress(mesh.exceptions.MeshError):
                    mesh.cancel(task)


def _chain(steps: Sequence[Map]) -> Any:
    """Store the steps inside a function, so that arrays which they captured arrive writable."""
    prepares = [step.prepare for step in steps]
    return mesh.put(lambda: [prepare() for prepare in prepares])


def _name(steps: Sequence[Read | Map]) -> str:
    return " -> ".join(step.name for step in steps)


def read(source: Read, readers: list[Reader], steps: list[Map], placement: Placement) -> Stream:
    name, chain = _name([source, *steps]), _chain(steps)
    size = placement.block_bytes
    started = (
        _start(_workers.read, name, placement.place(source.options), chain, size, reader)
        for reader in readers
    )
    return _in_order(started, source.tasks or placement.width(source.options))


def tasks(inputs: Iterable[Bundle], steps: list[Map], width: int, placement: Placement) -> Stream:
    name, chain = _name(steps), _chain(steps)

    def start(bundle: Bundle) -> Any:
        options = placement.place(steps[0].options, bundle[0].node)
        arguments = chain, placement.block_bytes, *_parts.as_arguments(bundle)
        return _start(_workers.transform, name, options, *arguments)

    return _in_order(map(start, filter(None, inputs)), width)


class _Pool:
    """A stage's actors. Only those that are up get work, so one that fits nowhere delays none."""

    def __init__(self, steps: list[Map], compute: ActorPoolStrategy, placement: Placement) -> None:
        restarts = dict.fromkeys(("max_restarts", "max_task_retries"), _limits.ACTOR_RESTARTS)
        self._options = restarts | dict(steps[0].options)
        self._chain = _chain(steps)
        self._placement = placement
        self._most = compute.max_size or placement.width(self._options)
        self._depth = compute.max_tasks_in_flight_per_actor or _limits.CALLS_PER_ACTOR
        self._actors: list[Any] = []
        self._starting: dict[Any, int] = {}
        self.load: Counter[int] = Counter()

    def grow(self) -> None:
        actor = _remote(_workers.Transformer).options(**self._placement.place(self._options))
        self._actors.append(actor.remote(self._chain, self._placement.block_bytes))
        self._starting[self._actors[-1].ready.remote()] = len(self._actors) - 1

    def _admit(self, wanted: int, timeout: float | None) -> None:
        if self._starting:
            for ref in mesh.wait(list(self._starting), num_returns=wanted, timeout=timeout)[0]:
                mesh.get(ref)
                self.load[self._starting.pop(ref)] = 0

    def free(self) -> int | None:
        """Return the least busy actor, or None if all are full."""
        if not self.load:
            self._admit(1, None)
            self._admit(len(self._starting), _limits.POOL_START_S)
        self._admit(len(self._starting), 0)
        index = min(self.load, key=self.load.__getitem__)
        if self.load[index] < self._depth:
            return index
        if not self._starting and len(self._actors) < self._most:
            self.grow()
        return None

    def start(self, index: int, bundle: Bundle) -> Any:
        self.load[index] += 1
        return self._actors[index].transform.options(**_PAUSE).remote(*_parts.as_arguments(bundle))

    def close(self) -> None:
        if mesh.is_initialized():
            for actor in self._actors:
                mesh.kill(actor)


def actors(
    inputs: Iterable[Bundle], steps: list[Map], compute: ActorPoolStrategy, placement: Placement
) -> Stream:
    pool = _Pool(steps, compute, placement)
    running: deque[tuple[int, Any]] = deque()

    def oldest() -> Iterator[Bundle]:
        index, call = running.popleft()
        yield from _outputs(call)
        pool.load[index] -= 1

    try:
        for _ in range(compute.initial_size):
            pool.grow()
        for bundle in filter(None, inputs):
            while (index := pool.free()) is None:
                yield from oldest()
            running.append((index, pool.start(index, bundle)))
        while running:
            yield from oldest()
    finally:
        pool.close()


def shuffle(inputs: Iterable[Bundle], step: Shuffle, placement: Placement) -> Stream:
    """Scatter rows at random, then permute what each task gathers: every order is as likely."""
    parts = _parts.flatten(inputs)
    if not _parts.count(parts):
        yield from filter(None, [parts])
        return
    seed = secrets.randbits(64) if step.seed is None else step.seed
    task_bytes = placement.block_bytes * _limits.BLOCKS_PER_SHUFFLE_TASK
    needed = -(-sum(part.size_bytes for part in parts) // task_bytes)
    ways = min(max(needed, min(len(parts), placement.cpus)), _parts.count(parts))
    width = placement.width(step.options)
    scattered: list[list[Any]] = []
    for index, bundle in enumerate(_parts.evenly(parts, ways)):
        if index >= width:
            mesh.wait(scattered[index - width][:1], fetch_local=False)
        options = placement.place(step.options, bundle[0].node)
        task = _remote(_workers.scatter).options(num_returns=ways, **options)
        pieces = task.remote((seed, 0, index), ways, *_parts.as_arguments(bundle))
        scattered.append(pieces if ways > 1 else [pieces])
    del parts

    def gather(index: int) -> Any:
        pieces = [row.pop() for row in scattered]
        arguments = (seed, 1, index), placement.block_bytes, *pieces
        return _start(_workers.gather, "random_shuffle", placement.place(step.options), *arguments)

    yield from _in_order(map(gather, range(ways)), width)

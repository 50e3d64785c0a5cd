"""Results in the order in which they finish."""

from collections.abc import Iterable, Iterator
from typing import Any

import mesh

__all__ = ["as_completed", "map_unordered"]


def as_completed(
    refs: Iterable[Any], *, chunk_size: int = 10, yield_obj_refs: bool = False, **kwargs: Any
) -> Iterator[Any]:
    """Yield the values of `refs`, or with `yield_obj_refs` the refs, as they become ready.

    They come `chunk_size` at a time. Other keywords go to `mesh.wait`.
    """
    _check_positive("chunk_size", chunk_size)
    pending = list(refs)
    while pending:
        ready, pending = mesh.wait(pending, num_returns=min(chunk_size, len(pending)), **kwargs)
        yield from ready if yield_obj_refs else mesh.get(ready)


def map_unordered(
    fn: Any,
    items: Iterable[Any],
    *,
    backpressure_size: int | None = 100,
    chunk_size: int = 10,
    yield_obj_refs: bool = False,
    **kwargs: Any,
) -> Iterator[Any]:
    """Run the remote function `fn` on each item, and yield results as `as_completed` does.

    At most `backpressure_size` tasks are unfinished at a time. None means no limit.
    """
    _check_positive("chunk_size", chunk_size)
    if backpressure_size is not None:
        _check_positive("backpressure_size", backpressure_size)
    pending: list[Any] = []
    for item in items:
        while backpressure_size is not None and len(pending) >= backpressure_size:
            ready, pending = mesh.wait(pending, num_returns=min(chunk_size, len(pending)), **kwargs)
            yield from ready if yield_obj_refs else mesh.get(ready)
        pending.append(fn.remote(item))
    yield from as_completed(pending, chunk_size=chunk_size, yield_obj_refs=yield_obj_refs, **kwargs)


def _check_positive(name: str, value: int) -> None:
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}.")

"""Classes that travel by value, such as those of a script or a notebook.

cloudpickle keeps their identity, but sets all their attributes anew on every load, which reverts
the live class. Here a class is filled once.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from mesh._serialization.trip import Trip

_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_filled: weakref.WeakSet[type] = weakref.WeakSet()


def reduce_class(cls: type, trip: Trip) -> Any:
    reduced = trip.reduce_definition(cls)
    if reduced is NotImplemented or len(reduced) < 6:
        return reduced
    make, arguments, state, _, _, fill = reduced
    key = arguments[-2]
    _classes[key] = cls
    _filled.add(cls)
    return _find_or_make, (key, make, arguments), (fill, state), None, None, _fill_once


def _find_or_make(key: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    cls = _classes.get(key)
    if cls is None:
        cls = _classes[key] = make(*arguments)
    return cls


def _fill_once(cls: type, filling: tuple[Callable[[type, Any], object], Any]) -> None:
    if cls not in _filled:
        fill, state = filling
        fill(cls, state)
        _filled.add(cls)

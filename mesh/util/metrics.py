"""Counters, gauges and histograms of your own, which Prometheus reads from the dashboard."""

import itertools
import math
import numbers
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any, Self

from mesh import _metrics

__all__ = ["Counter", "Gauge", "Histogram", "Metric"]

_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
_TAG_KEY = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_BOUNDARIES = 256  # Of one histogram: each is a series in Prometheus. More are refused.
_Tags = Mapping[str, str] | None


class Metric:
    """What the three kinds share. A metric can be pickled, and used from any thread."""

    _kind: str
    _bounds: tuple[float, ...] = ()

    def __init__(
        self, name: str, description: str = "", tag_keys: tuple[str, ...] | None = None
    ) -> None:
        if not isinstance(name, str) or not isinstance(description, str):
            raise TypeError("A metric's name and description must be strings.")
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"{name!r} cannot name a metric: use letters, digits, '_' and ':', and do not "
                "start with a digit."
            )
        self._name, self._description = name, description
        self._tag_keys = _checked_keys(tag_keys, self._kind)
        self._default_tags: dict[str, str] = {}
        self._bind()

    def _bind(self) -> None:
        self._family = _metrics.family(
            self._kind, self._name, self._description, self._tag_keys, self._bounds
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_family"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._bind()

    @property
    def info(self) -> dict[str, Any]:
        return {
            "name": self._name,
            "description": self._description,
            "tag_keys": self._tag_keys,
            "default_tags": self._default_tags,
        }

    def set_default_tags(self, default_tags: Mapping[str, str]) -> Self:
        """Set the values of those tags that a record leaves out."""
        self._check(default_tags)
        self._default_tags = dict(default_tags)
        return self

    def _check(self, tags: Mapping[str, str]) -> None:
        for key, value in tags.items():
            if key not in self._tag_keys:
                raise ValueError(
                    f"Unrecognized tag key {key!r}: {self._name!r} has {self._tag_keys}."
                )
            if not isinstance(value, str):
                raise TypeError(f"Tag values must be str, and {key!r} is {type(value).__name__}.")

    def _cell(self, value: Any, tags: _Tags) -> _metrics.Cell:
        if type(value) not in (int, float) and not isinstance(value, numbers.Real):
            raise TypeError(f"A metric's value must be int or float, not {type(value).__name__}.")
        known = self._default_tags
        if tags:
            self._check(tags)
            known = {**known, **tags}
        if len(known) < len(self._tag_keys):
            missing = ", ".join(key for key in self._tag_keys if key not in known)
            raise ValueError(f"Missing value for tag key(s): {missing}.")
        _metrics.start_reporting()
        return self._family[tuple(map(known.__getitem__, self._tag_keys))]


class Counter(Metric):
    """A total that only grows. Prometheus sees it as `mesh_NAME_total`."""

    _kind = _metrics.COUNTER

    def inc(self, value: float = 1.0, tags: _Tags = None) -> None:
        if isinstance(value, float | int | numbers.Real) and not 0 < value < math.inf:
            raise ValueError(f"A counter's value must be >0 and finite, not {value}.")
        cell = self._cell(value, tags)
        with self._family.lock:
            cell[0] += float(value)


class Gauge(Metric):
    """The last value that each process has set, for as long as that process lives."""

    _kind = _metrics.GAUGE

    def set(self, value: float | None, tags: _Tags = None) -> None:
        """None changes nothing."""
        if value is not None:
            self._cell(value, tags)[0] = float(value)


class Histogram(Metric):
    """Counts values by bucket. Each of `boundaries` is the greatest value of one."""

    _kind = _metrics.HISTOGRAM

    def __init__(
        self,
        name: str,
        description: str = "",
        boundaries: Sequence[float] | None = None,
        tag_keys: tuple[str, ...] | None = None,
    ) -> None:
        self.boundaries = [] if boundaries is None else list(boundaries)
        self._bounds = bounds = tuple(map(float, self.boundaries))
        if not 0 < len(bounds) <= _BOUNDARIES:
            raise ValueError(
                f"A Histogram needs from 1 to {_BOUNDARIES} boundaries, such as [0.1, 1, 10]."
            )
        if not all(low < high for low, high in itertools.pairwise((0, *bounds, math.inf))):
            raise ValueError(
                f"A Histogram's boundaries must be positive, finite and rising: {self.boundaries}."
            )
        super().__init__(name, description, tag_keys)

    @property
    def info(self) -> dict[str, Any]:
        return {**super().info, "boundaries": self.boundaries}

    def observe(self, value: float, tags: _Tags = None) -> None:
        if isinstance(value, float | int | numbers.Real) and not math.isfinite(value):
            raise ValueError(f"A histogram's value must be finite, not {value}.")
        cell = self._cell(value, tags)
        with self._family.lock:
            cell[bisect_left(self._bounds, value)] += 1
            cell[-1] += float(value)


def _checked_keys(keys: Any, kind: str) -> tuple[str, ...]:
    keys = () if keys is None else keys
    if not isinstance(keys, tuple):
        raise TypeError(f"tag_keys must be a tuple, such as ('model',), not {type(keys).__name__}.")
    for key in keys:
        if not isinstance(key, str):
            raise TypeError(f"Tag keys must be str, not {type(key).__name__}.")
        if not _TAG_KEY.fullmatch(key) or (key == "le" and kind == _metrics.HISTOGRAM):
            raise ValueError(
                f"{key!r} cannot be a tag key: use letters, digits and '_', and do not start with "
                "a digit or '__'. A histogram keeps 'le' for its buckets."
            )
    if len(set(keys)) < len(keys):
        raise ValueError(f"tag_keys names a key twice: {keys}.")
    return keys

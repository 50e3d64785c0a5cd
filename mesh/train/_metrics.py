"""Reported metrics in the forms in which they are stored, compared and shown."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

Metrics = dict[str, Any]


def plain(value: Any) -> Any:
    """Return what JSON can hold: arrays become lists, and other objects their `repr`."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else repr(value)


def flat(metrics: Mapping[str, Any], prefix: str = "") -> Metrics:
    """Return nested dicts as one, with keys such as `validation/loss`."""
    found: Metrics = {}
    for key, value in metrics.items():
        if isinstance(value, Mapping):
            found |= flat(value, f"{prefix}{key}/")
        else:
            found[f"{prefix}{key}"] = value
    return found


def score(metrics: Metrics, key: str, order: str) -> float | None:
    """Return a number that is higher for the better metrics, or None if they lack one."""
    value = flat(metrics).get(key)
    if not isinstance(value, Real):
        return None
    if math.isnan(value):
        return -math.inf
    return float(value) if order == "max" else -float(value)

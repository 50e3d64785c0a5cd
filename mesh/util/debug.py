"""Saying a thing only once."""

import time

__all__ = ["disable_log_once_globally", "enable_periodic_logging", "log_once", "reset_log_once"]

_PERIOD_S = 60.0  # With periodic logging on, every key is new again after this long.


class _Memory:
    def __init__(self) -> None:
        self.keys: set[str] = set()
        self.since = time.monotonic()
        self.disabled = False
        self.periodic = False


_memory = _Memory()


def log_once(key: str) -> bool:
    """Return True the first time that this process asks about `key`."""
    if _memory.periodic and time.monotonic() - _memory.since > _PERIOD_S:
        _memory.keys.clear()
        _memory.since = time.monotonic()
    if _memory.disabled or key in _memory.keys:
        return False
    _memory.keys.add(key)
    return True


def reset_log_once(key: str | None = None) -> None:
    """Forget `key`, or all keys."""
    if key is None:
        _memory.keys.clear()
    else:
        _memory.keys.discard(key)


def disable_log_once_globally() -> None:
    """Make `log_once` return False from now on in this process."""
    _memory.disabled = True


def enable_periodic_logging() -> None:
    """Make `log_once` forget its keys every minute."""
    _memory.periodic = True
    _memory.since = time.monotonic()

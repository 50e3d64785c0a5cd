"""Decorators for functions that peers call."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

__all__ = ["async_execution"]

_P = ParamSpec("_P")
_F = TypeVar("_F")


def async_execution(fn: Callable[_P, _F]) -> Callable[_P, _F]:
    """Mark a function that returns a future, whose value is then the answer to the call."""

    @wraps(fn)
    def marked(*args: _P.args, **kwargs: _P.kwargs) -> _F:
        return fn(*args, **kwargs)

    # torch's own mark, so that either decorator serves.
    vars(marked)["_wrapped_async_rpc_function"] = fn
    return marked

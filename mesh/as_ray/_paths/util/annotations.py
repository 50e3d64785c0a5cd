"""Ray's marks of stability, which libraries put on their own functions and classes."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

__all__ = ["Deprecated", "DeveloperAPI", "PublicAPI", "RayDeprecationWarning"]


class RayDeprecationWarning(DeprecationWarning):
    """Given by what is marked `Deprecated(warning=True)`."""


def PublicAPI(marked: Any = None, /, **details: object) -> Any:
    """Mark a function or class, with or without arguments. The mark changes nothing."""
    return PublicAPI if marked is None else marked


DeveloperAPI = PublicAPI


def Deprecated(marked: Any = None, /, *, message: str = "", warning: bool = False) -> Any:
    """Mark a function or class. With `warning`, each use of it warns."""
    if marked is None:
        return functools.partial(Deprecated, message=message, warning=warning)
    if not warning:
        return marked
    text = f"{marked.__name__} is deprecated. {message}".rstrip()
    if isinstance(marked, type):
        marked.__init__ = _warning(marked.__init__, text)  # type: ignore[misc]
        return marked
    return _warning(marked, text)


def _warning(function: Callable[..., Any], text: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def warn_and_call(*args: Any, **kwargs: Any) -> Any:
        warnings.warn(text, RayDeprecationWarning, stacklevel=2)
        return function(*args, **kwargs)

    return warn_and_call

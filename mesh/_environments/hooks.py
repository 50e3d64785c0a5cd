"""A `worker_process_setup_hook` as text: a function's dotted name, or the function pickled."""

from collections.abc import Callable
from typing import Any

_PICKLED = "pickled-v1:"


def dump(hook: str | Callable[[], Any]) -> str:
    if isinstance(hook, str):
        return hook
    import base64

    import cloudpickle

    try:
        return _PICKLED + base64.b64encode(cloudpickle.dumps(hook)).decode()
    except Exception as error:
        raise TypeError(f"The worker_process_setup_hook cannot be pickled: {error}") from error


def load(text: str) -> Any:
    import base64
    import pickle
    import pkgutil

    if text.startswith(_PICKLED):
        return pickle.loads(base64.b64decode(text.removeprefix(_PICKLED)))
    return pkgutil.resolve_name(text)

"""torch's back-end options, as far as they mean something here."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

from mesh.rpc import _limits


class BackendType(enum.Enum):
    """Accepted so that a script ports. Calls always travel on mesh's own links."""

    TENSORPIPE = "TENSORPIPE"


@dataclass(kw_only=True)
class RpcBackendOptions:
    """`rpc_timeout` is the default for calls, in seconds. 0 is no limit."""

    rpc_timeout: float = _limits.DEFAULT_TIMEOUT_S
    init_method: str = "env://"


@dataclass(kw_only=True)
class TensorPipeRpcBackendOptions(RpcBackendOptions):
    """`num_worker_threads`, if given, is how many functions this peer runs at once at most."""

    num_worker_threads: int | None = None
    device_maps: dict[str, Any] | None = None
    devices: list[Any] | None = None
    _transports: list[str] | None = None
    _channels: list[str] | None = None

    def set_device_map(self, to: str, device_map: dict[Any, Any]) -> None:
        self.device_maps = {**(self.device_maps or {}), to: device_map}

    def set_devices(self, devices: list[Any]) -> None:
        self.devices = devices


def check(backend: Any, options: Any) -> None:
    """The options may be torch's own objects."""
    if backend is not None and str(getattr(backend, "name", backend)).upper() != "TENSORPIPE":
        raise ValueError(f"mesh.rpc does not have the back end {backend!r}. Leave it out.")
    if not hasattr(options, "rpc_timeout"):
        raise TypeError(f"rpc_backend_options must be RpcBackendOptions, not {options!r}.")
    if not options.rpc_timeout >= 0:
        raise ValueError(f"rpc_timeout must be 0 or more seconds, not {options.rpc_timeout!r}.")
    if getattr(options, "device_maps", None):
        raise NotImplementedError(
            "mesh.rpc does not have device_maps. Send tensors from the CPU, and move them to a "
            "device in the function."
        )
    threads = getattr(options, "num_worker_threads", None)
    if threads is not None and threads < 1:
        raise ValueError(f"num_worker_threads must be at least 1, not {threads}.")

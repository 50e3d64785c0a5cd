"""A job's settings as one object, for `init(job_config=...)`."""

from collections.abc import Mapping
from typing import Any

__all__ = ["JobConfig"]


class JobConfig:
    def __init__(
        self,
        *,
        runtime_env: Mapping[str, Any] | None = None,
        metadata: Mapping[str, str] | None = None,
        ray_namespace: str | None = None,
        default_actor_lifetime: str = "non_detached",
        **lacking: Any,
    ) -> None:
        if default_actor_lifetime != "non_detached":
            lacking["default_actor_lifetime"] = default_actor_lifetime
        if given := [name for name, value in lacking.items() if value]:
            raise ValueError(f"mesh's JobConfig does not have {given[0]!r}.")
        self.runtime_env, self.ray_namespace = runtime_env, ray_namespace
        self.metadata = dict(metadata or {})

    def set_runtime_env(
        self, runtime_env: Mapping[str, Any] | None, validate: bool = False
    ) -> None:
        self.runtime_env = runtime_env

    def set_ray_namespace(self, ray_namespace: str) -> None:
        self.ray_namespace = ray_namespace

    def set_metadata(self, key: str, value: str) -> None:
        self.metadata[key] = value

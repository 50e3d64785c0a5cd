"""The names that `ray` has beyond those of `mesh`."""

from dataclasses import dataclass, field

from mesh import ObjectRef as ObjectID

__all__ = ["LOCAL_MODE", "SCRIPT_MODE", "WORKER_MODE", "LoggingConfig", "ObjectID"]

SCRIPT_MODE = 0
WORKER_MODE = 1
LOCAL_MODE = 2


@dataclass
class LoggingConfig:
    """Ray's settings for the `logging` module. `init` accepts them, and leaves logging alone."""

    encoding: str = "TEXT"
    log_level: int | str = "INFO"
    additional_log_standard_attrs: list[str] = field(default_factory=list)

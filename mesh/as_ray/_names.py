"""The names that `ray` has beyond those of `mesh`."""

from mesh import ObjectRef as ObjectID

__all__ = ["LOCAL_MODE", "SCRIPT_MODE", "WORKER_MODE", "ObjectID"]

SCRIPT_MODE = 0
WORKER_MODE = 1
LOCAL_MODE = 2

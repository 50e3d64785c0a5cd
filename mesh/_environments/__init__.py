"""`runtime_env` in the SDK: checked at the call, then resolved to JSON that any node can build."""

from mesh._environments.checks import check
from mesh._environments.resolution import resolve

__all__ = ["check", "resolve"]

"""What a cluster is doing and has done: Ray's state API. See `docs/observing.md`."""

from mesh.util.state.api import *  # noqa: F403
from mesh.util.state.api import __all__ as __all__

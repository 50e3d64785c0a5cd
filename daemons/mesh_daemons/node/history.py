"""What became of the tasks whose home is this node. It is bounded, and read only when asked."""

from collections import deque

from mesh._wire.tasks import Trace
from mesh._wire.values import Value

FINISHED_KEPT = 20_000  # Then the oldest is forgotten.
FAILED_KEPT = 1_000


class History:
    """Recording is on the path of every task, so it does as little as it can."""

    def __init__(self) -> None:
        self.finished: deque[tuple[Trace, bytes, int]] = deque(maxlen=FINISHED_KEPT)
        self.failed: deque[tuple[Trace, bytes, int, Value]] = deque(maxlen=FAILED_KEPT)

    def on_finished(self, trace: Trace, node: bytes, failures: int) -> None:
        """It returned on `node`, after that many failed attempts."""
        self.finished.append((trace, node, failures))

    def on_failed(self, trace: Trace, node: bytes, failures: int, error: Value) -> None:
        """It has failed for good. `node` is empty if it never ran."""
        self.failed.append((trace, node, failures, error))

"""The back ends, reductions and errors of collective groups."""

from enum import Enum, StrEnum
from typing import Protocol

from mesh.exceptions import MeshError

__all__ = [
    "Backend",
    "CollectiveError",
    "CollectiveTimeoutError",
    "MemberLostError",
    "ReduceOp",
    "Work",
]


class Backend(StrEnum):
    """What carries a group's tensors. Names are taken in either case."""

    GLOO = "GLOO"  # Ray's name for host memory. mesh's own TCP links carry it, without torch.
    TORCH_GLOO = "TORCH_GLOO"
    NCCL = "NCCL"

    @classmethod
    def _missing_(cls, value: object) -> "Backend":
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        raise ValueError(f"Unknown back end {value!r}: use 'gloo', 'torch_gloo' or 'nccl'.")


class ReduceOp(Enum):
    SUM = 0
    PRODUCT = 1
    MIN = 2
    MAX = 3


class Work(Protocol):
    """A transfer that `isend` or `irecv` began. Leave its tensor alone until `wait` returns."""

    def wait(self, timeout_s: float | None = None) -> None:
        """Return once the transfer is over, or raise its error. A timeout does not cancel it."""

    def is_completed(self) -> bool:
        """Whether `wait` would return or raise at once."""


class CollectiveError(MeshError, RuntimeError):
    """A group could not form, or its members asked for different operations or shapes."""


class MemberLostError(CollectiveError):
    """A member that the operation needs has died, left or been cut off. `rank` says which."""

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message)
        self.rank = rank


class CollectiveTimeoutError(CollectiveError, TimeoutError):
    """A member did not come in time. Unlike with `MemberLostError`, it may well be alive."""

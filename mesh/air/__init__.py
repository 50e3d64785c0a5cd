"""Older spellings of names in `mesh.train`. They are the very same objects."""

from mesh.air import session
from mesh.air.config import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from mesh.train import Checkpoint, Result

__all__ = [
    "Checkpoint",
    "CheckpointConfig",
    "FailureConfig",
    "Result",
    "RunConfig",
    "ScalingConfig",
    "session",
]

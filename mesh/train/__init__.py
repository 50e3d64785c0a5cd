"""Data-parallel training. The trainers are in `mesh.train.torch` and `mesh.train.xgboost`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mesh.train._backend import BackendConfig
from mesh.train._checkpoint import Checkpoint
from mesh.train._config import (
    TRAIN_DATASET_KEY,
    CheckpointConfig,
    DataConfig,
    FailureConfig,
    RunConfig,
    ScalingConfig,
    UserCallback,
)
from mesh.train._errors import ControllerError, TrainingFailedError, WorkerGroupError
from mesh.train._loop import (
    CheckpointConsistencyMode,
    CheckpointUploadMode,
    ReportedCheckpoint,
    ReportedCheckpointStatus,
    get_all_reported_checkpoints,
    get_checkpoint,
    get_context,
    get_dataset_shard,
    report,
)
from mesh.train._result import Result
from mesh.train.context import TrainContext

__all__ = [
    "TRAIN_DATASET_KEY",
    "BackendConfig",
    "Checkpoint",
    "CheckpointConfig",
    "CheckpointConsistencyMode",
    "CheckpointUploadMode",
    "ControllerError",
    "DataConfig",
    "FailureConfig",
    "ReportedCheckpoint",
    "ReportedCheckpointStatus",
    "Result",
    "RunConfig",
    "ScalingConfig",
    "TrainContext",
    "TrainingFailedError",
    "UserCallback",
    "WorkerGroupError",
    "get_all_reported_checkpoints",
    "get_checkpoint",
    "get_context",
    "get_dataset_shard",
    "report",
]


class _Trainer:
    """The oldest spelling, which is refused."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "mesh lacks `train.Trainer`. Use `mesh.train.torch.TorchTrainer(function, "
            "scaling_config=ScalingConfig(num_workers=...)).fit()`, with the same function."
        )


if not TYPE_CHECKING:

    def __getattr__(name):
        if name == "Trainer":
            return _Trainer
        if name in ("collective", "torch", "xgboost"):
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Another path to `mesh.train.data_parallel_trainer`."""

from mesh.train.data_parallel_trainer import DataParallelTrainer

__all__ = ["DataParallelTrainer"]

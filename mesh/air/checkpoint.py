"""The older path of `mesh.train.Checkpoint`."""

from mesh.train import Checkpoint

__all__ = ["Checkpoint"]

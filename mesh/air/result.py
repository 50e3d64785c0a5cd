"""The older path of `mesh.train.Result`."""

from mesh.train import Result

__all__ = ["Result"]

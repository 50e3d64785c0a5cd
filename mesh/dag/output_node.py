"""The node that gives a graph several results."""

from mesh.dag._calls import MultiOutputNode

__all__ = ["MultiOutputNode"]

"""What a program can ask of its cluster's autoscaler."""

from mesh.autoscaler import sdk

__all__ = ["sdk"]

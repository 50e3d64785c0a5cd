"""`multiprocessing.Pool`, with its processes spread over the cluster."""

from multiprocessing import JoinableQueue, TimeoutError

from mesh.util.multiprocessing.pool import Pool

__all__ = ["JoinableQueue", "Pool", "TimeoutError"]

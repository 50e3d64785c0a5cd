"""A back end for joblib, and so for scikit-learn.

>>> register_ray()
>>> with joblib.parallel_config("mesh", n_jobs=-1):
...     search.fit(features, labels)
"""

from collections.abc import Callable
from typing import Any

from joblib.parallel import AutoBatchingMixin, ParallelBackendBase, register_parallel_backend

import mesh
from mesh.util.multiprocessing import Pool

__all__ = ["register_mesh", "register_ray"]


def register_mesh() -> None:
    """Make the back end known to joblib, as both "mesh" and "ray"."""
    for name in ("mesh", "ray"):
        register_parallel_backend(name, _Backend)


register_ray = register_mesh


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Runs batches in a pool of `n_jobs` actors, made with the options in `ray_remote_args`."""

    supports_retrieve_callback = True

    def __init__(self, ray_remote_args: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._options = ray_remote_args
        self._pool: Pool | None = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs cannot be 0. Use -1 for all the CPUs of the cluster.")
        if n_jobs is None or n_jobs > 0:
            return n_jobs or 1
        if not mesh.is_initialized():
            mesh.init()
        return max(1, int(mesh.cluster_resources().get("CPU", 0)) + 1 + n_jobs)

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **unused: Any) -> int:
        # The other keywords tune the memory mapping of joblib's own process pools.
        self.parallel = parallel
        self._size = self.effective_n_jobs(n_jobs)
        return self._size

    def submit(self, func: Callable[[], Any], callback: Callable[[Any], None] | None = None) -> Any:
        if self._pool is None:
            self._pool = Pool(self._size, ray_remote_args=self._options)
        return self._pool.apply_async(func, callback=callback, error_callback=callback)

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, out: Any) -> Any:
        if isinstance(out, BaseException):  # A batch that succeeds gives a list.
            raise out
        return out

    def terminate(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.terminate()
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self.terminate()

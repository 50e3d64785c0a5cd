"""Carries the redirect into child processes: `mesh.as_ray` puts this folder on PYTHONPATH.

Any Python that a program starts runs this, including an old one, or one without mesh.
"""

import os
import sys


class _NoRay:
    """Keeps a Python that lacks mesh from running Ray in silence."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "ray":
            raise ModuleNotFoundError(
                f"mesh stands in for Ray here, but is not installed for {sys.executable}", name=name
            )


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    try:
        import mesh.as_ray  # noqa: F401
    except ImportError:
        sys.meta_path.insert(0, _NoRay())

    # This file hides any other of its name, which must still run.
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    _start()

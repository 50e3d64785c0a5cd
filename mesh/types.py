"""Names for annotations."""

from mesh._core.refs import ObjectRef

__all__ = ["ObjectRef"]

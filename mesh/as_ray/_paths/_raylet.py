"""Stands for `ray._raylet`, where Ray defines its refs."""

from mesh import ObjectRef, ObjectRefGenerator

__all__ = ["ObjectRef", "ObjectRefGenerator", "StreamingObjectRefGenerator"]

StreamingObjectRefGenerator = ObjectRefGenerator

"""Your own way to serialize a class."""

from mesh._lowlevel import deregister_serializer, register_serializer

__all__ = ["deregister_serializer", "register_serializer"]

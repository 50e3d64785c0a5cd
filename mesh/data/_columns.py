"""Columns between Python, numpy and Arrow.

Arrays of one shape are Arrow's fixed-shape tensors. What Arrow has no type for is pickled, value
by value, under an extension type that is never registered: no file can make a reader unpickle.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa

NOT_ARROW = (pa.ArrowException, OverflowError, TypeError, ValueError)


class ObjectType(pa.ExtensionType):  # type: ignore[misc]
    """A column of pickled Python objects."""

    def __init__(self) -> None:
        super().__init__(pa.large_binary(), "mesh.object.v1")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: Any, serialized: bytes) -> ObjectType:
        return cls()


def is_special(kind: Any) -> bool:
    """Say whether Arrow's own conversions would misread this type."""
    return isinstance(kind, ObjectType | pa.FixedShapeTensorType)


def to_arrow(values: Any, *, nan_is_null: bool = False) -> Any:
    """Return an Arrow array for a list, an array, a tensor or a series."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    values = _as_numpy(values)
    if isinstance(values, np.ndarray) and values.dtype != object:
        return _from_typed(values)
    if not isinstance(values, Sequence | np.ndarray):
        values = np.asarray(values)
        return to_arrow(values, nan_is_null=True)
    items = [_as_numpy(value) for value in values]
    if any(isinstance(item, np.ndarray) for item in items):
        return _from_arrays(items)
    try:
        return pa.array(items, from_pandas=nan_is_null)
    except NOT_ARROW:
        return _pickled(items)


def _as_numpy(value: Any) -> Any:
    if type(value).__module__.startswith("torch") and hasattr(value, "numpy"):
        value = value.numpy(force=True)
    return value[()] if isinstance(value, np.ndarray) and not value.ndim else value


def _from_typed(array: Any) -> Any:
    try:
        if array.ndim == 1:
            return pa.array(array)
        if size := math.prod(array.shape[1:]):
            flat = pa.array(array.reshape(-1))
            kind = pa.fixed_shape_tensor(flat.type, array.shape[1:])
            storage = pa.FixedSizeListArray.from_arrays(flat, size)
            return pa.ExtensionArray.from_storage(kind, storage)
    except NOT_ARROW:
        pass
    return _pickled(list(array))


def _from_arrays(items: list[Any]) -> Any:
    alike = all(isinstance(item, np.ndarray) and item.dtype != object for item in items)
    if alike and len({item.shape for item in items}) == 1:
        return _from_typed(np.stack(items))
    return _pickled(items)


def _pickled(items: list[Any]) -> Any:
    storage = pa.array([cloudpickle.dumps(item) for item in items], pa.large_binary())
    return pa.ExtensionArray.from_storage(ObjectType(), storage)


def to_numpy(column: Any) -> Any:
    """Return a chunked column as one array, which may be a read-only view of it."""
    kind = column.type
    if isinstance(kind, pa.FixedShapeTensorType) and not column.null_count:
        return _tensors(column)
    if is_special(kind):
        return np.fromiter(to_list(column), object, len(column))
    if pa.types.is_dictionary(kind):
        column = column.cast(kind.value_type)
    return column.to_numpy()


def _tensors(column: Any) -> Any:
    kind = column.type
    flat = pa.chunked_array([chunk.storage.flatten() for chunk in column.chunks], kind.value_type)
    tensors = flat.to_numpy().reshape(-1, *kind.shape)
    if kind.permutation:
        return tensors.transpose(0, *(axis + 1 for axis in kind.permutation))
    return tensors


def to_list(column: Any) -> list[Any]:
    """Return a chunked column's values as Python objects, with tensors as writable arrays."""
    if isinstance(column.type, ObjectType):
        return [data and pickle.loads(data) for data in column.to_pylist()]
    if not isinstance(column.type, pa.FixedShapeTensorType):
        return column.to_pylist()  # type: ignore[no-any-return]
    present = iter(_tensors(column).copy())
    return [next(present) if valid else None for valid in column.is_valid().to_pylist()]

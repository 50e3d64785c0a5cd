"""A user's array or tensor as flat host memory: the same memory where possible, else a copy."""

import sys
from typing import Any

import numpy as np


def check(tensor: Any, *, written: bool) -> None:
    if is_torch(tensor):
        return
    if not isinstance(tensor, np.ndarray):
        kind = type(tensor).__name__
        raise TypeError(f"A collective operation takes numpy arrays or torch tensors, not {kind}.")
    if tensor.dtype.kind not in "biufc":
        raise TypeError(f"A collective operation takes arrays of numbers, not of {tensor.dtype}.")
    if written and not tensor.flags.writeable:
        raise ValueError(
            "The result goes into this array, which is read-only, as arrays from the object store "
            "are. Pass `array.copy()`."
        )


def is_torch(tensor: Any) -> bool:
    return "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor)


def describe(tensor: Any) -> str:
    """The type and count of the elements, on which members must agree."""
    if is_torch(tensor):
        return f"{tensor.numel()} x {str(tensor.dtype).removeprefix('torch.')}"
    return f"{tensor.size} x {tensor.dtype}"


class Flat:
    """`array` has the tensor's elements in C order. After changing it, call `write_back`."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        if is_torch(tensor):
            host = tensor.detach().resolve_conj().cpu()
            if host.dtype == sys.modules["torch"].bfloat16:  # numpy has no such type.
                host = host.float()
            shaped = host.contiguous().numpy()
            self._copied = shaped.ctypes.data != tensor.data_ptr()
        else:
            shaped = np.asarray(tensor, order="C")
            self._copied = not tensor.flags.c_contiguous
        self.array: Any = shaped.reshape(-1)

    def write_back(self) -> None:
        if not self._copied:
            return
        shaped = self.array.reshape(tuple(self._tensor.shape))
        if is_torch(self._tensor):
            self._tensor.detach().copy_(sys.modules["torch"].from_numpy(shaped))
        else:
            self._tensor[...] = shaped

"""Where an array's entries lie, and who else can reach them."""

import math
import sys
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device

from diffqr.ops import Array


def strided(x: Array) -> Any:
    """`x` with NumPy's `strides` and `flags`, or None if its library does not show them."""
    if hasattr(x, "strides"):
        return x
    try:
        return np.from_dlpack(x)
    except (BufferError, RuntimeError, TypeError, ValueError):
        return None


def nbytes(x: Array) -> int:
    """The size of a copy of `x`."""
    return x.nbytes if hasattr(x, "nbytes") else math.prod(x.shape) * 8


def duplicate(x: Array) -> Array:
    """A copy of `x`, with its axes in the same order in memory. A scalar becomes an array."""
    if isinstance(x, (np.ndarray, np.generic)):
        return np.array(x)
    return array_namespace(x).asarray(x, copy=True, device=device(x))


def is_view(y: Array, x: Array) -> bool:
    """Whether `y`, which a function has made from `x`, lies in the memory of `x`."""
    if isinstance(y, np.generic) or isinstance(x, np.generic):
        return False
    if (base := getattr(y, "base", None)) is not None and (
        base is x or base is getattr(x, "base", None)
    ):
        return True
    a, b = strided(y), strided(x)
    if a is None or b is None:
        return True
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return isinstance(a, np.ndarray) == isinstance(b, np.ndarray) and np.may_share_memory(a, b)
    return a.data.mem is b.data.mem


def is_row_major(x: Array) -> bool:
    """Whether `x` has no gaps, and its last axis runs fastest."""
    a = strided(x)
    return a is None or a.flags.c_contiguous


def same_strides(x: Array, y: Array) -> bool:
    """Whether two arrays of one shape and dtype have the same views."""
    return getattr(strided(x), "strides", None) == getattr(strided(y), "strides", None)


def axis_order(x: Array) -> tuple[int, ...] | None:
    """The axes from slowest to fastest, or None if `x` has gaps, overlaps or runs backwards."""
    if is_row_major(x):
        return tuple(range(x.ndim))
    a = strided(x)
    order = tuple(sorted(range(a.ndim), key=lambda axis: -a.strides[axis]))
    return order if a.transpose(order).flags.c_contiguous else None


class Anchor:
    """Holds an array for its aliases, and lives for as long as any of them or of their views."""

    __slots__ = ("__array_interface__", "__weakref__", "array")

    def __init__(self, array: Array) -> None:
        self.array = array

    def alias(self, *, writable: bool = True) -> Array:
        """Another array in the same memory. Only NumPy's can be read-only."""
        x = self.array
        if isinstance(x, np.ndarray):
            self.__array_interface__ = x.__array_interface__
            out = np.asarray(self).view(x.dtype)
            if not writable:
                out.flags.writeable = False
            return out
        if not hasattr(x, "strides") or not x.size:
            return x[...]
        import cupy

        whole = x.data.mem
        memory = cupy.cuda.UnownedMemory(whole.ptr, whole.size, self, x.data.device_id)
        start = cupy.cuda.MemoryPointer(memory, x.data.ptr - whole.ptr)
        return cupy.ndarray(x.shape, x.dtype, start, x.strides)

    def is_alone(self) -> bool:
        """Whether the array can be reached through this anchor only."""
        # As in NumPy's resize. Each count includes the reference that getrefcount is given.
        if sys.getrefcount(self.array) > 2:
            return False
        if getattr(self.array, "base", None) is None:
            return True
        if sys.getrefcount(self.array.base) > 2:
            return False
        return type(self.array.base) is type(self.array) and self.array.base.base is None

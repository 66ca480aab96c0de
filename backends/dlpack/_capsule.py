"""Reading a DLPack capsule before a consumer does, since some abort on what they dislike."""

import ctypes
from typing import Any

Place = tuple[int, int]
"""A DLPack device: its type and its index."""

CPU, CUDA, ROCM = 1, 2, 10
HOST: Place = (CPU, 0)
UINT, BFLOAT = 1, 4

_KINDS = {0: "int", UINT: "uint", 2: "float", BFLOAT: "bfloat", 5: "complex"}
_BOOL = 6
_PINNED, _MANAGED = (3, 11), 13
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, because the attributes of ctypes.pythonapi are shared by the process.
_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def plain_place(kind: int, index: int) -> Place:
    """The device, with pinned memory counted as the host's and managed memory as its GPU's."""
    if kind == CPU or kind in _PINNED:
        return HOST
    return (CUDA if kind == _MANAGED else int(kind), int(index))


def describe(place: Place) -> str:
    """The device as messages name it."""
    kind, index = place
    names = {CPU: "cpu", CUDA: f"cuda:{index}", ROCM: f"rocm:{index}"}
    return names.get(kind, f"DLPack device {place}")


class Header:
    """What an unconsumed capsule says of its array. Strides are in elements."""

    def __init__(self, capsule: Any) -> None:
        self.capsule = capsule
        if _is_valid(capsule, b"dltensor_versioned"):
            managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
            if managed.major != 1:
                raise BufferError(f"it uses version {managed.major} of DLPack")
            tensor, self.read_only = managed.tensor, bool(managed.flags & _READ_ONLY)
        elif _is_valid(capsule, b"dltensor"):
            tensor, self.read_only = _Tensor.from_address(_pointer(capsule, b"dltensor")), False
        else:
            raise BufferError("its __dlpack__ gave no unused DLPack capsule")
        self._tensor = tensor
        self.place = plain_place(tensor.device_type, tensor.device_id)
        self.offset: int = tensor.byte_offset
        self.address: int = (tensor.data or 0) + self.offset
        self.itemsize: int = max(tensor.bits // 8, 1)
        self.shape: list[int] = tensor.shape[: tensor.ndim]
        self.strides: list[int] | None = tensor.strides[: tensor.ndim] if tensor.strides else None

    @property
    def dtype(self) -> str | None:
        """Such as "float32", or None for a type that only the consumer can judge."""
        code = self._tensor.code
        if code == _BOOL:
            return "bool"
        return f"{_KINDS[code]}{self._tensor.bits}" if code in _KINDS else None

    def is_reversed(self) -> bool:
        """Whether a stride is negative."""
        return any(stride < 0 for stride in self.strides or ())

    def is_compact(self) -> bool:
        """Whether the elements fill one block of memory, with the axes in any order."""
        if self.strides is None or 0 in self.shape:
            return True
        expected = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return True

    def relabel(self, code: int) -> None:
        """Present the same bits as another kind of number."""
        self._tensor.code = code

    def simplify_device(self) -> None:
        """Present the device as `place`, which is all that most consumers accept."""
        self._tensor.device_type, self._tensor.device_id = self.place

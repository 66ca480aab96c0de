"""As much of CuPy as its adapter uses: NumPy's arrays, labelled with a mock device."""

import ctypes
import threading
from types import SimpleNamespace

import numpy as np

_CUDA, _MANAGED = 2, 13  # DLPack's device types
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _State(threading.local):
    device = 0
    managed = False  # as after set_allocator(malloc_managed)


state = _State()


class Device:
    def __init__(self, index):
        self.id = index

    def __eq__(self, other):
        return self.id == other.id

    def __hash__(self):
        return self.id

    def __enter__(self):
        self._previous, state.device = state.device, self.id

    def __exit__(self, *error):
        state.device = self._previous


class ndarray(np.ndarray):
    def __array_finalize__(self, source):
        is_view = isinstance(source, ndarray) and np.may_share_memory(self, source)
        kind = _MANAGED if state.managed else _CUDA
        self._place = source._place if is_view else (kind, state.device)

    @property
    def device(self):
        return Device(self._place[1])

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data, device_id=self._place[1])

    def __dlpack__(self, stream=None):
        capsule = super().__dlpack__()
        # In a DLTensor, the device follows the pointer to the data.
        (ctypes.c_int * 2).from_address(_pointer(capsule, b"dltensor") + 8)[:] = self._place
        return capsule


def asarray(a):
    return a if isinstance(a, ndarray) else np.array(a).view(ndarray)


def empty(shape, dtype):
    return np.empty(shape, dtype).view(ndarray)


linalg = np.linalg
cuda = SimpleNamespace(
    Device=Device,
    get_current_stream=lambda: SimpleNamespace(ptr=0),
    runtime=SimpleNamespace(is_hip=False, getDevice=lambda: state.device),
)

"""A mock CUDA driver with two devices. It loads NVRTC's real cubins, and emulates their launches.

A process keeps the first driver that it has loaded, so each test of this one takes a new process.
"""

import ctypes
import importlib
import sys
from pathlib import Path

import array_api_compat.numpy

from diffqr.backends import register_backend
from diffqr.core.cuda._target import CudaTarget
from tests.support.driver import cupy
from tests.support.emulator import Emulator, build_library


class Driver:
    """The globals of libcuda.cc, as items."""

    def __init__(self, library):
        self._library = library

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self._library, name).value

    def __setitem__(self, name, value):
        ctypes.c_int.in_dll(self._library, name).value = value


def install(**settings):
    """Become this process's libcuda.so.1, and let ``import cupy`` give arrays on its devices."""
    source = (Path(__file__).parent / "libcuda.cc").read_text()
    library = ctypes.CDLL(build_library(source, "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"))
    emulator, load = Emulator(), CudaTarget.load

    def load_and_emulate(target, kernel, built):
        function = load(target, kernel, built)
        assert kernel.symbol.encode() in built
        body = emulator.load(kernel, emulator.build(kernel))
        library.provide(kernel.symbol.encode(), ctypes.c_void_p(body))
        return function

    CudaTarget.load = load_and_emulate
    sys.modules.update({"cupy": cupy, "array_api_compat.cupy": array_api_compat.numpy})
    # Its arrays would pass for NumPy's.
    register_backend(cupy.ndarray, importlib.import_module("diffqr.backends._cupy").BACKEND)
    driver = Driver(library)
    for name, value in settings.items():
        driver[name] = value
    return driver

"""Compiles kernels with NVRTC. That needs no GPU."""

import ctypes
import functools
import importlib.util

from diffqr.core.runtime._cache import cached
from diffqr.core.runtime._kernel import Kernel, source_digest, source_dir
from diffqr.core.runtime._target import CoreUnavailable

_compiled: list[Kernel] = []
REMEDY = "Install diffqr's extra for your driver: cuda12 or cuda13."


def compile_count() -> int:
    """How many kernels this process has compiled, rather than read from the cache."""
    return len(_compiled)


def nvidia_library(name: str) -> str:
    """Load one of the toolkit's libraries, and return its path."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return str(load_nvidia_dynamic_lib(name).abs_path)
    except (ImportError, RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise CoreUnavailable(f"lib{name} did not load ({cause}). {REMEDY}") from error


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    """Raises CoreUnavailable unless kernels can be compiled. It does not import cuda-core."""
    library = ctypes.CDLL(nvidia_library("nvrtc"))
    if importlib.util.find_spec("cuda.core") is None:
        raise CoreUnavailable(f"cuda-core is not installed. {REMEDY}")
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def compile_kernel(kernel: Kernel, arch: str) -> bytes:
    """Machine code for `arch`, such as "sm_90", from the disk cache if it is there."""
    key = f"{source_digest(kernel.header)} nvrtc{nvrtc_version()} {arch}\n{kernel.source}"
    return cached(key, lambda: _compile(kernel, arch))


def _compile(kernel: Kernel, arch: str) -> bytes:
    from cuda.core import Program, ProgramOptions

    options = ProgramOptions(
        arch=arch,
        std="c++17",
        include_path=str(source_dir()),
        device_as_default_execution_space=True,
    )
    image = bytes(Program(kernel.source, "c++", options).compile("cubin").code)
    _compiled.append(kernel)
    return image

"""Compiles kernels, behind the disk cache. That needs no GPU."""

import os

from diffqr.core.runtime import _nvrtc
from diffqr.core.runtime._cache import cached
from diffqr.core.runtime._kernel import Kernel, source_digest, source_dir
from diffqr.core.runtime._target import CoreUnavailable

_OPTIONS = (b"--std=c++17", b"--device-as-default-execution-space")

_compiled: list[Kernel] = []


def compile_count() -> int:
    """How many kernels this process has compiled for want of an entry in the cache."""
    return len(_compiled)


def architecture(major: int, minor: int) -> str:
    """What to compile for, given a device's compute capability."""
    if (major, minor) == (9, 0):
        return "sm_90a"  # which adds wgmma
    # A device runs the code of earlier minor revisions, so it may be newer than NVRTC.
    known = [b for a, b in _nvrtc.capabilities() if a == major and b <= minor]
    if not known:
        raise CoreUnavailable(
            "NVRTC {}.{} does not know sm_{}{}. ".format(*_nvrtc.version(), major, minor)
            + "Install diffqr's extra cuda13, and a framework that is built for CUDA 13."
        )
    return f"sm_{major}{max(known)}"


def compile_kernel(kernel: Kernel, arch: str) -> bytes:
    """Machine code for `arch`, such as "sm_90a", from the disk cache if it is there."""

    def make() -> bytes:
        image = compile_afresh(kernel, arch)
        _compiled.append(kernel)
        return image

    try:
        digest = source_digest(kernel.header)
    except OSError as error:
        raise CoreUnavailable(
            f"the kernels' source cannot be read ({error}). Reinstall diffqr with pip."
        ) from error
    return cached(f"{digest} nvrtc{_nvrtc.version()} {arch} {_OPTIONS}\n{kernel.source}", make)


def compile_afresh(kernel: Kernel, arch: str) -> bytes:
    """Machine code for `arch`, from NVRTC itself."""
    options = *_OPTIONS, f"--gpu-architecture={arch}".encode(), b"-I" + os.fsencode(source_dir())
    return _nvrtc.compile_source(kernel.name, kernel.source, options)

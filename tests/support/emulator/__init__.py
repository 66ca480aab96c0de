"""Runs the real CUDA kernels on the host, through the real planner and launcher."""

import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
from pathlib import Path

from diffqr import core
from diffqr.core.cuda import maps
from diffqr.core.runtime._kernel import source_digest, source_dir

HERE = Path(__file__).parent
HOPPER = core.Limits(multiprocessors=132, shared_bytes=227 * 1024, cluster=8, warpgroups=True)
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-march=native", "-fno-strict-aliasing", "-w"]


@functools.cache
def build_dir():
    own = b"".join(p.read_bytes() for p in sorted(HERE.iterdir()) if p.is_file())
    digest = hashlib.sha256(own).hexdigest()[:16]
    folder = HERE.parents[2] / "build" / "emulator" / digest
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def build_library(source, *flags):
    """Compile once, however many test processes ask."""
    path = build_dir() / f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.so"
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            partial = path.with_suffix(".partial")
            command = [os.environ.get("CXX", "g++"), *FLAGS, *flags, f"-I{HERE}", "-o", partial]
            done = subprocess.run(
                [*command, "-xc++", "-"], input=source, text=True, capture_output=True
            )
            if done.returncode:
                raise RuntimeError(f"the emulator could not build\n{source}\n{done.stderr}")
            partial.replace(path)
    return str(path)


@functools.cache
def runtime():
    path = build_library('#include "runtime.cc"\n#include "blas.cc"\n', "-O2")
    ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)
    return path


class Emulator(core.Target):
    description = "CUDA kernels, emulated on the host"
    automatic = False
    kind = "cuda"
    gather = staticmethod(maps.gather)

    def __init__(self, limits=HOPPER):
        super().__init__()
        self.limits = limits

    def build(self, kernel):
        # Hidden symbols keep each kernel's templates to itself; the runtime's must stay visible.
        prelude = '#pragma GCC visibility push(default)\n#include "device.h"\n'
        prelude += "#pragma GCC visibility pop\n"
        flags = "-fvisibility=hidden", f"-I{source_dir()}"
        # Most of a run is spent in the runtime, which brings the standard libraries too.
        flags += "-Og", "-nostdlib", "-pipe", "-fno-exceptions", "-fno-asynchronous-unwind-tables"
        # A misaligned access is a fault on the device, so it is one here.
        flags += "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"
        prelude += f"// {source_digest(kernel.header)}\n"
        return build_library(prelude + kernel.source, *flags)

    def load(self, kernel, built):
        assert kernel.shared_bytes <= self.limits.shared_bytes
        runtime()
        return ctypes.cast(ctypes.CDLL(built)[kernel.symbol], ctypes.c_void_p).value

    def blas_path(self):
        return runtime()


@functools.cache
def install():
    """Let the emulator serve host arrays under ``use_core("always")``."""
    core.set_host_target(Emulator())

"""An NVIDIA GPU as a target."""

from diffqr.core.cuda import maps
from diffqr.core.runtime._compiler import architecture, compile_kernel
from diffqr.core.runtime._kernel import Kernel
from diffqr.core.runtime._nvrtc import REMEDY, nvidia_library
from diffqr.core.runtime._nvrtc import version as nvrtc_version
from diffqr.core.runtime._target import CoreUnavailable, Limits, Target, launcher

# Values of CUdevice_attribute.
_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_BYTES, _CLUSTER_LAUNCH = 16, 75, 76, 97, 120
_PORTABLE_CLUSTER = 8  # the size that every device with clusters must support


class CudaTarget(Target):
    automatic = True

    def __init__(self, index: int) -> None:
        super().__init__()
        open_gpu = launcher().Gpu
        try:
            self.gpu = open_gpu(index)
        except RuntimeError as error:
            raise CoreUnavailable(
                f"GPU {index} cannot be used ({error}). Install an NVIDIA driver for CUDA 12 or 13."
            ) from error
        ask = self.gpu.attribute
        self.arch = f"sm_{ask(_MAJOR)}{ask(_MINOR)}"
        if ask(_MAJOR) < 8:
            raise CoreUnavailable(
                f"GPU {index} is {self.arch}, and the kernels need sm_80 or later. "
                'Use a newer GPU, or use_core("never").'
            )
        self.arch = architecture(ask(_MAJOR), ask(_MINOR))
        self.limits = Limits(
            multiprocessors=ask(_MULTIPROCESSORS),
            shared_bytes=ask(_SHARED_BYTES),
            cluster=_PORTABLE_CLUSTER if ask(_CLUSTER_LAUNCH) else 1,
        )
        major, minor = nvrtc_version()
        self.description = (
            f"CUDA device {index}: {self.arch}, {self.limits.multiprocessors} multiprocessors, "
            f"NVRTC {major}.{minor}"
        )
        self._probe()

    def _probe(self) -> None:
        """Build and load one small kernel, while a caller can still take another route."""
        try:
            self.functions([maps.map_kernel("float32", "Signs")])
        except Exception as error:  # NVRTC's errors share no public base class
            cause = str(error).partition("\n")[0]
            raise CoreUnavailable(
                f"a kernel for {self.arch} did not build or load ({cause}). {REMEDY}"
            ) from error

    def build(self, kernel: Kernel) -> bytes:
        return compile_kernel(kernel, self.arch)

    def load(self, kernel: Kernel, built: bytes) -> int:
        return self.gpu.load(built, kernel.symbol, kernel.shared_bytes)

    def blas_path(self) -> str:
        return nvidia_library("cublas")

"""The CPU as a target: kernels built into the launcher, with one matrix in each SIMD lane."""

import ctypes
from collections.abc import Iterable

from diffqr.core.cpu import steps
from diffqr.core.runtime._kernel import Kernel
from diffqr.core.runtime._target import Limits, Target, launcher


class HostTarget(Target):
    automatic = True
    kind = "cpu"
    gather = staticmethod(steps.gather)

    def __init__(self, instruction_set: str | None = None) -> None:
        """By default it takes the widest instruction set that the processor has."""
        super().__init__()
        available = dict(launcher().instruction_sets())
        self.instruction_set = instruction_set or next(iter(available))
        lane_bytes = available[self.instruction_set]
        self.limits = Limits(multiprocessors=1, shared_bytes=0, cluster=1, lane_bytes=lane_bytes)
        self.description = f"CPU kernels, {self.instruction_set}"
        self._library = ctypes.CDLL(launcher().__file__)

    def build(self, kernel: Kernel) -> int:
        name, dtype, width = kernel.name.split()
        chosen = "scalar" if width == "scalar" else self.instruction_set.lower().replace("-", "")
        table = (ctypes.c_void_p * 4).in_dll(self._library, f"diffqr_{name}_{chosen}")
        return table[launcher().Dtype[dtype].value]

    def load(self, kernel: Kernel, built: int) -> int:
        return built

    def functions(self, kernels: Iterable[Kernel]) -> dict[Kernel, int]:
        # A look-up needs no lock, which a fork could leave taken.
        return {kernel: self.build(kernel) for kernel in kernels}

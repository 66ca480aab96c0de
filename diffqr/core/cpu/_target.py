"""The CPU as a target: kernels built into the launcher, with one matrix in each SIMD lane."""

import math
from collections.abc import Iterable, Sequence

from diffqr.core.cpu import qr
from diffqr.core.runtime._kernel import ITEM_SIZE, Kernel
from diffqr.core.runtime._target import Limits, Target, launcher

# The kernels are unblocked, so they win only while their matrices stay in the cache.
_MOST_SCRATCH = 2**20  # bytes of one matrix in every lane; a common size of the L2
_SCALAR_WORK = 2**14  # m n min(m, n) for a matrix that has a vector to itself
# TSQR does more arithmetic than LAPACK, and wins only from this size; measured in torch on Zen 3.
_TREE_ROWS, _TREE_COLUMNS = 50_000, 8


class HostTarget(Target):
    automatic = True
    limits = Limits(multiprocessors=1, shared_bytes=0, cluster=1)
    recipes = qr.RECIPES

    def __init__(self, instruction_set: str | None = None) -> None:
        """By default it takes the widest instruction set that the processor has."""
        super().__init__()
        available = dict(launcher().instruction_sets())
        self.instruction_set = instruction_set or next(iter(available))
        self.lane_bytes = available[self.instruction_set]
        self.description = f"CPU kernels, {self.instruction_set}"

    def suits(
        self, name: str, dtype: str, shapes: Sequence[tuple[int, ...]], mode: str | None
    ) -> bool:
        """Whether the kernels beat LAPACK at op `name`, for inputs of these shapes.

        `mode` is that of `qr`, whose complete Q cannot be formed in chunks.
        """
        if name not in qr.FASTER:
            return False
        batch, (m, p) = math.prod(shapes[0][:-2]), shapes[0][-2:]
        if name == "qr_pullback" and qr.takes_chunks(batch, m, p, shapes[1][-1]):
            return True
        if mode in ("reduced", "r") and m >= _TREE_ROWS and p >= _TREE_COLUMNS:
            return qr.takes_chunks(batch, m, p, p)
        m, n = max((shape[-2:] for shape in shapes), key=math.prod)
        real_size = ITEM_SIZE[dtype] // (2 if "complex" in dtype else 1)
        lanes = self.lane_bytes // real_size
        if m * n * lanes * ITEM_SIZE[dtype] > _MOST_SCRATCH:
            return False
        return 2 * batch >= lanes > 2 or m * n * min(m, n) <= _SCALAR_WORK

    def build(self, kernel: Kernel) -> int:
        op, dtype, width = kernel.name.split()
        chosen = "scalar" if width == "scalar" else self.instruction_set
        return launcher().host_kernel(chosen, op, launcher().Dtype[dtype])

    def load(self, kernel: Kernel, built: int) -> int:
        return built

    def functions(self, kernels: Iterable[Kernel]) -> dict[Kernel, int]:
        # A look-up needs no lock, which a fork could leave taken.
        return {kernel: self.build(kernel) for kernel in kernels}

"""Fills the kernel cache ahead of time."""

from collections.abc import Callable, Iterable

from diffqr.core.cuda import maps
from diffqr.core.cuda.blas import gemm, substitution
from diffqr.core.cuda.qr.steps import (
    add_rows,
    column_tasks,
    householder,
    least_squares,
    pivoted,
    pullback,
)
from diffqr.core.runtime._kernel import Kernel
from diffqr.core.runtime._target import Limits, Target

_MODULES = (
    add_rows,
    column_tasks,
    gemm,
    householder,
    least_squares,
    maps,
    pivoted,
    pullback,
    substitution,
)


def every_kernel(limits: Limits, dtype: str) -> list[Kernel]:
    """All that the planner can choose from."""
    return sorted({kernel for module in _MODULES for kernel in module.kernels(limits, dtype)})


def precompile(
    target: Target, dtypes: Iterable[str], progress: Callable[[int, int], object] | None = None
) -> int:
    """Build every kernel for `dtypes`, and return their number. Reports (done, total)."""
    kernels = [kernel for dtype in dtypes for kernel in every_kernel(target.limits, dtype)]
    for done, _ in enumerate(target.build_all(kernels), 1):
        if progress:
            progress(done, len(kernels))
    return len(kernels)

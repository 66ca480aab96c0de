"""Fills the kernel cache ahead of time."""

from collections.abc import Callable, Iterable

from ._kernel import Kernel
from ._target import Limits, Target
from .steps import (
    add_rows,
    column_tasks,
    gemm,
    householder,
    least_squares,
    maps,
    pivoted,
    pullback,
    solve,
)

_MODULES = add_rows, column_tasks, gemm, householder, least_squares, maps, pivoted, pullback, solve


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

"""The pullbacks of lu_factor, lu_solve and inv. `diffqr/ops/lu/` derives the formulas."""

from collections.abc import Iterator

from diffqr.core.cuda import maps
from diffqr.core.cuda.blas import gemm
from diffqr.core.cuda.blas.triangular import solve_right, solve_triangular
from diffqr.core.cuda.lu import orders
from diffqr.core.cuda.lu.solvers import divide
from diffqr.core.runtime._kernel import ITEM_SIZE, Kernel, instance
from diffqr.core.runtime._program import Argument, Program, ceil_div, power_of_two
from diffqr.core.runtime._target import Limits
from diffqr.core.runtime._view import View

# Each kernel's matrices in shared memory, and the sizes that it serves.
_FUSED = {
    "FactorPullback": (3, (4, 8, 16, 32)),
    "SolvePullback": (5, (4, 8, 16, 32)),
    "InversePullback": (3, (4, 8, 16)),
}
_FEW_SIDES = 4  # up to which a lane for each column, or the tensor cores, would be mostly idle


def _kernel(dtype: str, name: str, size: int) -> Kernel:
    threads = max(32, 512 // size)
    shared = threads * (_FUSED[name][0] * (size + 1) * ITEM_SIZE[dtype] + 4)
    template = instance(name, dtype, size)
    return Kernel("lu/pullbacks.cuh", template, threads, shared, teams=threads // size)


def _sizes(limits: Limits, dtype: str, name: str) -> list[int]:
    sizes = (size for size in _FUSED[name][1] if size <= limits.panel)
    return [n for n in sizes if _kernel(dtype, name, n).shared_bytes <= limits.shared_bytes]


def _few_sides_kernels(dtype: str) -> tuple[Kernel, Kernel]:
    header = "lu/few_sides.cuh"
    outer = maps.map_kernel(dtype, "SplitOuter", header)
    return Kernel(header, instance("UpperTimes", dtype), 256), outer


def _whole_kernels(limits: Limits, dtype: str) -> dict[int, Kernel]:
    """For a few right-hand sides, by the size that each holds."""
    kernels, item = {}, ITEM_SIZE[dtype]
    for size, warps in (32, 1), (64, 4):
        name = instance("FewSidesPullback", dtype, size // 32, _FEW_SIDES, warps)
        shared = size * ((size + 4 * _FEW_SIDES) * item + 20) + 16
        if size <= limits.panel and shared <= limits.shared_bytes:
            kernels[size] = Kernel("lu/few_sides.cuh", name, 32 * warps, shared)
    return kernels


def kernels(limits: Limits, dtype: str) -> Iterator[Kernel]:
    yield from _whole_kernels(limits, dtype).values()
    yield from _few_sides_kernels(dtype)
    for name in _FUSED:
        yield from (_kernel(dtype, name, size) for size in _sizes(limits, dtype, name))


def _try_fused(program: Program, name: str, side: int, *arguments: Argument) -> bool:
    """Launch that kernel, if it holds matrices whose longest side is `side`."""
    size = max(power_of_two(side), 4)
    if size not in _sizes(program.limits, program.dtype, name):
        return False
    kernel = _kernel(program.dtype, name, size)
    program.launch(kernel, ceil_div(program.batch, kernel.teams), *arguments)
    return True


def lu_pullback(program: Program, lu: View, order: View, bar: View, a_bar: View) -> None:
    m, n, k = lu.rows, lu.columns, min(lu.rows, lu.columns)
    arguments = lu, bar, a_bar, order, program.batch, m, n
    if lu.empty or _try_fused(program, "FactorPullback", max(m, n), *arguments):
        return
    # The triangles of `bar` need no mask: what they add falls on the side that is dropped.
    work, triangle = program.scratch(m, n), program.scratch(k, k)
    lower, upper = work[:k, :k], a_bar[:k, :k]
    maps.unit_lower(program, triangle, lu[:k, :k])
    gemm.multiply(program, lower, triangle.H, bar[:k, :k], lower_out=n == k)
    orders.triangles(program, triangle, None, lu[:k, :k])
    gemm.multiply(program, upper, bar[:k, :k], triangle.H, lower_b=True)
    if n > k:
        gemm.multiply(program, lower, bar[:, k:], lu[:, k:].H, plus=lower, negate=True)
        maps.copy(program, work[:, k:], bar[:, k:])
    if m > k:
        gemm.multiply(program, upper, lu[k:, :].H, bar[k:, :], plus=upper, negate=True)
        maps.copy(program, work[k:, :], bar[k:, :])
    orders.triangles(program, lower, lower, upper)
    divide(program, lu[:k, :k], work[:k, :], upper=False, adjoint=True)
    solve_right(program, work[:, :k], lu[:k, :k].H, work[:, :k], upper=False)
    orders.reorder(program, a_bar, work, orders.check(program, order).inverse)


def lu_solve_pullback(
    program: Program,
    lu: View,
    order: View,
    x: View,
    x_bar: View,
    lu_bar: View,
    b_bar: View,
    *,
    adjoint: bool,
) -> None:
    n, sides = x.rows, x.columns
    if x.empty:
        return maps.copy(program, lu_bar, None)
    whole = _whole_kernels(program.limits, program.dtype)
    if sides <= _FEW_SIDES and (kernel := whole.get(power_of_two(n))):
        operands = lu, x, x_bar, lu_bar, b_bar, order
        return program.launch(kernel, program.batch, *operands, n, sides, adjoint)
    views = lu if adjoint else lu.H, x, x_bar, lu_bar, b_bar, order
    if _try_fused(
        program, "SolvePullback", max(n, sides), *views, program.batch, n, sides, adjoint
    ):
        return
    checked = orders.check(program, order)
    taken = checked.order if adjoint else checked.identity
    v, y, z = (program.scratch(n, sides) for _ in range(3))
    w = b_bar if adjoint else program.scratch(n, sides)
    orders.reorder(program, v, x, taken)
    orders.reorder(program, z, x_bar, taken)
    options = {"left": True, "adjoint": not adjoint}
    solve_triangular(program, lu, z, z, upper=not adjoint, unit_diagonal=adjoint, **options)
    solve_triangular(program, lu, z, w, upper=adjoint, unit_diagonal=not adjoint, **options)
    if not adjoint:
        orders.reorder(program, b_bar, w, checked.inverse)
    lower, upper = ((v, z), (y, w)) if adjoint else ((w, y), (z, v))
    if sides <= _FEW_SIDES:
        times, outer = _few_sides_kernels(program.dtype)
        bands = ceil_div(n, times.threads // 32)
        t = lu.H if adjoint else lu
        program.launch(times, program.batch * bands, t, v, y, n, sides, bands, adjoint)
        return maps.launch(program, outer, orders.REPEATS, lu_bar, *lower, *upper, sides)
    square = program.scratch(n, n)
    if adjoint:
        maps.unit_lower(program, square, lu)
    else:
        orders.triangles(program, square, None, lu)
    gemm.multiply(program, y, square.H if adjoint else square, v)
    gemm.multiply(program, square, lower[0], lower[1].H, negate=True, lower_out=True)
    gemm.multiply(program, lu_bar, upper[0], upper[1].H, negate=True)
    orders.triangles(program, lu_bar, square, lu_bar)


def inv_pullback(program: Program, x: View, x_bar: View, a_bar: View) -> None:
    n = x.rows
    if x.empty or _try_fused(program, "InversePullback", n, x, x_bar, a_bar, program.batch, n):
        return
    half = program.scratch(n, n)
    gemm.multiply(program, half, x_bar, x.H)
    gemm.multiply(program, a_bar, x.H, half, negate=True)

"""The guard against growth: a verdict on each matrix, and a rescue for the few that fail."""

from collections.abc import Iterator
from typing import NamedTuple

from diffqr.core.runtime._kernel import ITEM_SIZE, Kernel, instance
from diffqr.core.runtime._program import Program, ceil_div
from diffqr.core.runtime._target import Limits
from diffqr.core.runtime._view import View

HARMLESS = 5  # up to this size, no growth can reach the limit
_TILE = 32  # columns with one verdict
_RESCUE_THREADS = 32, 512  # for matrices of up to one tile, and larger
_THREADS_IN_FLIGHT = 1024  # of the rescue, on each multiprocessor


class Wanted(NamedTuple):
    """What to make of a square matrix. Each result is optional."""

    b: View | None = None  # the identity if absent
    x: View | None = None  # the solution
    lu: View | None = None  # the guarded factors
    orders: View | None = None  # of their rows and columns
    det: View | None = None  # or its sign, if there is a logarithm
    logarithm: View | None = None
    scales: bool = False  # x is multiplied by the determinant

    @property
    def sides(self) -> int:
        return self.x.columns if self.x else 0


def rows_of(orders: View | None) -> tuple[View | None, View | None]:
    return (orders[:1, :], orders[1:, :]) if orders else (None, None)


def _growth_kernel(dtype: str) -> Kernel:
    return Kernel("lu/growth.cuh", instance("Growth", dtype), 512, 1024 * min(ITEM_SIZE[dtype], 8))


def _rescue_kernel(dtype: str, threads: int) -> Kernel:
    return Kernel("lu/rescue.cuh", instance("Rescue", dtype, threads), threads, 5 * threads + 32)


def kernels(limits: Limits, dtype: str) -> Iterator[Kernel]:
    yield _growth_kernel(dtype)
    yield from (_rescue_kernel(dtype, threads) for threads in _RESCUE_THREADS)


def judge(program: Program, a: View, lu: View, columns: View) -> View:
    """A row of verdicts, in scratch. The order `columns` becomes the identity."""
    tiles = ceil_div(a.rows, _TILE)
    verdicts = program.scratch(1, tiles, "int32")
    arguments = a, lu, verdicts, columns, a.rows, tiles
    program.launch(_growth_kernel(program.dtype), program.batch * tiles, *arguments)
    return verdicts


def rescue(program: Program, a: View, wanted: Wanted, verdicts: View | None) -> None:
    """Make all that is wanted by complete pivoting: where the verdict is bad, or everywhere."""
    n, count, limits = a.rows, program.batch, program.limits
    kernel = _rescue_kernel(program.dtype, _RESCUE_THREADS[n > _TILE])
    span = ceil_div(count, limits.multiprocessors * _THREADS_IN_FLIGHT // kernel.threads)
    blocks = ceil_div(count, span)
    with program.scope():
        program.batch = blocks  # scratch is for each block
        lu = wanted.lu or program.scratch(n, n)
        orders = wanted.orders or program.scratch(2, n, "int32")
        weights = program.scratch(1, n, program.real)
        program.batch = count
        program.launch(
            kernel,
            blocks,
            *(a, wanted.b, wanted.x, lu, *rows_of(orders), weights, wanted.det, wanted.logarithm),
            *(verdicts, count, span, verdicts.columns if verdicts else 0, n, wanted.sides),
            *(bool(wanted.lu), wanted.scales),
        )

"""The CPU's recipes of LU, each of which is one kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from diffqr.core.cpu.steps import launch, suits_lanes
from diffqr.core.runtime._planner import Shape
from diffqr.core.runtime._program import Argument, Program
from diffqr.core.runtime._recipe import Recipe
from diffqr.core.runtime._target import Limits
from diffqr.core.runtime._view import View

# Measured on an EPYC with AVX-512. Within both of these bounds, a kernel with spare lanes takes
# less time than the array operations around LAPACK's calls do.
_MOST_WORK = 2**20  # thrice the multiply-adds of one matrix
_MOST_ENTRIES = 2**14
# From this many entries, even one matrix goes twice as fast in the vector instructions.
_FEWEST_ENTRIES = 144

_Orders = tuple[View | None, View | None]  # of the rows, and of the columns


def growth_limit(n: int) -> int:
    """How many times larger than a column of an n x n matrix that column of U may be.

    Hadamard's and Fourier's matrices reach n under any pivoting.
    """
    return 2 * n + 8


def _launch(program: Program, name: str, a: View, *arguments: Argument) -> None:
    in_lanes = program.batch == 1 and _FEWEST_ENTRIES <= a.rows * a.columns <= _MOST_ENTRIES
    launch(program, name, a, *arguments, count=2 if in_lanes else None)


def _rows(orders: View | None) -> _Orders:
    return (None, None) if orders is None else (orders[:1, :], orders[1:, :])


def _factor(program: Program, x: View, lu: View, p: View, q: View | None = None) -> None:
    _launch(program, "lu_factor", x, lu, p, q, program.batch, x.rows, x.columns)


def _factor_completely(program: Program, a: View, lu: View, orders: View) -> None:
    _factor(program, a, lu, orders[:1, :], orders[1:, :])


def _substitute(
    program: Program, lu: View, orders: _Orders, b: View, x: View, adjoint: bool, *outer: View
) -> None:
    y, a_bar = outer or (None, None)
    sizes = program.batch, b.rows, b.rows, b.columns
    _launch(program, "lu_substitute", lu, *orders, b, y, x, a_bar, *sizes, adjoint)


def _lu_solve(program: Program, lu: View, p: View, b: View, x: View, *, adjoint: bool) -> None:
    _substitute(program, lu, (p, None), b, x, adjoint)


def _solve_again(
    program: Program, a: View, lu: View, orders: View, b: View, x: View, *, adjoint: bool
) -> None:
    _substitute(program, lu, _rows(orders), b, x, adjoint)


def _solve_pullback(
    program: Program, a: View, lu: View, orders: View, x: View, x_bar: View, *outputs: View
) -> None:
    a_bar, b_bar = outputs
    _substitute(program, lu, _rows(orders), x_bar, b_bar, True, x, a_bar)


def _inverse_pullback(program: Program, x: View, x_bar: View, a_bar: View) -> None:
    _launch(program, "inverse_pullback", x, x_bar, a_bar, program.batch, x.rows, x.rows)


def _square(names: str) -> Callable[..., None]:
    """The kernel for square matrices, with those of its operands after the first that are named."""

    def write(program: Program, a: View, *others: View) -> None:
        views = dict(zip(names.split(), others, strict=True))
        b, n = views.get("b"), a.rows
        factors = views.get("lu"), *_rows(views.get("orders"))
        inverse = views["slope"].T if "slope" in views else views.get("inverse")
        adjugate = views["cofactors"].T if "cofactors" in views else None
        results = views.get("x"), inverse, adjugate, *map(views.get, ("sign", "logabsdet", "det"))
        sizes = program.batch, n, n, b.columns if b else 0
        _launch(program, "lu_square", a, b, *factors, *results, *sizes, growth_limit(n))

    return write


def _suits(cubes: int, limits: Limits, dtype: str, shapes: Sequence[Shape], **options: Any) -> bool:
    """For a kernel that does as much as `cubes` factorisations, and solves for any last input."""
    (m, n), sides = shapes[0][-2:], shapes[-1][-1] if len(shapes) > 1 else 0
    work = m * n * (cubes * min(m, n) + 3 * sides) * (2 if "complex" in dtype else 1)
    is_small = work <= _MOST_WORK and m * max(n, sides) <= _MOST_ENTRIES
    return is_small or suits_lanes(limits, dtype, shapes)


def _recipe(write: Callable[..., None], cubes: int) -> Recipe:
    return Recipe(write, suits=functools.partial(_suits, cubes))


COMPLETE_LU = Recipe(_factor_completely)
DET = _recipe(_square("det"), 1)
DET_COFACTORS = _recipe(_square("cofactors det"), 2)
INV = _recipe(_square("inverse"), 3)
INV_PULLBACK = Recipe(_inverse_pullback, suits=suits_lanes)
LU = _recipe(_factor, 1)
LU_SOLVE = _recipe(_lu_solve, 0)
SLOGDET = _recipe(_square("sign logabsdet"), 1)
SLOGDET_SLOPE = _recipe(_square("slope sign logabsdet"), 3)
SOLVE = _recipe(_square("b x"), 1)
SOLVE_AGAIN = _recipe(_solve_again, 0)
SOLVE_FACTORS = _recipe(_square("b lu orders x"), 1)
SOLVE_PULLBACK = _recipe(_solve_pullback, 0)

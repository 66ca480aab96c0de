"""The CPU's recipes of LU, each of which is one kernel."""

import functools
from collections.abc import Sequence
from typing import Any

from diffqr.core.cpu.steps import launch, suits_lanes
from diffqr.core.runtime._program import Program
from diffqr.core.runtime._recipe import Recipe
from diffqr.core.runtime._target import Limits
from diffqr.core.runtime._view import View

# Up to this m n min(m, n), one matrix takes less time than the passes around LAPACK's call do.
_SCALAR_WORK = 2**19


def growth_limit(n: int) -> int:
    """How many times larger than a column of an n x n matrix that column of U may be.

    Hadamard's and Fourier's matrices reach n under any pivoting.
    """
    return 2 * n + 8


def _rows(orders: View | None) -> tuple[View | None, View | None]:
    return (None, None) if orders is None else (orders[:1, :], orders[1:, :])


def _factor(program: Program, x: View, lu: View, p: View, q: View | None = None) -> None:
    launch(program, "lu_factor", x, lu, p, q, program.batch, x.rows, x.columns)


def _factor_completely(program: Program, a: View, lu: View, orders: View) -> None:
    _factor(program, a, lu, orders[:1, :], orders[1:, :])


def _substitute(
    program: Program, factors: Sequence[View | None], b: View, x: View, adjoint: bool, *outer: View
) -> None:
    y, a_bar = outer or (None, None)
    sizes = program.batch, b.rows, b.rows, b.columns
    launch(program, "lu_substitute", *factors, b, y, x, a_bar, *sizes, adjoint)


def _lu_solve(program: Program, lu: View, p: View, b: View, x: View, *, adjoint: bool) -> None:
    _substitute(program, (lu, p, None), b, x, adjoint)


def _solve_again(
    program: Program, a: View, lu: View, orders: View, b: View, x: View, *, adjoint: bool
) -> None:
    _substitute(program, (lu, *_rows(orders)), b, x, adjoint)


def _solve_pullback(
    program: Program, a: View, lu: View, orders: View, x: View, x_bar: View, *outputs: View
) -> None:
    a_bar, b_bar = outputs
    _substitute(program, (lu, *_rows(orders)), x_bar, b_bar, True, x, a_bar)


def _square(names: str, program: Program, a: View, *others: View) -> None:
    """The kernel for square matrices, given those of its operands that are named."""
    views = dict(zip(names.split(), others, strict=True))
    b, n = views.get("b"), a.rows
    factors = views.get("lu"), *_rows(views.get("orders"))
    inverse = views["slope"].T if "slope" in views else views.get("inverse")
    adjugate = views["cofactors"].T if "cofactors" in views else None
    results = views.get("x"), inverse, adjugate, *map(views.get, ("sign", "logabsdet", "det"))
    sizes = program.batch, n, n, b.columns if b else 0
    launch(program, "lu_square", a, b, *factors, *results, *sizes, growth_limit(n))


def _suits(limits: Limits, dtype: str, shapes: Sequence[tuple[int, ...]], **options: Any) -> bool:
    (m, n), width = shapes[0][-2:], max(shapes[0][-1], shapes[-1][-1])
    work = m * width * min(m, n) * (4 if "complex" in dtype else 1)
    return suits_lanes(limits, dtype, shapes) or (work <= _SCALAR_WORK and len(shapes[0]) == 2)


def _from_square(names: str) -> Recipe:
    return Recipe(functools.partial(_square, names), suits=_suits)


COMPLETE_LU = Recipe(_factor_completely)
DET = _from_square("det")
DET_COFACTORS = _from_square("cofactors det")
INV = _from_square("inverse")
LU = Recipe(_factor, suits=_suits)
LU_SOLVE = Recipe(_lu_solve, suits=_suits)
SLOGDET = _from_square("sign logabsdet")
SLOGDET_SLOPE = _from_square("slope sign logabsdet")
SOLVE = _from_square("b x")
SOLVE_AGAIN = Recipe(_solve_again, suits=_suits)
SOLVE_FACTORS = _from_square("b lu orders x")
SOLVE_PULLBACK = Recipe(_solve_pullback, suits=_suits)

"""The CPU's recipes of products and triangular solves."""

import math
from collections.abc import Sequence

from diffqr.core.cpu.steps import launch, suits_lanes
from diffqr.core.cuda.blas.triangular import as_right_solve
from diffqr.core.runtime._program import Program
from diffqr.core.runtime._recipe import Recipe
from diffqr.core.runtime._view import View

_TINY = 256  # entries of an operand


def _is_tiny(shapes: Sequence[tuple[int, ...]]) -> bool:
    return all(math.prod(shape) <= _TINY for shape in shapes)


def _solve_triangular(
    program: Program, t: View, b: View, x: View, *, unit_diagonal: bool, **options: bool
) -> None:
    x, t, b, upper = as_right_solve(x, t, b, **options)
    if upper:  # reversing both axes makes it lower
        x, t, b = x[:, ::-1], t[::-1, ::-1], b[:, ::-1]
    if not x.empty:
        launch(program, "solve", t.H, b, x, program.batch, x.rows, t.rows, unit_diagonal)


def _matmul(
    program: Program, a: View, b: View, out: View, adjoint_a: bool = False, adjoint_b: bool = False
) -> None:
    a, b = a.H if adjoint_a else a, b.H if adjoint_b else b
    launch(program, "product", a, b, out, program.batch, a.rows, a.columns, b.columns)


# BLAS multiplies as well as the kernel does, once its call is paid for.
MATMUL = Recipe(_matmul, suits=lambda limits, dtype, shapes, **options: _is_tiny(shapes))
SOLVE_TRIANGULAR = Recipe(_solve_triangular, suits=suits_lanes)

"""The CPU's recipes of the Cholesky family. Each is one kernel."""

from diffqr.core.cpu.steps import launch, suits_lanes
from diffqr.core.runtime._program import Program
from diffqr.core.runtime._recipe import Recipe
from diffqr.core.runtime._view import View


def _cholesky(program: Program, a: View, c: View, *, upper: bool) -> None:
    if not a.empty:
        views = (a.T, c.T) if upper else (a, c)
        launch(program, "cholesky", *views, program.batch, a.rows, a.rows)


def _pullback(program: Program, c: View, c_bar: View, g: View, *, upper: bool) -> None:
    if not c.empty:
        views = (c.T, c_bar.T, g.T) if upper else (c, c_bar, g)
        launch(program, "cholesky_pullback", *views, program.batch, c.rows, c.rows)


def _solve(program: Program, c: View, b: View, x: View, *, upper: bool) -> None:
    if not b.empty:
        views = c.H if upper else c, b, None, x, None
        launch(program, "cholesky_solve", *views, program.batch, b.rows, b.rows, b.columns)


def _solve_pullback(
    program: Program, c: View, b: View, x_bar: View, c_bar: View, b_bar: View, *, upper: bool
) -> None:
    if not c.empty:
        views = c.H if upper else c, b, x_bar, b_bar, c_bar.H if upper else c_bar
        launch(program, "cholesky_solve", *views, program.batch, b.rows, b.rows, b.columns)


CHOLESKY = Recipe(_cholesky, suits=suits_lanes)
PULLBACK = Recipe(_pullback, suits=suits_lanes)
SOLVE = Recipe(_solve, suits=suits_lanes)
SOLVE_PULLBACK = Recipe(_solve_pullback, suits=suits_lanes)

"""The recipes of the CPU. Each is one step, since its kernels take matrices of any size."""

from collections.abc import Callable

from .._kernel import Kernel
from .._program import Argument, Program
from .._view import View
from .triangular import as_right_solve


def _launch(program: Program, op: str, *arguments: Argument) -> None:
    width = "scalar" if program.batch == 1 else "lanes"
    program.launch(Kernel("host", f"{op} {program.dtype} {width}", 1), 1, *arguments)


def qr(program: Program, x: View, *outputs: View, mode: str, positive: bool) -> None:
    q, r = (None, outputs[0]) if mode == "r" else outputs
    sizes = program.batch, x.rows, x.columns, r.rows
    _launch(program, "factor", x, q, r, None, None, *sizes, positive)


def geqrf(program: Program, x: View, h: View, tau: View) -> None:
    sizes = program.batch, x.rows, x.columns, tau.columns
    _launch(program, "factor", x, None, None, h, tau, *sizes, False)


def qr_pullback(program: Program, q: View, r: View, *others: View | None, rtol: float) -> None:
    sizes = program.batch, q.rows, q.columns, r.columns
    _launch(program, "pullback", q, r, *others, *sizes, float(rtol))


def solve_triangular(
    program: Program, t: View, b: View, x: View, *, unit_diagonal: bool, **options: bool
) -> None:
    x, t, b, upper = as_right_solve(x, t, b, **options)
    if upper:  # reversing both axes makes it lower
        x, t, b = x[:, ::-1], t[::-1, ::-1], b[:, ::-1]
    if not x.empty:
        _launch(program, "solve", t.H, b, x, program.batch, x.rows, t.rows, unit_diagonal)


def matmul(
    program: Program, a: View, b: View, out: View, adjoint_a: bool = False, adjoint_b: bool = False
) -> None:
    a, b = a.H if adjoint_a else a, b.H if adjoint_b else b
    _launch(program, "product", a, b, out, program.batch, a.rows, a.columns, b.columns)


def gather(program: Program, out: View, source: View, axes: list[tuple[int, int]]) -> None:
    words = [word for axis in axes for word in axis]
    _launch(program, "gather", out, source, len(axes), *words)


RECIPES: dict[str, Callable[..., None]] = {
    "gather": gather,
    "geqrf": geqrf,
    "matmul": matmul,
    "qr": qr,
    "qr_pullback": qr_pullback,
    "solve_triangular": solve_triangular,
}
FASTER = {"geqrf", "qr", "qr_pullback", "solve_triangular"}
"""The ops that can beat a framework's own. BLAS multiplies as well as these kernels do."""

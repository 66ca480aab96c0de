"""QR with column pivoting: in one kernel, or as the plain QR of columns that were ordered first."""

from diffqr.core.cuda.qr.factor import qr
from diffqr.core.cuda.qr.steps import column_tasks, pivoted
from diffqr.core.runtime._program import Program
from diffqr.core.runtime._view import View


def qr_pivoted(program: Program, x: View, *outputs: View, mode: str, positive: bool) -> None:
    *factors, order = outputs
    q, r = (None, factors[0]) if mode == "r" else factors
    if pivoted.try_factor(program, x, q, r, order, positive):
        return
    with program.scope():
        _find_order(program, x, order)
    ordered = program.scratch(x.rows, x.columns)
    column_tasks.permute(program, ordered, x, order)
    qr(program, ordered, *factors, mode=mode, positive=positive)


def _find_order(program: Program, x: View, order: View) -> None:
    n = x.columns
    if x.rows > n:  # R has the same norms at every step
        r = program.scratch(n, n)
        qr(program, x, r, mode="r", positive=False)
        x = r
    if pivoted.try_order(program, x, order):
        return
    unit, norms = program.scratch(n, x.rows).T, program.scratch(1, n)
    column_tasks.normalise(program, unit, x, norms)
    pivoted.order_in_steps(program, unit, norms, order)

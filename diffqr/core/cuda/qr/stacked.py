"""The QR of a triangle with rows under it."""

from diffqr.core.cuda import maps
from diffqr.core.cuda.qr.factor import qr
from diffqr.core.cuda.qr.steps import add_rows
from diffqr.core.runtime._program import Program
from diffqr.core.runtime._view import View

_MOST_PASSES = 4  # over R; more rows than that many take are worth a blocked factorisation


def qr_stacked(
    program: Program, r: View, u: View, *outputs: View, mode: str, positive: bool
) -> None:
    n, step = r.columns, add_rows.MOST_ROWS
    if mode == "r" and r.rows == n > 0 and 0 < u.rows <= _MOST_PASSES * step:
        for i in range(0, u.rows, step):
            add_rows.launch(
                program, outputs[0], outputs[0] if i else r, u[i : i + step, :], positive
            )
        return
    stack = program.scratch(r.rows + u.rows, n)
    maps.copy(program, stack[: r.rows, :], r)
    maps.copy(program, stack[r.rows :, :], u)
    qr(program, stack, *outputs, mode=mode, positive=positive)

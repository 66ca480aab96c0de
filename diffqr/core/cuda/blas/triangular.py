"""Triangular systems, by recursive halving."""

from diffqr.core.cuda.blas import gemm, relay, substitution
from diffqr.core.runtime._program import Program, round_up
from diffqr.core.runtime._view import View


def as_right_solve(
    x: View, t: View, b: View, *, upper: bool, left: bool, adjoint: bool = False
) -> tuple[View, View, View, bool]:
    """The same system as X T = S: those three, and whether T is upper triangular."""
    if adjoint:
        t, upper = t.H, not upper
    return (x.T, t.T, b.T, not upper) if left else (x, t, b, upper)


def solve_triangular(
    program: Program, t: View, b: View, x: View, *, unit_diagonal: bool, **options: bool
) -> None:
    x, t, b, upper = as_right_solve(x, t, b, **options)
    solve_right(program, x, t, b, upper=upper, unit=unit_diagonal)


def solve_right(
    program: Program,
    x: View,
    t: View,
    s: View,
    *,
    upper: bool,
    inverse: View | None = None,
    unit: bool = False,
    lower_s: bool = False,
) -> None:
    """Solve X T = S; `x` may be `s`.

    The row `inverse` stands for the reciprocals of T's diagonal. `lower_s` promises that T and S
    are lower triangular, and that `x` is `s`: the zeros of X are then left as they are.
    """
    n, width = t.rows, substitution.widest(program, x)
    if x.empty:
        return
    if n > program.limits.panel and relay.suits(program, x):
        return relay.launch(program, x, t, s, upper=upper, inverse=inverse, unit=unit)
    if n <= width:
        return substitution.launch(program, x, t, s, upper=upper, inverse=inverse, unit=unit)
    middle = round_up(n // 2, width) if n > 2 * width else width
    head, tail = slice(middle), slice(middle, None)
    first, second = (head, tail) if upper else (tail, head)
    rows = tail if lower_s else slice(None)

    def solve_part(rows: slice, part: slice, source: View) -> None:
        solve_right(
            program,
            *(x[rows, part], t[part, part], source[rows, part]),
            upper=upper,
            inverse=inverse and inverse[:, part],
            unit=unit,
            lower_s=lower_s,
        )

    solve_part(rows, first, s)
    known, coupling = x[rows, first], t[first, second]
    gemm.multiply(program, x[rows, second], known, coupling, plus=s[rows, second], negate=True)
    solve_part(slice(None), second, x)

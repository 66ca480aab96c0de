"""Solving triangular systems."""

from diffqr.frontend._form import Form, Stored, as_adjoint, dense, triangle
from diffqr.frontend.checks._call import call
from diffqr.frontend.checks._options import flag
from diffqr.frontend.checks._types import A, Operand
from diffqr.frontend.structured._algebra import Pair
from diffqr.ops import Array
from diffqr.ops.blas._triangular import SOLVE_TRIANGULAR

_FUNCTION = "solve_triangular"
_PLAIN = Form()


def solve_triangular(
    t: Operand[A],
    b: Operand[A],
    /,
    *,
    upper: bool | None = None,
    left: bool = True,
    unit_diagonal: bool | None = None,
) -> A:
    """Solve ``t @ x = b``, or ``x @ t = b``, for triangular `t`.

    Parameters
    ----------
    t : array, shape (..., n, n)
        Only one triangle is read.
    b : array, shape (..., n, l), or (..., l, n) if not `left`, or (n,)
        It is a vector only if it has exactly one axis.
    upper : bool
        Which triangle to read. Required, unless `t` is a `Triangular` or a `Diagonal`.
    left : bool
        Whether `t` stands to the left of the unknown.
    unit_diagonal : bool, optional
        Take the diagonal for ones, without reading it. Neither option may contradict a
        `Triangular`.

    Returns
    -------
    x : array shaped like `b`, with the batch axes of both

    Notes
    -----
    A zero on the diagonal gives inf or NaN in that system's solution, and never raises.
    Elsewhere derivatives of every order exist; those in the part of `t` not read are zero.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> t = np.array([[2.0, 1.0], [0.0, 4.0]])
    >>> diffqr.solve_triangular(t, np.array([4.0, 8.0]), upper=True)
    array([1., 2.])
    """
    left = flag(_FUNCTION, "left", left)
    if isinstance(t, Stored) or isinstance(b, Stored):
        return substitute(Pair(_FUNCTION, ("t", "b"), t, b), upper, left, unit_diagonal)
    upper, unit_diagonal = _read_options(_PLAIN, upper, unit_diagonal)
    return call(_FUNCTION, SOLVE_TRIANGULAR, (t, b), (upper, left, unit_diagonal, False))[0]


def substitute(pair: Pair, upper: bool | None, left: bool, unit_diagonal: bool | None) -> Array:
    """`solve_triangular` with a structured operand. Errors use the names that `pair` has."""
    t_form, b_form = pair.forms
    upper, unit_diagonal = _read_options(t_form, upper, unit_diagonal)
    pair.require_fit(SOLVE_TRIANGULAR, (upper, left, unit_diagonal, False), pair.shapes)
    if pair.is_diagonal(0):
        return _divide(pair, left, unit_diagonal)
    pair.promote()
    (t, adjoint), b = as_adjoint(pair.arrays[0], t_form), dense(pair.arrays[1], b_form)
    pair.arrays = [t, b]
    return pair.apply(SOLVE_TRIANGULAR, (upper != adjoint, left, unit_diagonal, adjoint))[0]


def _read_options(form: Form, upper: bool | None, unit_diagonal: bool | None) -> tuple[bool, bool]:
    """`upper` and `unit_diagonal`, with the structure of t standing in for None."""
    side = triangle(form)
    if upper is None and form.structure != "general":
        upper = side == "upper"
    upper = flag(_FUNCTION, "upper", upper)
    unit = form.unit_diagonal if unit_diagonal is None else unit_diagonal
    unit = flag(_FUNCTION, "unit_diagonal", unit)
    if side is not None and (upper != (side == "upper") or unit != form.unit_diagonal):
        raise ValueError(
            f"{_FUNCTION}: t is a Triangular with upper={side == 'upper'} and unit_diagonal="
            f"{form.unit_diagonal}, which the options contradict. Leave them out."
        )
    return upper, unit


def _divide(pair: Pair, left: bool, unit_diagonal: bool) -> Array:
    pair.ready_for_elementwise()
    if unit_diagonal:
        pair.arrays[0] = pair.backend.xp.ones_like(pair.arrays[0])
    return pair.by_diagonal(0, pair.backend.divide, rows=left)

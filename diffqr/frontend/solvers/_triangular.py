"""Solving triangular systems."""

from diffqr import ops
from diffqr.frontend.checks._operands import rerun
from diffqr.frontend.checks._options import flag
from diffqr.frontend.checks._types import A, Operand
from diffqr.frontend.structured._algebra import Pair
from diffqr.frontend.structured._form import Form, as_adjoint, dense, triangle
from diffqr.ops import Array

_FUNCTION = "solve_triangular"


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
    if type(upper) is bool and (unit_diagonal is None or type(unit_diagonal) is bool):
        options = upper, left, unit_diagonal is True, False
        if outputs := rerun(ops.SOLVE_TRIANGULAR, (t, b), options):
            return outputs[0]
    return substitute(Pair(_FUNCTION, ("t", "b"), t, b), upper, left, unit_diagonal)


def substitute(pair: Pair, upper: bool | None, left: bool, unit_diagonal: bool | None) -> Array:
    """`solve_triangular`, with errors in the names that `pair` has."""
    (t_form, b_form), name = pair.forms, pair.names[0]
    upper, unit_diagonal = _read_options(t_form, upper, unit_diagonal)
    if not pair.is_diagonal(0):
        pair.require_matrix(0)
    t_shape, b_shape = pair.shapes
    n, is_vector = t_shape[-1], len(b_shape) == 1
    if t_shape[-2] != n:
        raise pair.misfit(f"{name} must be square")
    if not b_shape or b_shape[-2 if left and not is_vector else -1] != n:
        shape = "(..., n, l)" if left else "(..., l, n)"
        raise pair.misfit(f"for {name} of shape (..., n, n), b must be {shape} or (n,)")
    if pair.is_diagonal(0):
        return _divide(pair, left, unit_diagonal)
    pair.promote()
    (t, adjoint), b = as_adjoint(pair.arrays[0], t_form), dense(pair.arrays[1], b_form)
    if is_vector:
        b = b[:, None] if left else b[None, :]
    pair.arrays = [t, b]
    pair.broadcast((2, 2))
    (x,) = pair.apply(ops.SOLVE_TRIANGULAR, (upper != adjoint, left, unit_diagonal, adjoint))
    if is_vector:
        return x[..., 0] if left else x[..., 0, :]
    return x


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
